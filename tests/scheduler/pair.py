"""Drives the scheduler and the model through the same steps, and compares them after each."""

from tests.scheduler.calls import leftovers, make_call
from tests.scheduler.model import Entry, Model
from toolrt import Status, Turn
from toolrt._call import READY
from toolrt._schedule.scheduler import START, STOP, WITHDRAWN, Scheduler


class Pair:
    def __init__(self, max_in_flight=100, max_concurrency=None):
        self.scheduler = Scheduler()
        self.model = Model(max_in_flight, max_concurrency)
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
            if entry.nested:  # What nested calls share is checked in test_resources.py.
                entry.uses = ()
            limits = [(((), entry.name), entry.limit)]
            if not entry.nested:
                limits.append((((), None), self.model.max_concurrency))
            call = make_call(
                tool,
                turn=turn,
                parent=parent,
                confirmed=confirmed,
                key=None if entry.policy == "allow" else ((), entry.name, entry.key),
                limits=tuple(limit for limit in limits if limit[1]),
                uses=entry.uses,
            )
            expected = self.model.refusal(entry, confirmed, earlier)
            refusal = self.scheduler.admit(call, self.scheduler.size < self.model.max_in_flight)
            if refusal is not None:
                assert (refusal[0].value, self.entries.get(refusal[1])) == expected
                # Its caller may yet give up, which must change nothing.
                assert self.scheduler.stop(call, Status.CANCELLED)
            else:
                assert expected is None
                if call.state is READY and not self.scheduler.orders:
                    self.orders.add((START, call))  # Whoever admits it starts it.
                self.model.admit(entry)
                self.entries[call], self.parents[call] = entry, parent
                earlier.append(entry)
        self.check()

    def begin(self, call):
        if call.state is READY:
            self.scheduler.begin(call)
        self.entries[call].state = "running"

    def commit(self, call):
        assert self.scheduler.commit(call) == self.model.commit(self.entries[call])
        self.check()

    def cancel(self, call, force=False):
        entry = self.entries[call]
        stopping = self.scheduler.stop(call, Status.CANCELLED, force)
        assert stopping == self.model.stop(entry, "cancelled", force)
        self.check()

    def reply(self, call):
        self.scheduler.replied(call)
        self.model.reply(self.entries[call])
        self.check()

    def end(self, call):
        self.scheduler.end(call)
        self.model.end(self.entries[call])
        self.reply(call)

    def check(self):
        while self.scheduler.orders:
            order, call = self.scheduler.orders.popleft()
            assert (order, call) not in self.orders
            self.orders.add((order, call))
            if order is WITHDRAWN:
                self.scheduler.replied(call)
                self.model.reply(self.entries[call])
        assert self.scheduler.size == len(self.model.live)
        for call, entry in self.entries.items():
            assert (call.state, call.stop) == (entry.state, entry.stop)
            assert call.cancellable == entry.cancellable
            if entry.state != "ended":
                assert self.scheduler.is_in_line(call) == (entry.ticket is None)
                assert (self.scheduler.obstacle(call) is None) == (entry.state != "waiting")
                assert ((START, call) in self.orders) == (entry.state != "waiting")
                assert ((STOP, call) in self.orders) == (entry.stop is not None)
            elif entry.stop is not None:
                assert ((STOP, call) in self.orders) != ((WITHDRAWN, call) in self.orders)
        # The promise itself, apart from any model.
        active = [call for call in self.calls("ready", "running") if call.rules.key is not None]
        keys = [call.rules.key for call in active if call.tool.on_duplicate != "confirm"]
        assert len(keys) == len(set(keys))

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
        assert leftovers(self.scheduler) == []
