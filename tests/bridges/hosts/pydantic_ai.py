from pydantic_ai import Agent, DeferredToolRequests, capture_run_messages
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_core import to_json

from tests.bridges.hosts import Host, Output, Request
from toolrt.bridges.pydantic_ai import SessionToolset


class PydanticAI(Host):
    def __init__(
        self, session, wrap=lambda toolset: toolset, is_serial=False, only=None, **options
    ):
        super().__init__(session, is_serial)
        self.finish_reason = None
        self.agent = Agent(
            FunctionModel(self._answer, stream_function=self._stream),
            toolsets=[wrap(SessionToolset(session, only=only))],
            output_type=[str, DeferredToolRequests],
            **options,
        )
        self.history = []

    async def _calls(self, messages, info):
        tools = {tool.name: tool.parameters_json_schema for tool in info.function_tools}
        parts = [part for message in messages for part in message.parts]
        outputs = {
            part.tool_call_id: Output(str(part.content), getattr(part, "outcome", "") != "success")
            for part in parts
            if part.part_kind in ("tool-return", "retry-prompt")
        }
        return await self.respond(Request(tools, outputs, str(parts), parts))

    async def _answer(self, messages, info):
        calls = [
            ToolCallPart(c.name, c.arguments, c.call_id) for c in await self._calls(messages, info)
        ]
        return ModelResponse(
            calls or [TextPart("ok")], finish_reason=self.finish_reason if calls else None
        )

    async def _stream(self, messages, info):
        yield {
            at: DeltaToolCall(c.name, to_json(c.arguments).decode(), tool_call_id=c.call_id)
            for at, c in enumerate(await self._calls(messages, info))
        } or "ok"

    async def run(self):
        with Agent.parallel_tool_call_execution_mode(
            "sequential" if self.is_serial else "parallel"
        ):
            result = await self.agent.run("Hello", message_history=self.history)
        self.history = result.all_messages()
        return result


class ResumingPydanticAI(PydanticAI):
    """It goes on from the messages of a run that has failed."""

    async def run(self):
        with capture_run_messages() as messages:
            try:
                return await super().run()
            except BaseException:
                self.history = list(messages)
                raise
