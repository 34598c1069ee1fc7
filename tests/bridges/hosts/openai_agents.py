from agents import Agent, RunConfig, Runner, ToolExecutionConfig
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

from tests.bridges.hosts import Host, Output, Request
from toolrt.bridges.openai_agents import SessionAgent, function_tools, take_updates

CONFIG = RunConfig(tracing_disabled=True)
SERIAL = RunConfig(
    tracing_disabled=True, tool_execution=ToolExecutionConfig(max_function_tool_concurrency=1)
)


class OpenAIAgents(Host):
    def __init__(self, session, is_serial=False, only=None):
        super().__init__(session, is_serial)
        self.only, self.context = only, None
        self.model = ScriptedModel([ModelStep.respond(self._answer)] * 20)
        self.agent = self.build()
        self.history = []

    def build(self):
        return SessionAgent(
            name="agent", model=self.model, tool_session=self.session, only=self.only
        )

    async def _answer(self, request):
        tools = {tool.name: tool.params_json_schema for tool in request.tools}
        outputs = {
            item["call_id"]: Output(str(item["output"]), item["output"][:7] == "Error: ")
            for item in request.input
            if item.get("type") == "function_call_output"
        }
        calls = await self.respond(Request(tools, outputs, str(request.input), request.input))
        items = [function_call(c.name, c.arguments, call_id=c.call_id) for c in calls]
        return items or [assistant_message("ok", item_id=f"m{len(self.model.calls)}")]

    async def run(self):
        self.history += take_updates(self.session, self.history)
        self.history.append({"role": "user", "content": "Hello"})
        config = SERIAL if self.is_serial else CONFIG
        result = await Runner.run(self.agent, self.history, run_config=config, context=self.context)
        self.history = result.to_input_list()
        return result


class PlainOpenAIAgents(OpenAIAgents):
    def build(self):
        return Agent(
            name="agent", model=self.model, tools=function_tools(self.session, only=self.only)
        )
