"""Reads and writes a standard stream without blocking the event loop."""

import math
import os
import stat
from typing import Self

import anyio

_READ_BYTES = 1 << 16


class Descriptor:
    """A pipe or a socket is polled. A file, a terminal, and anything on Windows needs a thread."""

    def __init__(self, fd: int) -> None:
        mode = os.fstat(fd).st_mode
        self._fd = fd
        self._polled = os.name == "posix" and (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode))
        self._threads = anyio.CapacityLimiter(math.inf)  # The default one is the host's.

    def __enter__(self) -> Self:
        if self._polled:
            os.set_blocking(self._fd, False)
        return self

    def __exit__(self, *_: object) -> None:
        if self._polled:  # The mode is shared with whoever has the stream next.
            os.set_blocking(self._fd, True)

    async def read(self) -> bytes:
        if self._polled:
            await anyio.wait_readable(self._fd)
            return os.read(self._fd, _READ_BYTES)
        return await anyio.to_thread.run_sync(
            os.read, self._fd, _READ_BYTES, abandon_on_cancel=True, limiter=self._threads
        )

    def write_now(self, data: bytearray) -> int:
        """Write what fits without waiting, and give its length. `write` reports any failure."""
        try:
            return os.write(self._fd, data) if self._polled else 0
        except OSError:
            return 0

    async def write(self, data: bytearray) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[await self._write_some(rest) :]

    async def _write_some(self, data: memoryview) -> int:
        if not self._polled:
            return await anyio.to_thread.run_sync(
                os.write, self._fd, data, abandon_on_cancel=True, limiter=self._threads
            )
        try:
            return os.write(self._fd, data)
        except BlockingIOError:
            await anyio.wait_writable(self._fd)
            return 0
