"""A naive model of who runs, waits and stops: one list, scanned whole at every step."""

import itertools
from dataclasses import dataclass


@dataclass(eq=False)
class Entry:
    name: str
    args: str  # Its first letter is the duplicate key.
    policy: str
    cancellable: bool
    limit: int | None = None
    sequential: bool = False
    uses: tuple = ()  # Each is a resource, a key or None for all, and whether it writes.
    parent: object = None
    state: str = "waiting"
    stop: str | None = None
    replied: bool = False
    behind: tuple = ()  # Duplicates that must end first.
    conflicts: tuple = ()  # So must these, for a resource.
    after: tuple = ()  # Calls that must reply first.
    ticket: int | None = None

    @property
    def nested(self):
        return self.parent is not None

    @property
    def key(self):
        return self.args[0]


def conflict(uses, others):
    return any(
        resource == theirs
        and (None in (key, their_key) or key == their_key)
        and (writes or they_do)
        for resource, key, writes in uses
        for theirs, their_key, they_do in others
    )


class Model:
    def __init__(self, max_in_flight, max_concurrency):
        self.max_in_flight = max_in_flight
        self.max_concurrency = max_concurrency
        self.live = []
        self.tickets = itertools.count()

    def duplicates(self, new):
        if new.policy == "allow":
            return []
        return [old for old in self.live if (old.name, old.key) == (new.name, new.key)]

    def refusal(self, new, confirmed, earlier_in_turn):
        same = self.duplicates(new)
        if same and new.policy == "reject":
            return "reject", same[0]
        if same and new.policy == "confirm" and not confirmed:
            return "confirm", same[0]
        if new.policy == "replace" and (firm := [old for old in same if not old.cancellable]):
            return "unreplaceable", firm[0]
        if len(self.live) == self.max_in_flight:
            return "overloaded", None
        if new.policy in ("queue", "replace"):
            new.behind = tuple(same)
        new.conflicts = tuple(old for old in self.live if conflict(old.uses, new.uses))
        new.after = tuple(each for each in earlier_in_turn if each.sequential or new.sequential)
        return ("deadlock", None) if self.deadlocks(new) else None

    def blockers(self, entry):
        if entry.state != "waiting":
            return [each for each in self.live if each.parent is entry]
        active = [each for each in self.live if each.state != "waiting"]
        own = [each for each in active if each.name == entry.name]
        wide = [each for each in active if not each.nested]
        return [
            *(own if len(own) == entry.limit else ()),
            *(wide if len(wide) == self.max_concurrency and not entry.nested else ()),
            *(each for each in entry.behind + entry.conflicts if each.state != "ended"),
            *(each for each in entry.after if not each.replied),
        ]

    def awaited_by(self, entry):
        """The call and all that it waits for, however indirectly."""
        found = [entry]
        for each in found:
            found += set(self.blockers(each)) - set(found)
        return found

    def deadlocks(self, new):
        awaited, ancestor = self.awaited_by(new), new.parent
        while ancestor is not None and ancestor.state == "running":
            if ancestor in awaited:
                return True
            ancestor = ancestor.parent
        return False

    def admit(self, new):
        self.live.append(new)
        if new.policy == "replace":
            for old in reversed(new.behind):
                self.stop(old, "replaced")
        self.settle()

    def stop(self, entry, reason, force=False):
        if entry.stop is None and entry.state != "ended":
            if entry.state != "running":
                entry.stop = reason
                self.end(entry)
            elif entry.cancellable or force:
                entry.stop = reason
        return entry.stop is not None or entry.state == "ended"

    def commit(self, entry):
        entry.cancellable &= entry.stop is not None
        return entry.stop is None

    def reply(self, entry):
        entry.replied = True
        self.settle()

    def end(self, entry):
        entry.state = "ended"
        self.live.remove(entry)
        self.settle()

    def has_room(self, entry):
        active = [each for each in self.live if each.state != "waiting"]
        if entry.limit == sum(each.name == entry.name for each in active):
            return False
        return entry.nested or self.max_concurrency != sum(not each.nested for each in active)

    def settle(self):
        self.grant()
        for entry in self.live:
            free = all(each.state == "ended" for each in entry.behind + entry.conflicts)
            if entry.ticket is None and free and all(each.replied for each in entry.after):
                entry.ticket = next(self.tickets)
                self.grant()

    def grant(self):
        queued = [each for each in self.live if each.state == "waiting" and each.ticket is not None]
        for entry in sorted(queued, key=lambda each: each.ticket):
            if self.has_room(entry):
                entry.state = "ready"
