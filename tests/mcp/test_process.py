"""`toolrt serve` as a process: its streams, bad lines, and signals."""

import asyncio
import json
import os
import signal
import time
from asyncio.subprocess import PIPE
from contextlib import asynccontextmanager

import pytest

from tests.mcp import shop
from tests.mcp.helpers import ROOT, SERVE, begin, connect, named, status, text
from tests.mcp.test_http import INITIALIZE, SECRET, knock


@asynccontextmanager
async def serving(*arguments, program=SERVE, **options):
    options = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE, "cwd": ROOT} | options
    process = await asyncio.create_subprocess_exec(*program, *arguments, limit=8 << 20, **options)
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


def call(id, name, **arguments):
    params = {"name": name, "arguments": arguments}
    return {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}


def lines(*messages):
    return b"".join(json.dumps(message).encode() + b"\n" for message in messages)


async def answers(process, count):
    received = [json.loads(await process.stdout.readline()) for _ in range(count)]
    return {message["id"]: message for message in received}


def said(message):
    return message["result"]["content"][0]["text"]


async def test_nothing_that_is_printed_reaches_the_client_and_piped_requests_are_answered():
    requests = lines(INITIALIZE, call(2, "chatter"), call(3, "give", kind="large"))
    async with serving("tests.mcp.noisy:runtime") as process:
        process.stdin.write(requests)
        received = await answers(process, 3)
        out, err = await process.communicate(lines(call(4, "add", a=1)).rstrip())
    assert said(received[2]) == "read ''"
    assert len(received[3]["result"]["content"][0]["data"]) == 4 << 20
    assert (said(json.loads(out)), process.returncode) == ("2", 0)
    for source in ("an import", "an import's descriptor", "print", "the descriptor", "a child"):
        assert f"from {source}" in err.decode()


async def test_a_line_that_is_no_message_is_answered_and_harms_no_other(tmp_path):
    sent, received = tmp_path / "in", tmp_path / "out"  # Files, which cannot be polled.
    huge = "a" * (5 << 20)
    sent.write_bytes(
        lines(INITIALIZE)
        + b"\r\n{nonsense\n\xff\n"
        + lines(call("odd", "give", kind="\ud800"), {"id": 7, "method": "ping"})
        + lines({"jsonrpc": "2.0", "id": 1.5, "method": "ping"})
        + b" " * (5 << 20)
        + b"1\n"
        + lines(call(9, "add", a=huge), {"method": "a", "params": {"id": [huge]}, "id": "z"})
        + lines({"id": 10, "result": huge})
        + lines(call(8, "add", a=1)).replace(b"\n", b"\r\n")
    )
    with sent.open("rb") as stdin, received.open("wb") as stdout:
        async with serving("tests.mcp.shop:runtime", stdin=stdin, stdout=stdout) as process:
            assert await process.wait() == 0
    messages = [json.loads(line) for line in received.read_text().splitlines()]
    assert [(m["id"], m["error"]["message"]) for m in messages if "error" in m] == [
        (None, "Parse error"),
        (None, "Parse error"),
        ("odd", "Invalid request"),
        (7, "Invalid request"),
        (None, "Invalid request"),
        *((id, "Too large: the limit is 4194304 bytes") for id in (None, 9, "z", None)),
    ]
    assert said(messages[-1]) == "2"


async def test_arguments_reach_the_runtime_as_they_were_written_alone_or_in_a_batch():
    async with serving("tests.mcp.shop:runtime") as process, shop.build() as rt:
        process.stdin.write(lines(INITIALIZE))
        await answers(process, 1)
        for arguments in shop.PAYMENTS:
            alone, expected = (
                shop.payment(arguments),
                (await rt.call("transfer", arguments)).content,
            )
            process.stdin.write(alone + b"\n")
            assert said((await answers(process, 1))[2]) == expected
            process.stdin.write(b"[%s , %s]\n" % (alone, json.dumps(call(3, "add", a=1)).encode()))
            received = await answers(process, 2)
            assert (said(received[2]), said(received[3])) == (expected, "2")


async def test_a_client_that_reads_nothing_gets_no_more_done_and_one_that_leaves_ends_the_server():
    requests = [call(id, "bulk", key="a") for id in range(2, 302)]
    read, write = os.pipe()
    async with serving("tests.mcp.shop:runtime", stdout=write) as process:
        os.close(write)
        process.stdin.write(lines(INITIALIZE, *requests))
        with open(read, "rb") as output:  # Unlike the process's own stream, it reads only if asked.
            await asyncio.to_thread(output.readline)
            await asyncio.sleep(0.3)  # Time enough for the server to run every call, if it would.
            began = time.time()
            received = await asyncio.to_thread(lambda: [output.readline() for _ in requests])
        process.stdin.write(lines(call(1, "add", a=1)))
        assert b"stopped reading" in await process.stderr.readline()
        assert await process.wait() == 0
    ran_at = [float(said(json.loads(line)).split()[0]) for line in received]
    assert sum(at < began for at in ran_at) < 100


@pytest.mark.parametrize("ending", ["SIGTERM", "end of input"])
async def test_stdio_drains(ending, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    async with serving("tests.mcp.held:tools") as process:
        process.stdin.write(
            lines(INITIALIZE, call(2, "wait", fifo=str(fifo)), call(3, "forever"), call(4, "pid"))
        )
        await answers(process, 2)
        process.terminate() if ending == "SIGTERM" else process.stdin.close()
        assert "cancelled" in said((await answers(process, 1))[3])
        fifo.write_text("done")
        assert said((await answers(process, 1))[2]) == "done"
        assert await process.wait() == 0


async def test_http_drains_and_a_second_signal_forces():
    arguments = "tests.mcp.shop:runtime", "--http", "--port=0", "--token-env=TOKEN"
    token = {"Authorization": f"Bearer {SECRET}"}
    async with serving(*arguments, env=os.environ | {"TOKEN": SECRET}) as process:
        url = (await process.stderr.readline()).split()[-1].decode()
        assert await knock(url) == 401
        async with (
            connect(url, token, mode="legacy") as old,
            connect(url, token | named()) as new,
            new.listen(tools_list_changed=True) as changes,
        ):
            kept = [await begin(old, "book", "a"), await begin(new, "book", "b")]
            dropped = await begin(old, "search", "c")
            process.send_signal(signal.SIGTERM)
            assert status(await dropped) == "cancelled"
            assert [change async for change in changes] == []
            assert not any(task.done() for task in kept)
            process.send_signal(signal.SIGINT)
            for task in kept:
                assert "outcome is unknown" in text(await task)
            assert await process.wait() == 0
        assert b"Traceback" not in await process.stderr.read()
