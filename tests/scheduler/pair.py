"""Drives the scheduler and the model through the same steps, and compares them after each."""

import math
from contextvars import Context
from types import SimpleNamespace

from tests.scheduler.model import Entry, Model
from toolrt import Status, ToolResult
from toolrt._call import READY, RUNNING, Call
from toolrt._schedule.memory import Memory
from toolrt._schedule.scheduler import START, STOP, WITHDRAWN, Scheduler
from toolrt._schedule.turn import Turn


class Pair:
    def __init__(self, max_in_flight=100, max_concurrency=None):
        self.scheduler = Scheduler(max_in_flight, max_concurrency, Memory(float, 100, 1))
        self.model = Model(max_in_flight, max_concurrency)
        self.no_limit = math.inf if max_concurrency else 0
        self.entries = {}  # Every admitted call, and its twin.
        self.parents = {}
        self.orders = set()

    def calls(self, *states):
        return [call for call, entry in self.entries.items() if entry.state in states]

    def admit(self, *requests, parent=None):
        """Admit one turn of (tool, args, confirmed)."""
        turn, earlier = Turn(), []
        for tool, args, confirmed in requests:
            entry = Entry(args=args, parent=self.entries.get(parent), **tool)
            call = Call(str(len(self.entries)), entry.name, None, Context())
            call.tool = SimpleNamespace(**vars(entry), on_duplicate=entry.policy)
            call.lane = None if entry.policy == "allow" else ((), entry.name, entry.key)
            call.memo = ((), entry.name, args) if entry.remember else None
            call.cancellable, call.parent = entry.cancellable, parent
            call.limit = entry.limit or self.no_limit
            call.exempt, call.size, call.confirmed = entry.nested, 0, confirmed
            if self.recall(call, entry):
                continue

            expected = self.model.refusal(entry, confirmed)
            refusal = self.scheduler.admit(call, turn, room=True)
            if refusal is not None:
                assert (refusal[0].value, self.entries.get(refusal[1])) == expected
                # Its caller may yet give up, which must change nothing.
                assert self.scheduler.stop(call, Status.CANCELLED)
            else:
                assert expected is None
                if call.state is READY and not self.scheduler.orders:
                    self.orders.add((START, call))  # Whoever admits it starts it.
                self.model.admit(entry, earlier)
                self.entries[call], self.parents[call] = entry, parent
                earlier.append(entry)
        self.check()

    def recall(self, call, entry):
        result = self.scheduler.recall(call)
        source = result and list(self.entries.values())[int(result.reused_from)]
        assert source is self.model.recall(entry)
        return result

    def begin(self, call):
        call.state, self.entries[call].state = RUNNING, "running"

    def commit(self, call):
        assert self.scheduler.commit(call) == self.model.commit(self.entries[call])
        self.check()

    def cancel(self, call, force=False):
        entry = self.entries[call]
        forced = call.forced or (force and entry.state == "running" and not entry.cancellable)
        stopping = self.scheduler.stop(call, Status.CANCELLED, force)
        assert stopping == self.model.stop(entry, "cancelled", force)
        assert call.forced == forced
        self.check()

    def reply(self, call):
        self.scheduler.replied(call)
        self.model.reply(self.entries[call])
        self.check()

    def end(self, call):
        self.scheduler.end(call, ToolResult(call.id, call.name, call.stop or Status.OK, ""))
        if call.stop is None:
            self.model.succeed(self.entries[call])
        self.model.end(self.entries[call])
        self.reply(call)

    def check(self):
        while self.scheduler.orders:
            order, call = self.scheduler.orders.popleft()
            assert (order, call) not in self.orders
            self.orders.add((order, call))
            reused = (
                order is START and call.state is READY and self.recall(call, self.entries[call])
            )
            if reused:
                self.scheduler.end(call)
                self.model.end(self.entries[call])
            if reused or order is WITHDRAWN:
                self.scheduler.replied(call)
                self.model.reply(self.entries[call])
        assert self.scheduler.size == len(self.model.live)
        assert len(self.scheduler._slots._offers) <= len(self.scheduler._slots._gates)
        for call, entry in self.entries.items():
            assert (call.state.value, call.stop) == (entry.state, entry.stop)
            assert call.cancellable == entry.cancellable
            if entry.state != "ended":
                assert call.queued == any(each.state != "ended" for each in entry.behind)
                assert ((START, call) in self.orders) == (entry.state != "waiting")
                assert ((STOP, call) in self.orders) == (entry.stop is not None)
            elif entry.stop is not None:
                assert ((STOP, call) in self.orders) != ((WITHDRAWN, call) in self.orders)
        # The promise itself, apart from any model.
        active = [call for call in self.calls("ready", "running") if call.lane is not None]
        lanes = [call.lane for call in active if call.tool.on_duplicate != "confirm"]
        assert len(lanes) == len(set(lanes))

    def drain(self):
        """End every call, each only after its nested calls. Nothing may be stuck or left over."""
        for call in self.calls("waiting", "running"):
            awaited = self.model.awaited_by(self.entries[call])
            for other in self.calls("running"):
                assert self.scheduler.waits_for(call, {other}) == (self.entries[other] in awaited)
        while live := self.calls("waiting", "ready", "running"):
            awaiting = {self.parents[call] for call in live}
            free = [call for call in self.calls("ready", "running") if call not in awaiting]
            assert free, "deadlock"
            self.begin(free[0])
            self.end(free[0])
        slots = self.scheduler._slots
        assert not any(
            [
                self.scheduler._barred,
                self.scheduler._lanes,
                slots._gates,
                slots._holders,
                slots._offers,
            ]
        )
        assert not any(call.awaited or call.stages for call in self.entries)
