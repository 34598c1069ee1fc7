"""The runtime: one for each process, and its own default session."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from toolrt._catalog.catalog import Catalog, Ready
from toolrt._delivery.events import Listener
from toolrt._delivery.stats import ToolStats
from toolrt._engine import Engine
from toolrt._errors import ClosedError
from toolrt._results.messages import Messages, Template
from toolrt._run.body import Middleware
from toolrt._session.closing import await_close, check_timeout
from toolrt._session.lifetime import Lifetime
from toolrt._session.opener import Opener
from toolrt._session.session import Session, Tools, UserData
from toolrt._settings import Instrument, Settings, check_count

if TYPE_CHECKING:
    from toolrt.coordination import Coordinator

_INHERIT: Any = object()
_DEFAULT_MESSAGES = Messages()


class Runtime(Session[UserData]):
    """Executes tool calls. Use it with `async with`, or `start` and `aclose`.

    Args:
        tools: A list of tools and toolsets, a mapping from names to tools, or one toolset.
        userdata: What bodies see as `ctx.userdata`, unless their session has its own.
        timeout: Seconds, for the tools that set none.
        cancel_grace: Seconds that a cancelled body has for its cleanup before each further cancel.
        max_concurrency: Bodies that may run at once, over all tools and sessions.
        max_in_flight: Calls that may be in flight. Further ones are `overloaded`.
        max_threads: Bodies of each plain `def` tool that may run at once, unless it says.
        max_argument_bytes: Longer arguments are `invalid`.
        max_content_chars: Longer content is cut, and says so.
        max_remembered: Results kept for `remember`. The oldest go first.
        max_remembered_size: Their characters of content and bytes of media, in all.
        middleware: `async def mw(ctx, args, run)` around each body, the first outermost.
        instruments: Tracing hooks, such as `toolrt.otel.OpenTelemetry()`.
        messages: Replacements for the texts that the model reads.
        coordinator: Makes the policies, `remember` and `cancel` hold across processes.
        log_payloads: Put arguments and content in the debug log.
    """

    def __init__(
        self,
        tools: Tools[UserData] = (),
        *,
        userdata: UserData = None,  # type: ignore[assignment]
        timeout: float | None = None,
        cancel_grace: float = 5.0,
        max_concurrency: int | None = None,
        max_in_flight: int = 200_000,
        max_threads: int = 64,
        max_argument_bytes: int = 1 << 20,
        max_content_chars: int = 1_000_000,
        max_remembered: int = 100_000,
        max_remembered_size: int = 64 << 20,
        middleware: Iterable[Middleware] = (),
        instruments: Iterable[Instrument] = (),
        messages: Messages | Mapping[str, Template] = _DEFAULT_MESSAGES,
        coordinator: Coordinator | None = None,
        log_payloads: bool = False,
    ) -> None:
        settings = Settings(
            timeout=timeout,
            cancel_grace=cancel_grace,
            max_concurrency=max_concurrency,
            max_in_flight=max_in_flight,
            max_threads=max_threads,
            max_argument_bytes=max_argument_bytes,
            max_content_chars=max_content_chars,
            max_remembered=max_remembered,
            max_remembered_size=max_remembered_size,
            middleware=tuple(middleware),
            instruments=tuple(instruments),
            messages=messages if isinstance(messages, Messages) else Messages(**messages),
            log_payloads=log_payloads,
        )
        engine = Engine(settings)
        if coordinator is not None:
            from toolrt._remote.remote import Remote

            engine.remote = Remote(engine, coordinator)
        self._catalog = Catalog(engine, tools, engine.calls)
        self._lifetime: Lifetime | None = None
        super().__init__(Opener(engine, (None, None), userdata, self._catalog, True, max_in_flight))

    def session(
        self,
        id: str | None,
        *,
        tenant: str | None = None,
        userdata: UserData = _INHERIT,
        tools: Tools[UserData] = _INHERIT,
        background: bool = True,
        max_in_flight: int = 1000,
    ) -> Session[UserData]:
        """Give one conversation, to use with `async with`. It inherits what it leaves out.

        Open sessions with the same tenant and id share duplicates, cancels and updates.

        Args:
            background: False for a request that must answer in full: an update is only progress.
            max_in_flight: Calls that the conversation may have in flight.
        """
        check_count("max_in_flight", max_in_flight)
        userdata = self.userdata if userdata is _INHERIT else userdata
        key = tenant, id
        opener = Opener(self._engine, key, userdata, self._catalog, background, max_in_flight)
        if tools is not _INHERIT:
            opener.use_own_tools(tools)
        return Session(opener)

    def subscribe(self, listener: Listener) -> Callable[[], None]:
        """Hear the events of every session's calls; otherwise as `Session.subscribe`."""
        return self._engine.events.subscribe(self._engine.events.listeners, listener)

    def set_tools(self, tools: Tools[UserData]) -> Awaitable[None]:
        """As `Session.set_tools`, here and in every session that has no tools of its own."""
        self._catalog.replace(tools)
        return Ready(self._catalog)

    def stats(self) -> dict[str, ToolStats]:
        """Count each tool's calls over all sessions. Unknown tools share the name `""`."""
        names = (tool.name for tool in self._catalog.tools)
        return self._engine.tally.report(names, self._engine.calls())

    async def start(self) -> None:
        """Start the task group and set up the toolsets. A closed runtime can start again."""
        engine = self._engine
        if self._lifetime is not None and not self._lifetime.done.done():
            raise RuntimeError("This runtime has been started already.")
        lifetime = self._lifetime = Lifetime(engine, self._catalog)
        try:
            await asyncio.wait([lifetime.bound])
            if not lifetime.closing:
                self._catalog.open()
                await self._catalog.ready()
            if engine.remote is not None and not lifetime.closing:
                await engine.remote.start()
            if lifetime.closing:
                raise ClosedError("The runtime was closed while it was starting.")
        except BaseException:
            await self.aclose()
            raise
        engine.accepting = True
        self._opener.open()

    async def aclose(self, timeout: float | None = None) -> None:
        """Close every session, as `Session.aclose` does, then the toolsets and the task group."""
        check_timeout(timeout)
        if (lifetime := self._lifetime) is not None:
            lifetime.close(timeout)
            await await_close(self._engine, lifetime.done, self._engine.calls)
