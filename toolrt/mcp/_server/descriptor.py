"""Reads and writes a standard stream without blocking the event loop."""

import asyncio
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
        self._loop = asyncio.get_running_loop()
        self._chunk: asyncio.Future[bytes] | None = None  # None unless the loop is watching.

    def __enter__(self) -> Self:
        if self._polled:
            os.set_blocking(self._fd, False)
        return self

    def __exit__(self, *_: object) -> None:
        self._unwatch()
        if self._polled:  # The mode is shared with whoever has the stream next.
            os.set_blocking(self._fd, True)

    async def read(self) -> bytes:
        if self._polled:
            if self._chunk is None:
                self._loop.add_reader(self._fd, self._take)
            self._chunk = self._loop.create_future()
            return await self._chunk
        return await anyio.to_thread.run_sync(
            os.read, self._fd, _READ_BYTES, abandon_on_cancel=True, limiter=self._threads
        )

    def _take(self) -> None:
        """The watch outlasts a read, as renewing it is slow. It ends when nobody is waiting."""
        if self._chunk is None or self._chunk.done():
            self._unwatch()
            return
        try:
            self._chunk.set_result(os.read(self._fd, _READ_BYTES))
        except BlockingIOError:  # Another process has the stream too, and was first.
            pass
        except OSError as error:
            self._chunk.set_exception(error)

    def _unwatch(self) -> None:
        if self._chunk is not None:
            self._chunk = None
            self._loop.remove_reader(self._fd)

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
