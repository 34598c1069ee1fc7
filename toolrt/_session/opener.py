"""One opening of a conversation: the state behind a `Session`."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from toolrt import _log
from toolrt._call import Call
from toolrt._catalog.catalog import Catalog
from toolrt._catalog.toolset import AnyTool
from toolrt._delivery.conversation import Conversation
from toolrt._delivery.events import Subscription
from toolrt._errors import ClosedError
from toolrt._run.waiting import resolve

if TYPE_CHECKING:
    from toolrt._engine import Engine
    from toolrt._session.closing import Drain
    from toolrt._session.session import Session


class Opener:
    """Unopened, then `accepting`, then draining, then out of `Engine.openers`."""

    session: Session[Any]

    def __init__(
        self,
        engine: Engine,
        key: tuple[str | None, str | None],
        userdata: Any,
        catalog: Catalog,
        background: bool,
        max_in_flight: int,
    ) -> None:
        self.engine = engine
        self.conversation = engine.conversations.get(key) or Conversation(key)
        self.userdata = userdata
        self.catalog = catalog
        self.owns_catalog = False  # Else it is the runtime's.
        self.background = background
        self.max_in_flight = max_in_flight
        self.accepting = False
        self.busy = 0  # Its calls in flight, plus their events that a listener has yet to handle.
        self.listeners: list[Subscription] = []
        self.watchers: list[Callable[[], object]] = []  # Its share of the catalog's.
        self.drain: Drain | None = None  # Set while a close has something to wait for.

    def open(self) -> None:
        engine = self.engine
        if not engine.accepting:
            raise ClosedError("The runtime is not open: open sessions inside its `async with`.")
        if self in engine.openers:
            raise RuntimeError("This session is open already. Call session() again for another.")
        own = self.conversation
        self.conversation = engine.conversations.setdefault(own.key, own)
        self.conversation.openers += 1
        engine.openers[self] = None
        self.accepting = True
        if self.owns_catalog:
            self.catalog.open()

    def leave(self) -> None:
        """The last step of a close."""
        conversation = self.conversation
        del self.engine.openers[self]
        self.drain = None
        while self.watchers:
            del self.catalog.watchers[self.watchers.pop()]
        conversation.openers -= 1
        if not conversation.openers:
            del self.engine.conversations[conversation.key]
            if untaken := len(conversation.mailbox.untaken):
                tenant, session_id = conversation.key
                _log.info("results untaken", count=untaken, session_id=session_id, tenant=tenant)
        conversation.mailbox.wake()

    def check_accepting(self) -> None:
        """A body that a close is waiting for may still make the calls that it needs to finish."""
        if self.accepting:
            return
        caller = self.engine.runner.caller()
        if self.drain is None or self.drain.forced or caller is None or caller.opener is not self:
            raise ClosedError("This runtime or session is not open: use it inside `async with`.")

    def calls(self) -> list[Call]:
        return [call for call in self.conversation.calls if call.opener is self]

    def release(self) -> None:
        """Count one call or event as done."""
        self.busy -= 1
        if self.drain is not None and not self.busy:
            resolve(self.drain.idle)

    def use_own_tools(self, tools: object) -> None:
        """Stop following the runtime's tools."""
        catalog = Catalog(self.engine, tools, self.calls)
        for watcher in self.watchers:
            catalog.watchers[watcher] = self.catalog.watchers.pop(watcher)
        self.catalog, self.owns_catalog = catalog, True
        if self.accepting:
            catalog.open(changed=True)

    def watch_tools(self, watcher: Callable[[], object]) -> Callable[[], None]:
        own = partial(watcher)  # A fresh object, as one function may watch twice.
        self.watchers.append(own)
        self.catalog.watchers[own] = None

        def stop() -> None:
            if own in self.watchers:
                self.watchers.remove(own)
                del self.catalog.watchers[own]

        return stop

    def offers(self, tool: AnyTool) -> bool:
        try:
            return tool.enabled is None or bool(tool.enabled(self.userdata))
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            _log.error("enabled failed, so the tool is hidden", error, tool=tool.name)
            return False

    def nearest(self, name: str) -> list[str]:
        """The names on offer that are most like one that is not."""
        import difflib

        offered = {tool.name.lower(): tool.name for tool in self.catalog.tools if self.offers(tool)}
        sent = name[:100].lower()
        # difflib is slow, so it sees only those that share the most pairs of letters.
        pairs = {sent[i : i + 2] for i in range(len(sent) - 1)}
        likely = sorted(offered, key=lambda known: -sum(map(known.__contains__, pairs)))[:10]
        return [offered[match] for match in difflib.get_close_matches(sent, likely, 3, 0)]
