"""Ctrl-C, sent to a real process."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

STUCK = """
import asyncio, threading
from toolrt import RunContext, Runtime, Toolset, tool

@tool
def stuck(ctx: RunContext):
    ctx.progress("waiting")
    threading.Event().wait()

class Slow(Toolset):
    async def setup(self):
        print("waiting")
        await asyncio.Event().wait()

runtime = Runtime([stuck], cancel_grace=0.01)
slow = Slow()
"""


@contextmanager
def interrupted(*arguments):
    """Start a call, and press Ctrl-C once it is waiting."""
    with subprocess.Popen(
        [sys.executable, "-m", "toolrt", "call", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        cwd=Path(__file__).parents[2],
    ) as process:
        try:
            assert process.stderr.readline().endswith("waiting\n")
            process.send_signal(signal.SIGINT)
            yield process
        finally:
            process.kill()


@pytest.fixture
def stuck(tmp_path):
    (file := tmp_path / "stuck.py").write_text(STUCK)
    return file


def test_a_cancellable_tool_is_cancelled():
    with interrupted("tests.mcp.held:tools", "forever") as process:
        assert process.stderr.read().startswith("toolrt: cancelled: ")
        assert process.wait() == 130


def test_any_other_is_waited_for(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with interrupted("tests.mcp.held:tools", "wait", f'{{"fifo": "{fifo}"}}') as process:
        assert "cannot be cancelled" in process.stderr.readline()
        fifo.write_text("done")
        assert (process.stdout.read(), process.wait()) == ("done\n", 0)


def test_a_second_press_gives_up_even_on_a_thread(stuck):
    with interrupted(f"{stuck}:runtime", "stuck") as process:
        assert "cannot be cancelled" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert "its outcome is unknown" in process.stderr.read()
        assert process.wait() == 130


def test_a_slow_start_is_cut_short(stuck):
    with interrupted(f"{stuck}:slow", "any") as process:
        assert (process.stderr.read(), process.wait()) == ("", 130)
