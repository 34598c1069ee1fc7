import json

from livekit.agents import DEFAULT_API_CONNECT_OPTIONS, Agent, AgentSession, llm

from tests.bridges.hosts import Host, Output, Request
from tests.bridges.tools import finishing
from toolrt.bridges.livekit import SessionToolset


class ScriptedLLM(llm.LLM):
    def __init__(self, host):
        super().__init__()
        self.host = host

    def chat(self, *, chat_ctx, tools=None, conn_options=DEFAULT_API_CONNECT_OPTIONS, **rest):
        self.tool_choice = rest.get("tool_choice")
        return ScriptedStream(self, chat_ctx=chat_ctx, tools=tools or [], conn_options=conn_options)


class ScriptedStream(llm.LLMStream):
    async def _run(self):
        declared = llm.ToolContext(self.tools).parse_function_tools("openai")
        items = self.chat_ctx.items
        outputs = {
            item.call_id: Output(item.output, item.is_error)
            for item in items
            if item.type == "function_call_output"
        }
        tools = {tool["function"]["name"]: tool["function"]["parameters"] for tool in declared}
        request = Request(tools, outputs, str(outputs), items)
        self._llm.host.declarations.append((declared, self._llm.tool_choice))
        calls = [
            llm.FunctionToolCall(
                name=call.name,
                call_id=call.call_id,
                arguments=call.arguments
                if isinstance(call.arguments, str)
                else json.dumps(call.arguments),
            )
            for call in await self._llm.host.respond(request)
        ]
        while self._llm.host.is_serial and len(calls) > 1:
            finished = finishing(self._llm.host.session, calls[0].call_id)
            self._send([calls.pop(0)])
            await finished.wait()
        self._send(calls)

    def _send(self, calls):
        delta = llm.ChoiceDelta(role="assistant", content=None if calls else "ok", tool_calls=calls)
        self._event_ch.send_nowait(llm.ChatChunk(id="chunk", delta=delta))


class LiveKit(Host):
    def __init__(
        self,
        session,
        agent_type=Agent,
        is_serial=False,
        own_tools=None,
        voice_tools=None,
        **options,
    ):
        super().__init__(session, is_serial)
        self.toolset = SessionToolset(session, **options)
        tools = [self.toolset] if own_tools is None else own_tools
        self.agent = agent_type(instructions="Help.", tools=[] if voice_tools else tools)
        self.speech = None
        self.declarations = []  # The tools and the tool choice of each request.
        self.voice = AgentSession(
            llm=ScriptedLLM(self),
            vad=None,
            turn_handling={"turn_detection": "manual"},
            userdata={"user": "ada"},
            tools=voice_tools(tools) if voice_tools else [],
        )

    async def open(self):
        await self.voice.start(self.agent, record=False)

    async def speak(self):
        self.speech = self.voice.generate_reply(user_input="Hello")

    async def idle(self):
        if self.speech is not None:
            await self.speech
        await self.voice.wait_for_idle()

    async def interrupt(self):
        self.voice.interrupt()

    async def hears(self, text):
        await self.idle()
        if text not in self.requests[-1].text:  # An interrupted turn gets no reply.
            await super().hears(text)

    async def close(self):
        await self.voice.aclose()
