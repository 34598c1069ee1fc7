"""An MCP server inside a FastAPI app, at /tools/mcp.

SHOP_TOKEN=... uvicorn --factory mcp_mounted:create_app --timeout-graceful-shutdown 30
"""

import os

from fastapi import FastAPI
from mcp.server.auth.provider import AccessToken
from starlette.requests import Request

from toolrt import RunContext, tool
from toolrt.mcp import Identity, Server, SharedToken


@tool(on_duplicate="reject", duplicate_key="args")
async def book(seat: str, ctx: RunContext) -> str:
    """Book a seat."""
    return f"Booked {seat} in {ctx.session_id}."


def identify(request: Request, token: AccessToken | None) -> Identity:
    # The tenant still comes from the token, so the header cannot reach another tenant's calls.
    return Identity(session=request.headers.get("X-Conversation"))


def create_app() -> FastAPI:
    server = Server([book], auth=SharedToken(os.environ["SHOP_TOKEN"]), identify=identify)
    tools = server.asgi()
    app = FastAPI(lifespan=tools.lifespan)
    app.mount("/tools", tools)
    return app
