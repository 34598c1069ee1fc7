"""One model turn: the barriers of its sequential tools, and the duplicates within it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from toolrt._call import ENDED, Call, Key
from toolrt._results.result import Status
from toolrt._schedule.policy import Verdict, decide


class Stage:
    """Calls that may run together: one sequential call, or a run of the others."""

    __slots__ = ("held", "sequential", "turn", "unreplied")

    def __init__(self, turn: Turn, sequential: bool) -> None:
        self.turn = turn
        self.sequential = sequential
        self.held: list[Call] = []
        self.unreplied: set[Call] = set()


class Turn:
    """One model turn. Pass it to each `submit`, for a host that gets its calls one by one."""

    def __init__(self) -> None:
        # Only the first is open, and it has a call yet to reply.
        self._stages: deque[Stage] = deque()
        self.holders: dict[Key, Call] = {}  # The last call admitted to each lane, ended or not.

    def judge(self, call: Call, lane: Key) -> tuple[Verdict, Call] | None:
        """Refuse the duplicate of a call that has ended, as if the turn had come all at once."""
        earlier = self.holders.get(lane)
        if earlier is None or earlier.state is not ENDED:
            return None
        succeeded = earlier.latest is not None and earlier.latest.status is Status.OK
        if (earlier.id, earlier.text) == (call.id, call.text) and not succeeded:
            return None  # The host is retrying that very call.
        verdict, _ = decide(call.tool.on_duplicate, [earlier], call.confirmed)
        return None if verdict.admits else (verdict, earlier)

    def join(self, call: Call) -> Stage | None:
        """Make later stages wait for the call's reply. Gives its stage, if that is not open."""
        stages = self._stages
        if not stages or call.tool.sequential or stages[-1].sequential:
            stages.append(Stage(self, call.tool.sequential))
        stage = stages[-1]
        stage.unreplied.add(call)
        call.stages += (stage,)
        return stage if len(stages) > 1 else None

    def replied(self, call: Call, stage: Stage) -> Iterator[Call]:
        """Note a reply, and give the calls that it lets through."""
        stage.unreplied.discard(call)
        stages = self._stages
        while stages and not stages[0].unreplied:
            stages.popleft()
            if stages:
                yield from stages[0].held

    def ahead_of(self, stage: Stage | None) -> Iterator[Call]:
        for earlier in self._stages:
            if earlier is stage:
                return
            yield from earlier.unreplied
