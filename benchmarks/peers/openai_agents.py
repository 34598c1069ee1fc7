"""The OpenAI Agents SDK: its batch executor, and a tool invoked directly."""

from contextlib import asynccontextmanager

from agents import Agent, RunConfig, RunContextWrapper, RunHooks, Usage, function_tool
from agents.run_internal.agent_bindings import bind_public_agent
from agents.run_internal.run_steps import ToolRunFunction
from agents.run_internal.tool_execution import execute_function_tool_calls
from agents.tool_context import ToolContext
from openai.types.responses import ResponseFunctionToolCall

from benchmarks.peers import Driver
from benchmarks.work import NAME


def drive(tool) -> Driver:
    bindings = bind_public_agent(Agent(name="bench", tools=[tool]))
    hooks, config, usage = RunHooks(), RunConfig(tracing_disabled=True), Usage()

    def request(arguments, call_id):
        call = ResponseFunctionToolCall(
            type="function_call", name=NAME, arguments=arguments, call_id=call_id
        )
        return ToolRunFunction(call, tool)

    async def batch(calls):
        results, _, _ = await execute_function_tool_calls(
            bindings=bindings,
            tool_runs=[request(*call) for call in calls],
            hooks=hooks,
            # A new one each time, because it keeps a record of every call.
            context_wrapper=RunContextWrapper(None, usage),
            config=config,
        )
        return [result.output for result in results]

    async def dispatch(arguments, call_id):
        return (await batch([(arguments, call_id)]))[0]

    return Driver(dispatch, batch)


@asynccontextmanager
async def executor(body):
    yield drive(function_tool(body))


@asynccontextmanager
async def invoke(body):
    tool, usage = function_tool(body), Usage()

    async def dispatch(arguments, call_id):
        context = ToolContext(None, usage, NAME, call_id, arguments)
        return await tool.on_invoke_tool(context, arguments)

    yield Driver(dispatch)


@asynccontextmanager
async def bridged(session):
    from toolrt.bridges.openai_agents import function_tools

    yield drive(*function_tools(session))
