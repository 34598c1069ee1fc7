"""The barriers that sequential tools put in one model turn."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from toolrt._call import Call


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
