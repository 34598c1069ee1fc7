"""Stands between the SDK's HTTP transports and the HTTP client, which may be the host's.

The SDK reports no status for a request that is refused, and gives up on the event stream once it
has dropped twice.
"""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any

import anyio
import httpx2
import mcp_types as types

from toolrt.mcp._client.backoff import Backoff
from toolrt.mcp._client.stdio import MAX_MESSAGE_BYTES

_TIMEOUT = httpx2.Timeout(30, read=300)
_HTTPX_TIMEOUT = httpx2.Timeout(5)
_MAX_ERROR_BYTES = 1 << 16
# What servers answer to a session that they do not know. The specification asks for 404.
SESSION_UNKNOWN = (400, 404)
# In 2026 these come with a bad status, though they may be a tool's own answer.
_ANSWERS = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND, types.MISSING_REQUIRED_CLIENT_CAPABILITY)


def new_client() -> httpx2.AsyncClient:
    # Each call holds a connection, and a cancel must not queue behind them. Many servers close an
    # idle one after five seconds, and a call that is sent on it just then has an unknown outcome.
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=4)
    return httpx2.AsyncClient(limits=limits)


class BadStatus(httpx2.RequestError):
    """A request was answered with an HTTP error. The SDK makes this the cause of its own error."""

    def __init__(self, response: httpx2.Response, error: types.ErrorData | None) -> None:
        self.status = response.status_code
        self.error = error
        self.had_session = "mcp-session-id" in response.request.headers
        text = f"HTTP {self.status} {httpx2.codes.get_reason_phrase(self.status)}".strip()
        if (seconds := response.headers.get("retry-after", "")).isdecimal():
            text += f", retry after {seconds} seconds"
        super().__init__(text if error is None else f"{text}: {error.message}")


class Sender:
    """As much of an `AsyncClient` as the SDK uses. It changes nothing in the real one."""

    def __init__(
        self, client: httpx2.AsyncClient, headers: Mapping[str, str], auth: httpx2.Auth | None
    ) -> None:
        self.max_redirects = client.max_redirects
        self._client = client
        self._headers = headers
        # A toolrt server cuts a streamed answer to what the SDK's client takes. This takes more.
        is_default = client.headers.get("user-agent", "").startswith("python-httpx2/")
        self._agent = {"User-Agent": "toolrt"} if is_default else {}
        self._auth = auth or httpx2.USE_CLIENT_DEFAULT
        # With the timeout that a client has by default, any slow call would lose its answer.
        self._timeout = _TIMEOUT if client.timeout == _HTTPX_TIMEOUT else client.timeout

    def build_request(self, *args: Any, headers: Any = None, **options: Any) -> httpx2.Request:
        merged = httpx2.Headers(self._agent)
        merged.update(self._headers)
        merged.update(headers)
        return self._client.build_request(*args, headers=merged, timeout=self._timeout, **options)

    async def send(self, request: httpx2.Request, **_: object) -> httpx2.Response:
        return await self._client.send(
            request, auth=self._auth, stream=True, follow_redirects=False
        )


class SSESender(Sender):
    """For the transport of 2024-11-05, whose requests would wait for ever once a POST fails."""

    def __init__(self, *args: Any, failed: Callable[[], None]) -> None:
        super().__init__(*args)
        self._failed = failed

    async def send(self, request: httpx2.Request, **_: object) -> httpx2.Response:
        try:
            response = await super().send(request)
            if response.is_error:
                raise BadStatus(response, await _error_in(response))
        except httpx2.RequestError:
            if request.method == "POST":
                self._failed()
            raise
        return response


class StreamableSender(Sender):
    """`missed` is called when the event stream has been down, so that news may have been lost."""

    def __init__(self, *args: Any, missed: Callable[[], None]) -> None:
        super().__init__(*args)
        self._missed = missed

    async def send(self, request: httpx2.Request, **_: object) -> httpx2.Response:
        # The SDK never sees this stream end, so a GET with an event's id resumes an answer.
        if request.method == "GET" and "last-event-id" not in request.headers:
            return await self._listen(request)
        response = await super().send(request)
        if request.method == "DELETE" and response.status_code in SESSION_UNKNOWN:
            response.status_code = 204  # It has ended already, which deserves no warning.
        if response.is_error and request.method == "POST":
            sent = json.loads(request.content)
            # A refusal of `server/discover` tells the SDK which revision to use.
            if "id" in sent and sent.get("method") not in (None, "server/discover"):
                bad = BadStatus(response, await _error_in(response))
                if bad.had_session or bad.error is None or bad.error.code not in _ANSWERS:
                    raise bad
                answer = {"jsonrpc": "2.0", "id": sent["id"], "error": bad.error.model_dump()}
                return httpx2.Response(200, json=answer, request=request)
        return response

    async def _listen(self, request: httpx2.Request) -> httpx2.Response:
        first = None
        with suppress(httpx2.RequestError):
            first = await super().send(request)
            if first.is_redirect or first.is_client_error:  # Elsewhere, or not offered.
                return first
        headers = {"content-type": "text/event-stream"}
        stream = _Body(self._events(request, first))
        return httpx2.Response(200, headers=headers, stream=stream, request=request)

    async def _events(
        self, request: httpx2.Request, response: httpx2.Response | None
    ) -> AsyncGenerator[bytes]:
        """Give the whole events of one connection after another."""
        backoff, asked = Backoff(), 0.0
        while True:
            with backoff.attempt(), suppress(httpx2.HTTPError):
                if response is None:
                    response = await super().send(request)
                    self._missed()
                async with aclosing(response):
                    if response.is_client_error:  # The server may have forgotten the event.
                        request.headers.pop("last-event-id", None)
                    response.raise_for_status()
                    source = httpx2.EventSource(response, max_event_size=MAX_MESSAGE_BYTES)
                    async for event in source:
                        if event.id:
                            request.headers["last-event-id"] = event.id
                        if event.retry is not None:
                            asked = event.retry / 1000
                        if event.event == "message" and event.data:
                            yield ("data: " + event.data.replace("\n", " ") + "\n\n").encode()
            response = None
            await anyio.sleep(max(asked, backoff.next()))


class _Body(httpx2.AsyncByteStream):
    def __init__(self, chunks: AsyncGenerator[bytes]) -> None:
        self._chunks = chunks

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._chunks

    async def aclose(self) -> None:
        await self._chunks.aclose()


async def _error_in(response: httpx2.Response) -> types.ErrorData | None:
    """Read and close a response, and give its JSON-RPC error if it has one."""
    body = bytearray()
    with suppress(httpx2.HTTPError, ValueError, RecursionError):
        async with aclosing(response):
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > _MAX_ERROR_BYTES:
                    return None
        match json.loads(body):
            case {"jsonrpc": _, "error": error}:
                return types.ErrorData.model_validate(error)
    return None
