"""A session's tools and results, in the form that a framework needs."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from toolrt import Session, Tool, ToolResult
from toolrt.providers import openai_chat

Native = TypeVar("Native")


class Declared(NamedTuple):
    """A tool, with the portable name and the schema that the model sees."""

    tool: Tool[Any, Any, Any]
    name: str
    schema: dict[str, Any]


class Mirror(Generic[Native]):
    """Follows a session's tools, for a framework whose own kind of tool is `Native`."""

    def __init__(self, session: Session[Any], convert: Callable[[Declared], Native]) -> None:
        if not isinstance(session, Session):
            raise TypeError(
                f"A bridge takes a toolrt Runtime or Session, not {type(session).__name__}."
            )
        self._session = session
        self._convert = convert
        self._natives: dict[Tool[Any, Any, Any], Native] = {}

    def tools(self) -> list[Native]:
        """Give the tools on offer now. Frameworks compare them by identity, so they are kept."""
        known = self._natives
        self._natives = {
            tool: known[tool] if tool in known else self._convert(_declare(tool))
            for tool in self._session.tools
        }
        return list(self._natives.values())


def text_of(result: ToolResult) -> str:
    """Give the content. A lone surrogate, as in an odd file name, would make an SDK raise."""
    text = result.content
    return text if text.isascii() else text.encode(errors="replace").decode()


def _declare(tool: Tool[Any, Any, Any]) -> Declared:
    function = openai_chat.declare([tool])[0]["function"]
    return Declared(tool, function["name"], function["parameters"])
