"""An MCP server's tools, as toolrt tools."""

import asyncio
import hashlib
import json
import secrets
from collections.abc import Collection, Mapping
from contextvars import copy_context
from functools import partial
from typing import Any, Unpack
from weakref import WeakKeyDictionary

import httpx2
import mcp_types as types
from mcp import MCPError
from mcp.shared.exceptions import SessionNotFoundError

from toolrt import (
    RunContext,
    Runtime,
    Session,
    Tool,
    ToolError,
    ToolOptions,
    Toolset,
    _log,
    portable_name,
    tool,
)
from toolrt.mcp._client.link import Link
from toolrt.mcp._client.output import output_of
from toolrt.mcp._client.transport import Address, Target
from toolrt.mcp._relay import CONVERSATION, DECLARED

_UNREACHABLE = "{name} did not run, because its server could not be reached. Try again later."
_UNKNOWN = "{name} got no usable answer from its server, and may have taken effect. Do not retry."
_REFUSED = "{name} failed. Its server said: {message}"
# The errors by which a server says that it did not take the call.
_NOT_TAKEN = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)
_NOT_CONNECTED = (httpx2.ConnectError, httpx2.ConnectTimeout)
_HINTS = {"read_only": "readOnlyHint", "idempotent": "idempotentHint"}
_KEPT = {"name", "annotations", "icons", "output_schema"}
_private_ids: WeakKeyDictionary[Session[Any], str] = WeakKeyDictionary()


