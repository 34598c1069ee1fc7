"""One streamed response, from its first event to the messages that go in the history."""

import asyncio
from collections.abc import MutableSequence
from dataclasses import replace
from types import ModuleType
from typing import Any, Self

from toolrt import CallHandle, Session, ToolCall, ToolResult
from toolrt.providers import anthropic


class StreamedTurn:
    """Runs the calls of one streamed response, and appends the turn to your history.

    Make the request inside `async with`, and `feed` it each event. Leaving the block waits for the
    replies. If the block is cancelled or raises, it waits for nothing: a call that has not replied
    is answered with a placeholder, and a later turn appends its result.

    Args:
        provider: A module of `toolrt.providers`.
        session: Runs the calls. Nothing else should take its updates meanwhile.
        history: The request's messages. For a live API, a new list: send what it is given.
        stream: The provider's `Stream`, if that needs options.
        options: For the provider's `render`.

    Attributes:
        calls: The calls that were submitted.
        results: Once the block has ended, their replies and any late results.
        answers: Those as they were appended, after the model's own message. If there are any, the
            model has something to read, so make another request.
    """

    def __init__(
        self,
        provider: ModuleType,
        session: Session[Any],
        history: MutableSequence[Any],
        *,
        stream: Any = None,
        **options: Any,
    ) -> None:
        if not hasattr(provider, "render"):  # The SDK is called `anthropic` too.
            raise TypeError(f"StreamedTurn takes a module of toolrt.providers, not {provider!r}.")
        provider.render([], calls=[], **options)  # A wrong option must fail before anything runs.
        self.calls: list[ToolCall] = []
        self.results: list[ToolResult] = []
        self.answers: list[Any] = []
        self._provider = provider
        self._session = session
        self._history = history
        self._stream = stream or provider.Stream()
        self._options = options
        self._handles: list[CallHandle] = []
        self._waits: list[ToolCall] = []  # Calls of Anthropic's own `wait` tool.
        self._was_entered = self._is_open = False

    async def __aenter__(self) -> Self:
        if self._was_entered:
            raise RuntimeError("A StreamedTurn serves one response; make another for the next.")
        self._was_entered = self._is_open = True
        # With these two options, a result may come only straight after the model's message.
        options = self._options
        if self._history and not (options.get("native_async") or options.get("acknowledge")):
            late = self._session.take_updates()
            self._history.extend(self._provider.render(late, calls=[], **options))
        return self

    def feed(self, event: object) -> None:
        """Take an event, and start the calls that it completes."""
        if not self._is_open:
            raise RuntimeError("Feed a StreamedTurn inside its `async with` block.")
        for call in self._stream.feed(event):
            self._submit(call)

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._is_open = False
        replies: list[ToolResult] = []
        try:
            if error is None:
                await self._wait(replies)
        except BaseException as failure:
            error = failure
            raise
        finally:
            self._append(replies, error)

    def _submit(self, call: ToolCall) -> None:
        self.calls.append(call)
        if (
            self._provider is anthropic
            and call.name == "wait"
            and self._options.get("native_async")
        ):
            self._waits.append(call)
        else:
            self._handles.append(self._session.submit(call))

    async def _wait(self, replies: list[ToolResult]) -> None:
        for call in self._stream.close():
            self._submit(call)
        for handle in self._handles:
            replies.append(await handle.reply())  # One by one, so that a cancel keeps those so far.
        if self._waits:
            patience: dict[str, Any] = {"max_wait_seconds": 0} if replies else {}
            replies += await anthropic.answer(self._session, self._waits, **patience)

    def _append(self, replies: list[ToolResult], error: BaseException | None) -> None:
        """Write the turn down without suspending, so that no cancel can come in between."""
        barged_in = isinstance(error, asyncio.CancelledError)
        if error is not None and not barged_in and not self.calls:
            return  # The same request can simply be made again.
        for handle in self._handles[len(replies) :]:
            if reply := handle.reply_nowait():
                replies.append(reply)
            elif barged_in:
                handle.interrupt()
        # Servers reuse ids, so an earlier turn's reply must not pass for one of this turn's.
        late = [replace(result, first=False) for result in self._session.take_updates()]
        self.results = replies + late
        self.answers = self._provider.render(self.results, calls=self.calls, **self._options)
        self._history.extend(self._stream.messages() + self.answers)
