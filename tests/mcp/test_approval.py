import asyncio

import mcp_types as types
import pytest
from mcp import Client, MCPError

from tests.mcp import shop
from tests.mcp.helpers import both_eras, connect, named, on_http, status, text
from toolrt.mcp import Identity, Server

YES = {"approval": types.ElicitResult(action="accept", content={"approve": True})}


async def never(context, params):
    await asyncio.Event().wait()


async def refund(client, key="order", **reply):
    return await client.session.call_tool(
        "refund", {"key": key}, allow_input_required=True, **reply
    )


async def runs(client):
    return int(text(await client.call_tool("runs", {"key": "order"})))


@both_eras
async def test_a_client_that_cannot_ask_does_not_run_the_tool(mode, caplog):
    async with Client(Server(shop.build()).sdk, mode=mode) as client:
        assert status(await refund(client)) == "needs_approval"
        assert await runs(client) == 0
    assert "approval needs a client with form elicitation tool='refund'" in caplog.messages


async def test_a_client_that_fails_to_ask_does_not_run_the_tool():
    async def fail(context, params):
        return types.ErrorData(code=types.INTERNAL_ERROR, message="No window")

    async with Client(Server(shop.build()).sdk, mode="legacy", elicitation_callback=fail) as client:
        assert status(await refund(client)) == "needs_approval"
        assert await runs(client) == 0


async def test_an_approval_counts_once_and_only_for_what_was_asked():
    async with Client(Server(shop.build()).sdk, elicitation_callback=never) as client:
        state = (await refund(client, input_responses=YES)).request_state
        assert await runs(client) == 0
        with pytest.raises(MCPError, match="requestState"):
            await refund(client, "another", input_responses=YES, request_state=state)
        assert status(await refund(client, input_responses=YES, request_state=state)) == "ok"
        again = await refund(client, input_responses=YES, request_state=state)
        assert isinstance(again, types.InputRequiredResult)
        assert await runs(client) == 1


@both_eras
async def test_an_approval_needs_the_state_that_the_server_sealed(mode):
    async with Client(Server(shop.build()).sdk, mode=mode) as client:
        with pytest.raises(MCPError, match="requestState"):
            await refund(client, input_responses=YES, request_state='["1", null]')
        assert await runs(client) == 0


async def test_an_approval_counts_only_for_the_tenant_that_was_asked():
    def identify(request, token):
        return Identity(tenant=request.headers["user"])

    async with (
        on_http(Server(shop.build(), auth="upstream", identify=identify)) as url,
        connect(url, named() | {"user": "u1"}, elicitation_callback=never) as asked,
        connect(url, named() | {"user": "u2"}, elicitation_callback=never) as other,
    ):
        reply = {"input_responses": YES, "request_state": (await refund(asked)).request_state}
        assert isinstance(await refund(other, **reply), types.InputRequiredResult)
        assert await runs(other) == 0
        assert status(await refund(asked, **reply)) == "ok"


async def test_workers_with_one_key_read_each_others_approvals():
    one, other = (Server(shop.build(), approval_keys=["k" * 32]).sdk for _ in range(2))
    async with Client(one, elicitation_callback=never) as asking, Client(other) as running:
        state = (await refund(asking)).request_state
        assert status(await refund(running, input_responses=YES, request_state=state)) == "ok"


async def test_a_stop_does_not_wait_for_the_person():
    server = Server(shop.build())

    async def stop_instead(context, params):
        server.stop()
        await never(context, params)

    async with Client(server.sdk, mode="legacy", elicitation_callback=stop_instead) as client:
        assert status(await refund(client)) == "needs_approval"
