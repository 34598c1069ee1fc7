import asyncio
import json

from pipecat.frames.frames import (
    FunctionCallFromLLM,
    InterruptionFrame,
    LLMContextFrame,
    LLMFullResponseEndFrame,
    LLMFullResponseStartFrame,
    LLMMessagesAppendFrame,
    LLMTextFrame,
)
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import (
    LLMContextAggregatorPair,
    LLMUserAggregatorParams,
)
from pipecat.services.llm_service import LLMService
from pipecat.turns.user_turn_strategies import ExternalUserTurnStrategies
from pipecat.workers.runner import WorkerRunner

from tests.bridges.hosts import Host, Output, Request
from toolrt.bridges.pipecat import attach


class ScriptedLLM(LLMService):
    def __init__(self, host, **options):
        super().__init__(**options)
        self.host = host
        self.frames = []

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        self.frames.append(frame)
        if not isinstance(frame, LLMContextFrame):
            await self.push_frame(frame, direction)
            return
        context = frame.context
        calls = await self.host.respond(self.read(context))
        await self.push_frame(LLMFullResponseStartFrame())
        if not calls:
            await self.push_frame(LLMTextFrame("ok"))
        await self.run_function_calls(  # With no context, as Ultravox's have.
            [FunctionCallFromLLM(c.name, c.call_id, c.arguments, None) for c in calls]
        )
        await self.push_frame(LLMFullResponseEndFrame())

    def read(self, context):
        declared = self.get_llm_adapter().from_standard_tools(context.tools) or []
        tools = {tool["function"]["name"]: tool["function"]["parameters"] for tool in declared}
        messages, outputs = json.loads(json.dumps(context.get_messages())), {}
        for message in messages:
            if message["role"] not in ("tool", "developer") or message["content"][0] != "{":
                continue
            payload = json.loads(message["content"])
            call_id = message.get("tool_call_id") or payload["tool_call_id"]
            if "result" in payload:  # Pipecat's envelope for a late result.
                payload = json.loads(payload["result"])
            for key in {"output", "error"}.intersection(payload):
                text = payload[key] if isinstance(payload[key], str) else compact(payload[key])
                outputs.setdefault(call_id, Output(text, key == "error"))
        return Request(tools, outputs, str(messages), messages)


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


class Pipecat(Host):
    def __init__(
        self,
        session,
        own_tools=(),
        llm_options=None,
        attached=True,
        is_serial=False,
        llm=None,
        **options,
    ):
        super().__init__(session, is_serial)
        self.llm = llm or ScriptedLLM(self, run_in_parallel=not is_serial, **llm_options or {})
        self.context = LLMContext(tools=list(own_tools))
        if attached:
            attach(session, self.llm, self.context, **options)
        # The default strategies load a model of turn-taking.
        params = LLMUserAggregatorParams(user_turn_strategies=ExternalUserTurnStrategies())
        user, assistant = LLMContextAggregatorPair(self.context, user_params=params)
        self.worker = PipelineWorker(
            Pipeline([user, self.llm, assistant]),
            enable_rtvi=False,
            idle_timeout_secs=None,
            app_resources={"user": "ada"},
        )

    async def open(self):
        started = asyncio.Event()
        self.worker.add_event_handler("on_pipeline_started", lambda *_: started.set())
        runner = WorkerRunner(handle_sigint=False)
        await runner.add_workers(self.worker)
        self._runner = asyncio.create_task(runner.run())
        await started.wait()

    async def speak(self):
        message = {"role": "user", "content": "Hello"}
        await self.worker.queue_frame(LLMMessagesAppendFrame([message], run_llm=True))

    async def idle(self):
        await self.worker.flush_pipeline()

    async def interrupt(self):
        await self.worker.queue_frame(InterruptionFrame())
        await self.idle()

    async def hears(self, text):
        await self.until(lambda request: text in request.text)

    async def close(self):
        await self.worker.stop_when_done()
        await self._runner
