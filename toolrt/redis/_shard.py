"""The records that share one hash tag, and the task that syncs them.

One request is in flight at a time. That keeps a worker's writes in order, and whatever is touched
meanwhile goes into the next one: under load, many calls share a round trip.
"""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from typing import Any, TypeVar

from pydantic_core import from_json, to_json

from toolrt import _log
from toolrt.redis._batch import Batch, Change, Reading
from toolrt.redis._lane import Lane
from toolrt.redis._link import Link
from toolrt.redis._members import STEPS_TO_TIMEOUT
from toolrt.redis._record import HURRY_AT, Record

_MAX_BATCH = 256  # Records in a request. Redis serves nobody else while the script runs.
_MAX_BATCH_BYTES = 4 << 20  # A request too large to be answered in time would fail on every retry.

R = TypeVar("R", bound=Record[Any])


class Shard:
    def __init__(self, link: Link, prefix: str, tag: int, lease: float, timeout: float) -> None:
        self.loop = asyncio.get_running_loop()
        self.worker = link.worker
        self.prefix = f"{prefix}:{{{tag}}}:"
        self.lease = lease
        self.records: dict[str, Record[Any]] = {}  # Every one that is not idle.
        self._link = link
        self._own_keys = f"{self.prefix}clock", f"{self.prefix}sequence:{self.worker}"
        self._sequence = 0
        self._touched: OrderedDict[Record[Any], None] = OrderedDict()
        self._sending: list[Record[Any]] = []
        self._idle = asyncio.Event()  # Clear while the pump has something to send.
        self._idle.set()
        self._work: asyncio.Future[None] = self.loop.create_future()  # Wakes an idle pump.
        self._closed = False
        self._step = timeout / STEPS_TO_TIMEOUT
        self._stepper: asyncio.TimerHandle | None = None
        self._answered = False  # Since the last step.
        self._failures = 0  # In a row.
        self._request: asyncio.Timeout | None = None
        self._request_stalls = 0

    def record(self, kind: type[R], name: str) -> R:
        key = self.prefix + name
        record = self.records.get(key)
        if not isinstance(record, kind):
            record = self.records[key] = kind(self, key)
        return record

    def schedule(self, record: Record[Any]) -> None:
        if self._closed or self.records.get(record.key) is not record:
            return
        self._touched[record] = None
        if self._idle.is_set():
            self._answered = True  # This step has begun already, so it does not count.
            self._idle.clear()
            self._wake()
            if self._stepper is None:
                self._stepper = self.loop.call_later(self._step, self._take_step)

    def check(self) -> None:
        """Renew the leases that are due, and give up those that have lapsed."""
        now = self.loop.time()
        for record in list(self.records.values()):
            record.check(now)
        # A lease must not run out behind a flood of arrivals. The oldest ends up first.
        late = [r for r in self._touched if r.seats and now - r.renewed > self.lease * HURRY_AT]
        for record in sorted(late, key=lambda record: -record.renewed):
            self._touched.move_to_end(record, last=False)

    async def flush(self) -> None:
        """Wait for what is on its way. Once the link is closing, failing twice ends that."""
        await self._idle.wait()

    def close(self) -> None:
        """Stop renewing. What is left in Redis goes with the lease."""
        self._closed = True
        self._touched.clear()
        self._idle.set()
        self._wake()
        if self._stepper is not None:
            self._stepper.cancel()

    async def pump(self) -> None:
        """Send whatever is touched, until the shard is closed."""
        while not self._closed:
            try:
                if self._idle.is_set():
                    self._work = self.loop.create_future()
                    await self._work
                while self._touched:
                    if not await self._sync() and self._failures > 1:
                        if self._link.closing:
                            break
                        await asyncio.sleep(self._step)
                self._idle.set()
            except asyncio.CancelledError:
                # `asyncio.run` cancels every task on its way out, and the drain needs this one.
                if self._link.closing:
                    self.close()
                    raise
            except Exception as error:  # No other task would take over.
                _log.error("an answer from Redis could not be handled", error)

    def _wake(self) -> None:
        if not self._work.done():
            self._work.set_result(None)

    async def _sync(self) -> bool:
        records = self._sending = self._take_touched()
        if not records:
            return True
        batch = Batch(records, self._own_keys)
        changes = [record.plan(batch) for record in records]
        sent = self.loop.time()
        try:
            readings = await self._send(batch, changes)
        except BaseException as error:
            for record in records:
                record.failed()
            if not isinstance(error, Exception):
                raise
            self._failures += 1
            if self._failures > 1:  # Once may be only a connection that closed while idle.
                self._link.failed(self, error)
            return False
        finally:
            self._sending = []
        self._answered = True
        self._failures = 0
        self._link.recovered(self)
        for record, change, reading in zip(records, changes, readings, strict=True):
            record.absorb(change, reading, sent)
        for record, reading in zip(records, readings, strict=True):
            record.react(reading)
        for record in records:
            self._drop_if_idle(record)
        return True

    def _take_touched(self) -> list[Record[Any]]:
        """Give the next batch, ledgers first: a lane's conditions refer to them."""
        records: list[Record[Any]] = []
        weight = 0
        while self._touched and len(records) < _MAX_BATCH and weight < _MAX_BATCH_BYTES:
            record, _ = self._touched.popitem(last=False)
            if not self._drop_if_idle(record):
                records.append(record)
                weight += record.weight
        return sorted(records, key=lambda record: type(record) is Lane)

    def _drop_if_idle(self, record: Record[Any]) -> bool:
        if not record.idle:
            return False
        self._touched.pop(record, None)
        if self.records.get(record.key) is record:
            del self.records[record.key]
        return True

    async def _send(self, batch: Batch, changes: list[Change]) -> list[Reading]:
        self._sequence += 1
        request = {
            "worker": self.worker,
            "sequence": self._sequence,
            "lease": round(self.lease * 1000),
            "channel": self._link.channels,
            "changes": changes,
        }
        self._request_stalls = 0
        try:
            async with asyncio.timeout(None) as self._request:
                answer = await self._link.sync(batch.keys, to_json(request).decode())
        finally:
            self._request = None
        readings: list[Reading] = from_json(answer)
        return readings

    def _take_step(self) -> None:
        """Count a step without an answer against everything that waits for one."""
        if self._idle.is_set():
            self._stepper = None
            return
        self._stepper = self.loop.call_later(self._step, self._take_step)
        if self._answered:
            self._answered = False
            return
        self._request_stalls += 1
        if self._request is not None and self._request_stalls == STEPS_TO_TIMEOUT:
            self._request.reschedule(self.loop.time())
            self._link.failed(self, TimeoutError("no answer"))
        records = [*self._sending, *self._touched]
        for member in dict.fromkeys(member for record in records for member in record.unanswered()):
            member.stall()
