"""`toolrt unknown`, on each store."""

import asyncio
import json
import sys
from datetime import datetime
from pathlib import Path

import pytest

from toolrt import OutcomeUnknown, Runtime, tool
from toolrt.cli import main
from toolrt.sqlite import SQLiteCoordinator

HOSTILE = "a\x1b[2J\nb\u202e\ud800"


@tool(remember=60)
async def refund(order: int) -> str:
    raise OutcomeUnknown("The bank hung up.")


@pytest.fixture
def unknown(capsys, monkeypatch):
    async def unknown(*argv):
        capsys.readouterr()
        return await asyncio.to_thread(main, ["unknown", *map(str, argv)]), *capsys.readouterr()

    monkeypatch.setattr(sys, "path", list(sys.path))
    return unknown


@pytest.fixture
def target(place, settings, monkeypatch):
    """Names a runtime on the test's store, which has a prefix of its own."""
    runtime = Runtime(coordinator=place.coordinator(**settings))
    monkeypatch.setattr(sys.modules[__name__], "runtime", runtime, raising=False)
    return f"{__name__}:runtime"


@pytest.mark.stores("sqlite", "postgres", "redis", always=True)
async def test_calls_are_listed_and_resolved(unknown, target, start):
    code, out, err = await unknown(target)
    assert (code, out, "There is no toolrt store" in err) == (2, "", True)
    assert await unknown(target) == (code, out, err)  # The first made none.

    runtime = await start(refund)
    async with runtime.session("chat", tenant="acme") as session:
        for order in 1, 2:
            await session.call("refund", {"order": order}, call_id=f"call_{order}")
    first, second = json.loads((await unknown(target, "--json"))[1])
    started = datetime.fromisoformat(first.pop("started_at"))
    assert started == (await runtime.unknown_calls())[0].started_at
    key = first.pop("idempotency_key")
    assert first == {"tenant": "acme", "session_id": "chat", "call_id": "call_1", "name": "refund"}

    done = await unknown(target, "--took-effect", key, "--output", "Refunded")
    assert done == (0, "refund call_1 is now ok.\n", "")
    code, _, err = await unknown(target, "--no-effect", key)
    assert (code, "no unknown call has the key" in err) == (2, True)
    assert (await unknown(target, "--no-effect", second["idempotency_key"]))[0] == 0
    none = "No call is unknown. A dead worker's calls appear once its lease has run out.\n"
    assert await unknown(target) == (0, "", none)
    async with runtime.session("chat", tenant="acme") as session:
        updates = [(update.call_id, update.status) for update in session.take_updates()]
        assert updates == [("call_1", "ok"), ("call_2", "cancelled")]
        assert (await session.call("refund", {"order": 1})).output == "Refunded"


async def test_stored_text_stays_text(unknown, tmp_path):
    path = tmp_path / "calls.db"
    async with (
        Runtime([refund], coordinator=SQLiteCoordinator(path, timeout=30)) as runtime,
        runtime.session(HOSTILE, tenant=HOSTILE) as session,
    ):
        await session.call("refund", {"order": 1}, call_id=HOSTILE)
    _, line = (await unknown("--coordinator", path))[1].splitlines()
    key, _, *cells = line.split()
    assert cells == ["refund", *[r"a\x1b[2J\nb\u202e\ud800"] * 3]
    assert json.loads((await unknown("--coordinator", path, "--json"))[1])[0]["call_id"] == HOSTILE
    assert (await unknown("--coordinator", path, "--no-effect", key))[1][:-1].isprintable()


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--coordinator", "cals.db"], "cannot start: There is no toolrt store at"),
        (["--coordinator", "empty"], "There is no toolrt store at"),
        (["--coordinator", "."], "There is no toolrt store at"),
        (["--coordinator", "notes"], "cannot be used as a toolrt store"),
        (["--coordinator", "cals.db", "--output", "x"], "--output needs --took-effect"),
        (["--coordinator", "cals.db", "--took-effect", "a", "--no-effect", "a"], "not allowed"),
        ([f"{__name__}:refund"], "has no coordinator"),
        (["notes"], "--coordinator"),
        ([], "--coordinator is required"),
    ],
)
async def test_a_mistake_gives_one_line_and_writes_nothing(
    argv, message, unknown, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    files = {"empty": "", "notes": "Buy milk."}
    for name, text in files.items():
        Path(name).write_text(text)
    code, out, err = await unknown(*argv)
    assert (code, out, err.count("\n"), message in err) == (2, "", 1, True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files
