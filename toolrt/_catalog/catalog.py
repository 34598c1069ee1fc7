"""The tools of a runtime, or of a session that has its own, indexed by name."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Generator
from functools import partial
from typing import TYPE_CHECKING, Any

from toolrt import _log
from toolrt._call import Call
from toolrt._catalog.mount import Mount
from toolrt._catalog.toolset import AnyTool, Toolset, check_names, collect, register

if TYPE_CHECKING:
    from toolrt._engine import Engine

__all__ = ["Catalog", "Ready"]


class Catalog:
    """What a host's tools and toolsets offer just now.

    `calls` gives the calls in flight that may be using these tools.
    """

    def __init__(self, engine: Engine, tools: object, calls: Callable[[], list[Call]]) -> None:
        self.tools: tuple[AnyTool, ...] = ()
        self.by_name: dict[str, AnyTool] = {}  # Under both spellings.
        self.has_sequential = False
        self.watchers: dict[Callable[[], object], None] = {}  # An ordered set.
        self._engine = engine
        self._calls = calls
        self._sources: list[AnyTool | Toolset] = []  # As the host gave them.
        self._owners: dict[str, AnyTool | Toolset] = {}  # The source of each name on offer.
        self._mounts: dict[int, Mount] | None = None  # By the toolset's `id`; None unless open.
        self.replace(tools)

    @property
    def has_toolsets(self) -> bool:
        return bool(self._mounts)

    def replace(self, tools: object) -> None:
        """Swap the sources. If they are wrong, it raises and nothing changes."""
        sources = collect(tools)
        check_names(sources)
        self._sources = sources
        if self._mounts is not None:
            self.open(changed=True)
        else:
            self._refresh()

    def open(self, changed: bool = False) -> None:
        """Mount the toolsets among the sources, and retire those that are no longer."""
        old, self._mounts = self._mounts or {}, {}
        for source in self._sources:
            if isinstance(source, Toolset) and id(source) not in self._mounts:
                mount = old.pop(id(source), None)
                if mount is not None and mount.leaving:
                    mount.leave(self._refresh)
                    mount = None
                self._mounts[id(source)] = mount or self._engine.mounts.join(source, self._refresh)
        if old:
            calls = self._calls()
            retire = partial(self._retire, list(old.values()), calls)
            self._engine.runner.serve("toolrt retired toolsets", retire)
        if self._mounts or old or changed:
            self._refresh()

    async def ready(self) -> None:
        """Wait for every set-up. Raises what one raised, or that two names clash."""
        for mount in list((self._mounts or {}).values()):
            await asyncio.wait([mount.settled])
            if mount.error is not None:
                raise mount.error
        if self._mounts:
            check_names(self._sources)

    def close(self) -> list[asyncio.Future[None]]:
        """Leave the toolsets, and give the teardowns that this sets off."""
        mounts, self._mounts = list((self._mounts or {}).values()), None
        for mount in mounts:
            mount.leave(self._refresh)
        return [mount.gone for mount in mounts if mount.leaving]

    async def _retire(self, mounts: list[Mount], calls: list[Call]) -> None:
        try:
            for call in calls:  # Any of them may be using a tool that the toolset once had.
                await call.until_concluded()
        finally:
            for mount in mounts:
                mount.leave(self._refresh)

    def _refresh(self) -> None:
        self._index()
        for watcher in list(self.watchers):
            try:
                watcher()
            except Exception as error:
                _log.error("tool watcher failed", error)

    def _index(self) -> None:
        entries = [(source, tool) for source in self._sources for tool in self._offered(source)]
        by_name: dict[str, AnyTool] = {}
        owners = {}
        # Names stay with their owners, so a toolset that changes cannot take over another's tool.
        for source, tool in sorted(entries, key=lambda e: self._owners.get(e[1].name) is not e[0]):
            try:
                register(by_name, tool)
                owners[tool.name] = source
            except ValueError as error:
                _log.error("tool left out", reason=str(error))
        self.by_name, self._owners = by_name, owners
        self.tools = tuple(tool for source, tool in entries if owners.get(tool.name) is source)
        self.has_sequential = any(tool.sequential for tool in self.tools)

    def _offered(self, source: AnyTool | Toolset) -> tuple[AnyTool, ...]:
        if not isinstance(source, Toolset):
            return (source,)
        if self._mounts is not None:
            mount = self._mounts.get(id(source))
            if mount is None or not mount.usable:
                return ()
        try:
            return tuple(source.tools)
        except Exception as error:
            _log.error("toolset failed", error, toolset=type(source).__name__)
            return ()


class Ready:
    """What `set_tools` returns. Await it to wait for new toolsets, or ignore it."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def __await__(self) -> Generator[Any, None, None]:
        return self._catalog.ready().__await__()
