"""Whether a call has to wait for a person."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from toolrt._arguments import as_text
from toolrt._define.tool import Tool
from toolrt._request import Arguments

if TYPE_CHECKING:
    from toolrt._session.opener import Opener


def would_need_approval(opener: Opener, name: str, arguments: Arguments) -> bool:
    tool = opener.catalog.by_name.get(name)
    if tool is None or not tool.needs_approval or not opener.offers(tool):
        return False
    try:
        text = as_text(arguments, opener.engine.settings.max_argument_bytes)
        if tool.on_duplicate == "confirm":
            text, _ = tool._plan.split_confirmation(text)
        return asks_for_approval(tool, tool._plan.validate(text))
    except Exception:  # The call itself will be refused, and will say why.
        return False


def asks_for_approval(tool: Tool[Any, Any, Any], args: Any) -> bool:
    rule = tool.needs_approval
    return rule if isinstance(rule, bool) else bool(rule(args))
