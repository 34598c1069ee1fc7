"""The example service under uvicorn on loopback, with a real HTTP client."""

import asyncio
import json
import runpy
import socket
from pathlib import Path

import httpx
import pytest
import uvicorn

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "docs/examples/fastapi_service.py"))
A, B = ({"Authorization": f"Bearer key-{letter}"} for letter in "ab")


class Service:
    """The bank, and a wrapper of the app that notes disconnects and finished requests."""

    def __init__(self, database):
        self.charges = []
        self.may_charge, self.disconnected = asyncio.Event(), asyncio.Event()
        self.finished = asyncio.Queue()
        self.app = EXAMPLE["create_app"](self, database)

    async def charge(self, tenant, euros):
        await self.may_charge.wait()
        self.charges.append((tenant, euros))
        return "Paid."

    async def add_up(self, tenant):
        await self.may_charge.wait()
        return f"Figures for {tenant}."

    async def __call__(self, scope, receive, send):
        async def listen():
            if (message := await receive())["type"] == "http.disconnect":
                self.disconnected.set()
            return message

        try:
            await self.app(scope, listen, send)
        finally:
            self.finished.put_nowait(scope["type"])

    async def post(self, path, body, headers=A):
        response = await self.client.post(f"/chats/1/{path}", json=body, headers=headers)
        await self.finished.get()
        return [json.loads(line) for line in response.text.splitlines()]

    async def stored(self, headers=A):
        response = await self.client.get("/chats/1/results", headers=headers)
        return [(result["call_id"], result["status"]) for result in response.json()]


@pytest.fixture
async def service(tmp_path):
    service = Service(str(tmp_path / "db"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = uvicorn.Server(uvicorn.Config(service, log_config=None, ws="none"))
        serving = asyncio.create_task(server.serve([listener]))
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as service.client:
            yield service
        service.may_charge.set()
        server.should_exit = True
        await serving


def payment(euros, call_id):
    return {"name": "pay", "arguments": {"euros": euros}, "call_id": call_id}


async def test_approval_arrives_in_a_later_request_and_counts_once(service):
    service.may_charge.set()
    paths = []
    for euros in (9000, 500):  # Under one id, as some providers send them.
        ticket, asked = await service.post("calls", {**payment(euros, "c1"), "approved": True})
        assert asked["status"] == "needs_approval"
        paths.append(f"approvals/{ticket['approval_token']}")
    yes = {"approved": True}
    assert "No such call" in (await service.post(paths[1], yes, B))[0]["detail"]
    progress, result = await service.post(paths[1], yes)
    assert (progress, result["content"]) == ({"progress": "Contacting the bank"}, "Paid.")
    assert "No such call" in (await service.post(paths[1], yes))[0]["detail"]
    assert (await service.post(paths[0], {"approved": False}))[0]["status"] == "denied"
    assert service.charges == [("tenant-a", 500)]
    assert await service.stored(B) == []


async def test_a_client_that_leaves_in_the_middle_of_a_payment_has_its_result_stored(service):
    request = service.client.stream("POST", "/chats/1/calls", json=payment(50, "c1"), headers=A)
    async with request as response:
        assert b"Contacting" in await response.aiter_raw().__anext__()
    await service.disconnected.wait()
    [retry] = await service.post("calls", payment(50, "c2"))
    assert (retry["status"], service.charges) == ("rejected", [])
    service.may_charge.set()
    await service.finished.get()
    assert await service.stored() == [("c2", "rejected"), ("c1", "ok")]
    assert service.charges == [("tenant-a", 50)]


async def test_a_slow_report_holds_up_no_request_and_reaches_a_later_one(service):
    async def say(text, headers=A):
        return (await service.post("messages", {"text": text}, headers))[0]

    assert "running in the background" in await say("A report, please.")
    service.may_charge.set()
    while ("call_0", "ok") not in await service.stored():
        await service.finished.get()
    assert await say("Any news?", B) == "I read: Any news?"
    assert "Figures for tenant-a." in await say("Any news?")
    assert await say("Any more?") == "I read: Any more?"