class MCPToolset(Toolset):
    """Offers a server's tools. The runtime connects when it starts, and disconnects as it closes.

    Args:
        server: A URL, a command as a list, the SDK's `StdioServerParameters`, or an SDK server.
        prefix: Put before each tool's name, to keep two servers apart.
        only: The tools to offer, by the server's names. By default all, later ones included.
        configure: Options for single tools, by the server's names.
        trust_annotations: Let the server's hints set `read_only` and `idempotent`.
        headers, auth: For each HTTP request.
        connect_timeout: Seconds in which to connect and list the tools.
        client_options: For the SDK's `Client`, such as `mode` or `elicitation_callback`.
        defaults: Options for every tool, as for `tool()`.
    """

    def __init__(
        self,
        server: Target,
        *,
        prefix: str = "",
        only: Collection[str] | None = None,
        configure: Mapping[str, ToolOptions] | None = None,
        trust_annotations: bool = False,
        headers: Mapping[str, str] | None = None,
        auth: httpx2.Auth | None = None,
        connect_timeout: float = 30.0,
        client_options: Mapping[str, Any] | None = None,
        **defaults: Unpack[ToolOptions],
    ) -> None:
        if isinstance(only, str):
            raise TypeError(f"only must be a list of names, such as [{only!r}]")
        if "name" in defaults:
            raise TypeError("Tools cannot share a name. Use prefix=, or configure= for one tool.")
        self._address = Address(server, headers, auth)
        self._prefix = prefix
        self._only = None if only is None else frozenset(only)
        self._configure = dict(configure or {})
        self._defaults = defaults
        self._trusting = trust_annotations
        self._connect = partial(
            Link, self._address, dict(client_options or {}), connect_timeout, self._listed
        )
        # By the server's names: what it listed, and the tool made of that, unless it is left out.
        self._known: dict[str, tuple[types.Tool, Tool | None]] = {}
        self._links: list[Link] = []  # New calls use the last. The others are closing.
        self._runtimes = 0  # That have set it up. There are links only while there are any.
        for name in ["", *self._configure]:  # A wrong option raises now.
            self._define(types.Tool(name=name or "*", input_schema={"type": "object"}))

    async def setup(self) -> None:
        self._runtimes += 1
        # A link may be opened from a body, and must not inherit that call's context.
        self._context = copy_context()
        try:
            await self._link().connected()
            # A misspelt name would leave its tool without the policy that was meant for it.
            if missing := {*self._configure, *(self._only or ())} - self._known.keys():
                raise ValueError(
                    f"The MCP server {self._address.label} has no tool {min(missing)!r}. "
                    f"It has: {_log.printable(', '.join(self._known))}"
                )
        except BaseException:
            await self.teardown()
            raise

    async def teardown(self) -> None:
        self._runtimes -= 1
        if not self._runtimes and self._links:
            for link in self._links:
                link.close()
            await asyncio.wait([link.task for link in self._links])

    def _link(self) -> Link:
        if not self._runtimes:
            raise ConnectionError(
                "The toolset is not set up. Give it, not its tools, to a runtime."
            )
        if not self._links or self._links[-1].retired:
            self._links = [link for link in self._links if not link.task.done()]
            self._links.append(self._connect(self._context.copy()))
        return self._links[-1]

    def _listed(self, listed: list[types.Tool]) -> None:
        known, self._known = self._known, {}
        offered: dict[str, Tool] = {}
        for remote in listed:
            old, local = known.get(remote.name, (None, None))
            try:
                if old != remote:
                    local = None
                    if self._only is None or remote.name in self._only:
                        local = self._define(remote)
                if local and offered.setdefault(portable_name(local.name), local) is not local:
                    raise ValueError(f"another tool is also {portable_name(local.name)!r}")
            except (TypeError, ValueError) as error:
                _log.error("MCP tool left out", None, tool=remote.name, reason=str(error))
            self._known.setdefault(remote.name, (remote, local))
        if tuple(offered.values()) != self.tools:
            self.set_tools(offered.values())

    def _define(self, remote: types.Tool) -> Tool:
        declared = remote.model_dump(by_alias=True, exclude_none=True, include=_KEPT)
        hints = declared.get("annotations", {})
        options: dict[str, Any] = {
            "name": self._prefix + remote.name,
            "description": remote.description or remote.title or "",
            "title": remote.title,
        }
        if self._trusting:
            options |= {option: hints[hint] for option, hint in _HINTS.items() if hint in hints}
        options |= {**self._defaults, **self._configure.get(remote.name, {})}
        # What the host says of a tool corrects the server's hint.
        hints |= {hint: options[option] for option, hint in _HINTS.items() if option in options}
        options["metadata"] = {
            DECLARED: declared | {"annotations": hints},
            **options.get("metadata", {}),
        }
        execute = partial(self._call, remote.name)
        return tool(parameters=remote.input_schema, execute=execute, **options)

    async def _call(self, name: str, args: dict[str, Any], ctx: RunContext) -> Any:
        async def progress(progress: float, total: float | None, message: str | None) -> None:
            ctx.progress(message, done=progress, total=total)

        try:
            result = await self._link().call_tool(name, args, progress, _meta_for(ctx))
        except Exception as error:
            ctx.log.warning("MCP call failed", server=self._address.label, reason=str(error))
            raise ToolError(_explain(error, ctx.name)) from error
        return output_of(result.model_dump(by_alias=True, exclude_none=True))


def _meta_for(ctx: RunContext) -> dict[str, str] | None:
    """Name the call's conversation. A runtime's default session is the connection's own."""
    if isinstance(ctx.session, Runtime):
        return None
    name = ctx.session_id
    if name is None:
        name = _private_ids.setdefault(ctx.session, secrets.token_hex(16))
    digest = hashlib.sha256(json.dumps([ctx.tenant, name]).encode())
    return {CONVERSATION: digest.hexdigest()[:32]}


def _explain(error: Exception, name: str) -> str:
    """Say that the call did not run only where that is certain."""
    if type(error) is ConnectionError or isinstance(error, SessionNotFoundError):
        return _UNREACHABLE.format(name=name)
    cause = error.__cause__
    # A GET that cannot connect was to resume the answer of a call that the server had taken.
    if isinstance(cause, _NOT_CONNECTED) and cause.request.method == "POST":
        return _UNREACHABLE.format(name=name)
    if type(error) is MCPError and error.code != types.CONNECTION_CLOSED:
        said = _REFUSED.format(name=name, message=error.message)
        return said if error.code in _NOT_TAKEN else f"{said}\nIt may have taken effect."
    return _UNKNOWN.format(name=name)
