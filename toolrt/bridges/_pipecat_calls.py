"""Learns what Pipecat does not tell a handler: its call's turn, and whether the model finished it.

Both come from wrapping public methods of the one service that is attached.
"""

from collections.abc import AsyncIterator, Container, Sequence
from contextlib import aclosing
from typing import Any, Self

from toolrt import ToolCall, Turn
from toolrt._extras import requires_extra
from toolrt.providers import call_finished

with requires_extra("pipecat"):
    from pipecat.frames.frames import (
        Frame,
        FunctionCallFromLLM,
        LLMFullResponseEndFrame,
        LLMFullResponseStartFrame,
    )
    from pipecat.services.llm_service import FunctionCallParams, LLMService

# Most services hand over a response's calls together. These hand them over one by one.
_MARKS_EVERY_RESPONSE = {"openai.realtime", "inworld.realtime", "xai.realtime"}
_MARKS_ONLY_SPEECH = {"aws.nova_sonic", "azure.voice_live", "openai.live", "ultravox"}


class Announcements:
    """Holds each call of a service from its announcement until its handler starts."""

    def __init__(self, llm: LLMService[Any], names: Container[str]) -> None:
        self._names = names
        self._calls: dict[tuple[str, int], tuple[ToolCall, Turn]] = {}
        self._turn = Turn()
        self._began_speaking = False  # Since the latest call.
        self._stream: _ChatStream | None = None

        kinds = {
            cls.__module__.removeprefix("pipecat.services.").removesuffix(".llm")
            for cls in type(llm).__mro__
        }
        self._marks_responses = bool(kinds & _MARKS_EVERY_RESPONSE)
        self._one_by_one = self._marks_responses or bool(kinds & _MARKS_ONLY_SPEECH)
        if self._one_by_one:
            llm.add_event_handler("on_before_push_frame", self._on_output)

        self._run_calls = llm.run_function_calls
        llm.run_function_calls = self._announce  # type: ignore[method-assign]
        self._is_chat = hasattr(llm, "get_chat_completions")
        if self._is_chat:
            self._complete = llm.get_chat_completions  # type: ignore[attr-defined]
            llm.get_chat_completions = self._watch  # type: ignore[attr-defined]

    def take(self, params: FunctionCallParams) -> tuple[ToolCall, Turn]:
        try:
            return self._calls.pop((params.tool_call_id, id(params.arguments)))
        except KeyError:
            raise RuntimeError(
                f"{params.function_name} was not run, because its call did not come through "
                "run_function_calls() of the service that toolrt is attached to."
            ) from None

    def end_turn(self) -> None:
        self._turn = Turn()

    async def _announce(self, function_calls: Sequence[FunctionCallFromLLM]) -> None:
        if not self._one_by_one:
            self._turn = Turn()
        self._began_speaking = False
        stream, self._stream = self._stream, None
        for each in function_calls:
            if each.function_name in self._names:
                call_id, arguments = each.tool_call_id, each.arguments
                # Text that parsed to a value was whole, but no text at all also becomes `{}`.
                finished = bool(arguments) or not self._is_chat
                if stream is not None:
                    followed = finished or each is not function_calls[-1]
                    finished = call_finished(stream.reason, followed=followed)
                call = ToolCall(each.function_name, arguments, call_id, incomplete=not finished)
                self._calls[call_id, id(arguments)] = call, self._turn  # Some servers reuse ids.
        await self._run_calls(function_calls)

    async def _watch(self, *args: Any, **kwargs: Any) -> "_ChatStream":
        self._stream = _ChatStream(await self._complete(*args, **kwargs))
        return self._stream

    async def _on_output(self, _: LLMService[Any], frame: Frame) -> None:
        if isinstance(frame, LLMFullResponseStartFrame):
            self._began_speaking = True
        # Speech that was under way at the latest call may end before the response's next call.
        elif isinstance(frame, LLMFullResponseEndFrame) and (
            self._marks_responses or self._began_speaking
        ):
            self.end_turn()


class _ChatStream:
    """Passes on the chunks of a chat completion, and notes why it ended."""

    def __init__(self, chunks: Any) -> None:
        self.reason: str | None = None
        self._chunks = chunks

    async def __aiter__(self) -> AsyncIterator[Any]:
        async with aclosing(aiter(self._chunks)) as chunks:
            async for chunk in chunks:
                if chunk.choices and chunk.choices[0].finish_reason:
                    self.reason = chunk.choices[0].finish_reason
                yield chunk

    async def close(self) -> None:
        chunks = self._chunks  # The SDK's stream, or a service's own generator.
        await (chunks.close() if hasattr(chunks, "close") else chunks.aclose())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
