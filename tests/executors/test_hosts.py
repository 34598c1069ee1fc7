"""Whole programs: how they are found by their workers, and what is left when they die."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.executors.helpers import alive, is_dead, linux_only

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "docs/examples/coding_agent.py"


def python(*argv, cwd):
    return subprocess.Popen(
        [sys.executable, "-u", "-W", "error", *argv],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


SCRIPT = """
import asyncio, atexit, dataclasses, toolrt

@dataclasses.dataclass
class Box:
    n: int

@toolrt.tool(run_in="process")
def double(box: Box):
    atexit.register(print, "worker exits")
    return Box(twice(box.n))

def twice(n):
    return 2 * n

async def main():
    print("host starts")
    async with toolrt.Runtime([double]) as rt:
        result = await rt.call("double", {"box": {"n": 21}})
    print(result.output == Box(42))

asyncio.run(main())
print("host ends")
"""


def test_a_tool_in_a_script_with_no_main_guard_does_not_run_the_script_again(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/settings.py").touch()
    (tmp_path / "app/__main__.py").write_text("from . import settings" + SCRIPT)
    output = python("-m", "app", cwd=tmp_path).communicate()
    assert output == ("host starts\nworker exits\nTrue\nhost ends\n", "")


HOST = """
import asyncio, toolrt
from tests.executors.bodies import FAMILY, stuck

@toolrt.tool(flags=toolrt.ToolFlag.CANCELLABLE)
async def shell(ctx: toolrt.RunContext):
    await ctx.run_command(["sh", "-c", FAMILY])

async def main():
    async with toolrt.Runtime([stuck, shell], cancel_grace=0.05) as rt:
        rt.subscribe(lambda e: isinstance(e, toolrt.CallProgress) and print(e.message.strip()))
        await rt.call_all([toolrt.ToolCall("stuck", {"how": "native"}), toolrt.ToolCall("shell")])

asyncio.run(main())
"""


@linux_only
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_nothing_outlives_the_host(tmp_path, number):
    with python("-c", HOST, cwd=tmp_path) as host:
        try:
            pids = (host.stdout.readline() + host.stdout.readline()).split()
            assert len(alive(pids)) == 8
        finally:
            os.killpg(host.pid, number)  # As a terminal does.
        errors = host.stderr.read()  # It ends when every process that shares it has.
    assert host.returncode == -number
    assert errors.splitlines().count("KeyboardInterrupt") == (number == signal.SIGINT)
    while number == signal.SIGKILL and not all(map(is_dead, pids)):
        time.sleep(0.005)
    assert all(map(is_dead, pids))


@linux_only
def test_the_coding_agent(tmp_path):
    assert len(EXAMPLE.read_text().splitlines()) < 100
    edit, read, search, flood, hung, hog = (
        python(EXAMPLE, cwd=tmp_path).communicate()[0].splitlines()
    )
    assert edit == "edit: ok: 'Edited.'"
    assert read == r"read: ok: 'answer = 42\n'"
    assert search == """search: ok: '["app.py:1: answer = 42"]'"""
    assert flood.startswith("shell: ok")
    assert "finished" in flood
    assert hung.startswith("shell: timed_out")
    assert alive([hung.partition("started ")[2].rstrip("\\n'")]) == []
    assert hog.startswith("python: error")
    assert "500 MB" in hog
