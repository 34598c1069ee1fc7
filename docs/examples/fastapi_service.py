"""A multi-tenant chat service, with a session for each request.

    pip install . fastapi uvicorn
    python docs/examples/fastapi_service.py

The model is scripted. Ask it for a report: the request returns at once, and one that is made ten
minutes later gets the result.

    curl localhost:8000/chats/1/messages -H 'Authorization: Bearer key-a' \
        --json '{"text": "A report, please."}'

Calls can also be made directly, with streamed progress, and approval in a later request.

    curl -N localhost:8000/chats/1/calls -H 'Authorization: Bearer key-a' \
        --json '{"name": "pay", "arguments": {"euros": 500}, "call_id": "c1"}'
    curl -N localhost:8000/chats/1/approvals/TOKEN -H 'Authorization: Bearer key-a' \
        --json '{"approved": true}'
    curl localhost:8000/chats/1/results -H 'Authorization: Bearer key-a'
"""

import asyncio
import json
import secrets
import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Annotated, Any

import uvicorn
from fastapi import Body, Depends, FastAPI, HTTPException
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel

from toolrt import (
    CallFinished,
    CallProgress,
    Event,
    RunContext,
    Runtime,
    Session,
    Status,
    ToolCall,
    ToolFlag,
    keep_results,
    tool,
)
from toolrt.providers import openai_chat

TENANTS = {"key-a": "tenant-a", "key-b": "tenant-b"}  # Stands in for real authentication.


class Bank:
    async def charge(self, tenant: str | None, euros: int) -> str:
        await asyncio.sleep(3)
        return f"Charged {euros} euros to {tenant}."

    async def add_up(self, tenant: str | None) -> str:
        await asyncio.sleep(600)
        return f"{tenant} spent 40 euros this year."


@tool(
    flags=ToolFlag.CANCELLABLE,
    on_duplicate="reject",
    needs_approval=lambda args: args["euros"] > 100,
)
async def pay(euros: int, ctx: RunContext[Bank]) -> str:
    """Charge the customer's card."""
    ctx.commit()  # From here on, a disconnect cannot stop the payment.
    ctx.progress("Contacting the bank", done=0, total=1)
    return await ctx.userdata.charge(ctx.tenant, euros)


@tool(read_only=True, on_duplicate="reject")
async def report(ctx: RunContext[Bank]) -> str:
    """Add up the year's spending. It takes ten minutes."""
    await ctx.update("Adding up")
    return await ctx.userdata.add_up(ctx.tenant)


async def model(history: list[Any], tools: list[Any]) -> dict[str, Any]:
    """Stands in for a Chat Completions request. It calls `report` if asked, and quotes tools."""
    message: dict[str, Any] = {"role": "assistant", "content": f"I read: {history[-1]['content']}"}
    if history[-1]["role"] == "user" and "a report" in history[-1]["content"].lower():
        call = {"id": "call_0", "function": {"name": "report", "arguments": "{}"}}
        message = {"role": "assistant", "tool_calls": [call]}
    return {"choices": [{"message": message, "finish_reason": "stop"}]}


class CallBody(BaseModel):
    name: str
    arguments: dict[str, Any] | str | None = None
    call_id: str | None = None


class Store:
    def __init__(self, path: str) -> None:
        self._path = path

    async def run(self, sql: str, *values: object) -> list[Any]:
        def query() -> list[Any]:
            with closing(sqlite3.connect(self._path)) as db, db:
                return db.execute(sql, values).fetchall()

        return await asyncio.to_thread(query)


