import asyncio
import os
import uuid

import pytest

from tests.redis.servers import CLUSTER, PROGRAM, Server, connect
from toolrt.redis import RedisCoordinator
from toolrt.redis._link import Link


def pytest_asyncio_loop_factories(item):
    """Worker processes run their own loops, so another loop here would only repeat the test."""
    return {"asyncio": asyncio.new_event_loop} if item.path.name == "test_processes.py" else None


@pytest.fixture(scope="package")
def shared_server():
    if PROGRAM is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("redis-server is not on the PATH")
    with Server() as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.start()


@pytest.fixture
def prefix():
    return f"test-{uuid.uuid4().hex}"


@pytest.fixture
def settings():
    """The coordinators' options. By default a busy machine is not taken for an outage."""
    return {"lease": 60, "timeout": 30}


@pytest.fixture
async def runtime_options(server, prefix, settings):
    """Makes each runtime from `start` one more worker."""
    clients = []

    def options():
        if CLUSTER:
            clients.append(connect(server.url))
        target = clients[-1] if CLUSTER else server.url
        return {"coordinator": RedisCoordinator(target, prefix=prefix, **settings)}

    yield options
    for client in clients:
        await client.aclose()


@pytest.fixture
def workers(start):
    async def workers(*tools, count=2, **options):
        return [await start(*tools, **options) for _ in range(count)]

    return workers


@pytest.fixture
def unsubscribed(monkeypatch):
    """A subscription has every record read again, at a moment that a test cannot choose."""
    monkeypatch.setattr(Link, "listen", lambda *_: asyncio.Event().wait())


@pytest.fixture
def entries(server, prefix):
    """Waits until the records of a kind, `key` or `id`, have so many entries in all."""

    def count(kind):
        records = [found for key, (_, found) in server.dump(prefix).items() if f":{kind}:" in key]
        return sum(text[0] == "{" for found in records if type(found) is list for text in found)

    async def entries(kind, expected):
        async with asyncio.timeout(20):
            while count(kind) != expected:
                await asyncio.sleep(0.005)

    return entries
