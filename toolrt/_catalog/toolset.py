"""A group of tools with a life of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from toolrt._define.tool import Tool
from toolrt._names import portable_name

__all__ = ["AnyTool", "Toolset", "check_names", "collect", "register"]

AnyTool: TypeAlias = Tool[Any, Any, Any]


class Toolset:
    """Tools that share a resource, or that change. Subclass it to add `setup` and `teardown`.

    A runtime sets a toolset up once, however many of its sessions use it, and tears it down when
    the last of them has drained. Both run in one task, so they can hold a context manager open.
    """

    # Defaults on the class, so that a subclass need not call `__init__`.
    _tools: tuple[AnyTool, ...] = ()
    _watchers: tuple[Callable[[], None], ...] = ()

    def __init__(self, tools: Iterable[AnyTool] | Mapping[str, AnyTool] = ()) -> None:
        self.set_tools(tools)

    @property
    def tools(self) -> tuple[AnyTool, ...]:
        return self._tools

    def set_tools(self, tools: Iterable[AnyTool] | Mapping[str, AnyTool]) -> None:
        """Change the tools, on the event loop. Calls in flight keep their old definition."""
        sources = collect(tools)
        named = tuple(source for source in sources if not isinstance(source, Toolset))
        if len(named) < len(sources):
            raise TypeError("A toolset cannot hold another; give both to the runtime.")
        check_names(named)
        self._tools = named
        for watcher in self._watchers:
            watcher()

    async def setup(self) -> None:
        """Acquire what the tools need. They are offered once this has returned."""

    async def teardown(self) -> None:
        """Release it. Called only if `setup` returned."""


def collect(tools: object) -> list[AnyTool | Toolset]:
    """Give what a host passed as a list of named tools and toolsets."""
    if isinstance(tools, Toolset | Tool):
        tools = [tools]
    if isinstance(tools, Mapping):
        return [_named(key, tool) for key, tool in tools.items()]
    if not isinstance(tools, Iterable) or isinstance(tools, str):
        raise TypeError(f"tools must be a list, a mapping or a Toolset, not {tools!r}")
    return [item if isinstance(item, Toolset) else _named(None, item) for item in tools]


def check_names(sources: Iterable[AnyTool | Toolset]) -> None:
    """Raise `ValueError` if two of the tools share a name, in either spelling."""
    index: dict[str, AnyTool] = {}
    for source in sources:
        for tool in source.tools if isinstance(source, Toolset) else [source]:
            register(index, tool)


def register(index: dict[str, AnyTool], tool: AnyTool) -> None:
    """Enter a tool under both its spellings. Raises `ValueError` if one is taken."""
    portable = portable_name(tool.name)
    if (other := index.get(portable)) is not None:
        if other.name == tool.name:
            raise ValueError(f"Two tools are named {tool.name!r}. Rename one with replace(name=).")
        raise ValueError(
            f"Tools {other.name!r} and {tool.name!r} are both {portable!r} to a model provider. "
            "Rename one with replace(name=)."
        )
    index[tool.name] = index[portable] = tool


def _named(key: str | None, tool: object) -> AnyTool:
    if not isinstance(tool, Tool):
        raise TypeError(f"{tool!r} is not a tool. Wrap it with toolrt.tool().")
    tool._plan  # noqa: B018 (a method that was taken from its class raises here)
    if key is None and not tool.name:
        raise ValueError(
            f"The anonymous tool described as {tool.description!r} is in a list. "
            "Give it a name, or pass the tools as a mapping."
        )
    if key is None or (key and key == tool.name):
        return tool
    if tool.name:
        raise ValueError(
            f"Tool {tool.name!r} is under the key {key!r}. Use its name as the key, or "
            f"replace(name={key!r})."
        )
    if not isinstance(key, str) or not key.strip():
        raise ValueError(f"The key that names a tool must be a non-empty string, not {key!r}")
    return tool.replace(name=key)
