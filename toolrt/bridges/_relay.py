"""What every bridge does: mirror a session's tools, and pass the framework's calls to it."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Container, Hashable
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import replace
from functools import cache
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar, cast

from toolrt import CallHandle, CallProgress, Event, Session, Tool, ToolCall, ToolResult, Turn
from toolrt.providers import openai_chat

Native = TypeVar("Native")
Value = TypeVar("Value")
Approver: TypeAlias = Callable[[ToolCall], Awaitable[bool]]
Reporter: TypeAlias = Callable[[CallProgress], object]

_MAX_RECENT = 256


class Recent(OrderedDict[Hashable, Value]):
    """Holds the latest entries, for things whose end a framework does not announce."""

    def __setitem__(self, key: Hashable, value: Value) -> None:
        super().__setitem__(key, value)
        self.move_to_end(key)
        if len(self) > _MAX_RECENT:
            self.popitem(last=False)


class RunTurn(Turn):
    """A turn in a framework that drops all of it, finished calls too, when its run is cancelled."""

    def __init__(self) -> None:
        super().__init__()
        self.taken: list[CallHandle] = []

    def put_back(self) -> None:
        for handle in self.taken:
            handle.put_back()
        self.taken.clear()


class Declared(NamedTuple):
    """A tool, with the portable name and the schema that the model sees."""

    tool: Tool[Any, Any, Any]
    name: str
    schema: dict[str, Any]


class Relay(Generic[Native]):
    """Stands between one session and one framework, whose own kind of tool is `Native`."""

    def __init__(self, session: Session[Any], convert: Callable[[Declared], Native]) -> None:
        if not isinstance(session, Session):
            raise TypeError(
                f"A bridge takes a toolrt Runtime or Session, not {type(session).__name__}."
            )
        self.session = session
        # Runs may share a bridge, so each turn is filed under whatever its framework knows it by.
        self.turns = Recent[RunTurn]()
        self._convert = convert
        self._natives: dict[Tool[Any, Any, Any], Native] = {}
        self._reporters: dict[str, Reporter] = {}  # By call id. Subscribed while there are any.
        self._unsubscribe: Callable[[], None] = lambda: None

    def tools(self) -> list[Native]:
        """Give the tools on offer now. Frameworks compare them by identity, so they are kept."""
        known = self._natives
        self._natives = {
            tool: known[tool] if tool in known else self._convert(_declare(tool))
            for tool in self.session.tools
        }
        return list(self._natives.values())

    async def decide(self, call: ToolCall, approve: Approver | None) -> ToolCall:
        """Add a person's decision to a call that needs one, if there is a way to ask."""
        if approve is not None and self.session.needs_approval(call.name, call.arguments):
            return replace(call, approved=await approve(call))
        return call

    async def reply(
        self, handle: CallHandle, turn: RunTurn | None, report: Reporter | None = None
    ) -> ToolResult:
        """Wait for the reply, and report progress meanwhile. A cancel acts as in `call_all`."""
        if report is not None:
            if not self._reporters:
                self._unsubscribe = self.session.subscribe(self._route)
            self._reporters[handle.call_id] = report
        try:
            result = await handle.reply()
        except asyncio.CancelledError:
            if turn is not None:
                turn.put_back()
            handle.interrupt()
            raise
        finally:
            if self._reporters.pop(handle.call_id, None) and not self._reporters:
                self._unsubscribe()
        if turn is not None:
            turn.taken.append(handle)
        return result

    def take_updates(self, call_ids: Callable[[], Container[str | None]]) -> list[ToolResult]:
        """Take the late results for a history, given the way to find the ids of its calls."""
        if self.session.id is not None:
            return self.session.take_updates()
        # A runtime may serve many users, and one's result must not enter another's history.
        known = cache(call_ids)
        return self.session.take_updates(lambda r: (r.parent or r.call_id) in known())

    def _route(self, event: Event) -> object:
        if isinstance(event, CallProgress) and (report := self._reporters.get(event.call_id)):
            return report(event)
        return None


def results_of(handle: CallHandle) -> AbstractAsyncContextManager[AsyncIterator[ToolResult]]:
    """Read a call's results. Those left when the block ends go to `take_updates()` at once."""
    return aclosing(cast("AsyncGenerator[ToolResult, None]", aiter(handle)))


def text_of(result: ToolResult) -> str:
    """Give the content. A lone surrogate, as in an odd file name, would make an SDK raise."""
    text = result.content
    return text if text.isascii() else text.encode(errors="replace").decode()


def _declare(tool: Tool[Any, Any, Any]) -> Declared:
    function = openai_chat.declare([tool])[0]["function"]
    return Declared(tool, function["name"], function["parameters"])