def create_app(bank: Bank, database: str) -> FastAPI:
    runtime, store = Runtime([pay, report], userdata=bank), Store(database)

    # A listener outlives the request, so a result is stored whether or not the client stays.
    async def keep(event: Event) -> None:
        if isinstance(event, CallFinished):
            row = event.tenant, event.session_id, event.result.to_json()
            await store.run("insert into results values (?, ?, ?)", *row)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        await store.run("create table if not exists results (tenant, chat, result)")
        await store.run("create table if not exists messages (tenant, chat, added)")
        await store.run(
            "create table if not exists pending (token primary key, tenant, chat, call)"
        )
        runtime.subscribe(keep)
        async with runtime:
            yield
            await runtime.aclose(timeout=30)  # Do not hold a shutdown up for a whole report.

    async def open_session(
        chat: str, key: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]
    ) -> AsyncIterator[Session[Bank]]:
        if key.credentials not in TENANTS:
            raise HTTPException(401)
        tenant = TENANTS[key.credentials]
        async with runtime.session(chat, tenant=tenant, detach=True) as session:
            yield session

    Chat = Annotated[Session[Bank], Depends(open_session)]

    def stream(session: Session[Bank], body: CallBody, approved: bool | None) -> StreamingResponse:
        """Run one call, as a JSON line for each progress event and one for the result."""
        lines: asyncio.Queue[Event | None] = asyncio.Queue()
        session.subscribe(lines.put_nowait)
        handle = session.submit(ToolCall(**body.model_dump(), approved=approved))

        async def follow() -> AsyncIterator[str]:
            ending = asyncio.create_task(handle.result())
            ending.add_done_callback(lambda _: lines.put_nowait(None))
            while (event := await lines.get()) is not None:
                if isinstance(event, CallProgress):
                    yield json.dumps({"progress": event.message}) + "\n"
            result = await ending
            if result.status is Status.NEEDS_APPROVAL:
                # Kept under a token of its own, as providers reuse call ids: what runs must be
                # exactly what was asked about.
                token, body.call_id = secrets.token_urlsafe(), result.call_id
                row = token, session.tenant, session.id, body.model_dump_json()
                await store.run("insert into pending values (?, ?, ?, ?)", *row)
                yield json.dumps({"approval_token": token}) + "\n"
            yield result.to_json() + "\n"

        return StreamingResponse(follow(), media_type="application/x-ndjson")

    app = FastAPI(lifespan=lifespan)

    @app.post("/chats/{chat}/messages")
    async def say(session: Chat, text: Annotated[str, Body(embed=True)]) -> str:
        place = session.tenant, session.id
        select = "select added from messages where tenant = ? and chat = ? order by rowid"
        past = [each for (added,) in await store.run(select, *place) for each in json.loads(added)]
        with keep_results(session):  # If this request fails, the next is given its results.
            late = openai_chat.render(session.take_updates(), calls=[])
            new = [{"role": "user", "content": text}, *late]
            while True:
                response = await model(past + new, openai_chat.declare([report]))
                calls = openai_chat.parse(response)
                results = await session.call_all(calls)
                new += [openai_chat.message(response), *openai_chat.render(results, calls=calls)]
                if not calls:
                    break
            await store.run("insert into messages values (?, ?, ?)", *place, json.dumps(new))
        return new[-1]["content"]

    @app.post("/chats/{chat}/calls")
    async def call(session: Chat, body: CallBody) -> StreamingResponse:
        return stream(session, body, None)

    @app.post("/chats/{chat}/approvals/{token}")
    async def decide(
        session: Chat, token: str, approved: Annotated[bool, Body(embed=True)]
    ) -> StreamingResponse:
        # Taking the row makes a decision count once, however often it is sent.
        take = "delete from pending where tenant = ? and chat = ? and token = ? returning call"
        for (stored,) in await store.run(take, session.tenant, session.id, token):
            return stream(session, CallBody.model_validate_json(stored), approved)
        raise HTTPException(404, "No such call is waiting for approval.")

    @app.get("/chats/{chat}/results")
    async def results(session: Chat) -> list[Any]:
        select = "select result from results where tenant = ? and chat = ? order by rowid"
        return [json.loads(text) for (text,) in await store.run(select, session.tenant, session.id)]

    return app


if __name__ == "__main__":
    uvicorn.run(create_app(Bank(), "results.sqlite"))
