"""JSON-RPC batches, which a server of 2025-03-26 must take, and which the SDK refuses."""

import asyncio
import json
import re
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_MESSAGES = 100
_REVISION = "2025-03-26"
# A comment goes first, so that a large answer is not taken for the only one, and sent as JSON.
_OPENING = {"type": "http.response.body", "body": b":\n\n", "more_body": True}
_GAP = re.compile(r"\s*[\[,]\s*")
_read = json.JSONDecoder().raw_decode


def split(sent: bytes | bytearray) -> list[bytes]:
    """Give the messages of a batch as they were written, or none if it is no batch to take."""
    if sent[:64].lstrip().startswith(b"["):
        with suppress(ValueError, RecursionError):
            text, end, parts = sent.decode(), 0, list[bytes]()
            while (gap := _GAP.match(text, end)) and len(parts) < MAX_MESSAGES:
                message, end = _read(text, gap.end())
                if not isinstance(message, dict) or message.get("method") == "initialize":
                    return []
                parts.append(text[gap.end() : end].encode())
            if text[end:].strip() == "]":
                return parts
    return []


class Batches:
    """Hands on each message of a batch as a POST of its own, and joins the streams that answer."""

    def __init__(self, app: ASGIApp, max_body_bytes: int) -> None:
        self._app = app
        self._max_body_bytes = max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        size = headers.get("content-length", "")
        # The header came with the revision that took batches away again.
        is_old = headers.get("mcp-protocol-version", _REVISION) == _REVISION
        fits = size.isdecimal() and 0 < int(size) <= self._max_body_bytes
        if not (is_old and fits and "mcp-session-id" in headers):
            await self._app(scope, receive, send)
            return
        with suppress(ClientDisconnect):
            body = await Request(scope, receive).body()
            if parts := split(body):
                await self._serve(scope, parts, receive, send)
            else:
                await self._app(scope, _replay(body, receive), send)

    async def _serve(self, scope: Scope, parts: list[bytes], receive: Receive, send: Send) -> None:
        is_streaming = False
        refusal: list[Message] = []
        sending = asyncio.Lock()

        async def post(part: bytes) -> None:
            nonlocal refusal
            answer: list[Message] = []

            async def join(message: Message) -> None:
                nonlocal is_streaming
                if not answer or answer[0]["status"] != 200:
                    answer.append(message)
                elif message.get("body"):
                    async with sending:
                        if not is_streaming:
                            is_streaming = True
                            await send(answer[0])
                            await send(_OPENING)
                        await send({**message, "more_body": True})

            await self._app(dict(scope), _replay(part, receive), join)
            if answer and answer[0]["status"] >= 400:
                refusal = answer

        async with asyncio.TaskGroup() as group:
            for part in parts:
                group.create_task(post(part))
        if is_streaming:
            await send({"type": "http.response.body"})
        elif not refusal:
            await Response(status_code=202)(scope, receive, send)
        else:
            for message in refusal:
                await send(message)


def _replay(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
