from agents import RunConfig, Runner
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

from tests.bridges.hosts import Host, Output, Request
from toolrt.bridges.openai_agents import SessionAgent
from toolrt.providers import openai_responses

CONFIG = RunConfig(tracing_disabled=True)


class OpenAIAgents(Host):
    def __init__(self, session):
        super().__init__(session)
        self.model = ScriptedModel([ModelStep.respond(self._answer)] * 20)
        self.agent = SessionAgent(name="agent", model=self.model, tool_session=session)
        self.history = []

    def _answer(self, request):
        tools = {tool.name: tool.params_json_schema for tool in request.tools}
        outputs = {
            item["call_id"]: Output(str(item["output"]), item["output"][:7] == "Error: ")
            for item in request.input
            if item.get("type") == "function_call_output"
        }
        calls = self.respond(Request(tools, outputs, str(request.input), request.input))
        items = [function_call(c.name, c.arguments, call_id=c.call_id) for c in calls]
        return items or [assistant_message("ok", item_id=f"m{len(self.model.calls)}")]

    async def run(self):
        self.history += openai_responses.render(self.session.take_updates(), calls=[])
        self.history.append({"role": "user", "content": "Hello"})
        result = await Runner.run(self.agent, self.history, run_config=CONFIG)
        self.history = result.to_input_list()
        return result
