import asyncio
import os
from contextlib import contextmanager

import psutil
import pytest

linux_only = pytest.mark.skipif(not psutil.LINUX, reason="needs Linux")


def alive(pids):
    """A zombie counts."""
    return [pid for pid in map(int, pids) if psutil.pid_exists(pid)]


def is_dead(pid):
    """For an orphan, which the system reaps in its own time."""
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def children():
    return set(psutil.Process().children(recursive=True))


@contextmanager
def nothing_left():
    before = children(), set(os.listdir("/dev/fd"))
    yield
    assert children() - before[0] == set()
    assert len(os.listdir("/dev/fd")) <= len(before[1])


async def until(condition):
    """Poll for something in another process, which sends no event."""
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)
