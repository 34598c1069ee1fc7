"""What a simulation saw from outside the runtime: at the host's end, and at the bodies'."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from toolrt import ToolCall, ToolFlag, ToolResult
from toolrt.testing._scenario import AnyTool
from toolrt.testing._sent import Sent


class Moment(NamedTuple):
    """`order` tells apart what happens at one virtual `time`."""

    order: float
    time: float


NEVER = Moment(math.inf, math.inf)
UNSEEN: Any = object()


@dataclass(eq=False, slots=True)
class Run:
    """One execution of a tool's body.

    Attributes:
        arguments: The validated arguments, as the body got them.
        output: What it returned.
        exception: What it raised, a cancel included.
        cancel_requested: It had been asked to stop by the time that it ended.
    """

    name: str
    call_id: str
    session_id: str | None
    tenant: str | None
    arguments: Any
    began: Moment = field(repr=False)
    ended: Moment = field(default=NEVER, repr=False)
    output: Any = None
    exception: BaseException | None = None
    cancel_requested: bool = False
    userdata: Any = field(default=None, repr=False)
    # When the runtime's cancels reached it, and whether any cancel of its task was what ended it.
    cancels: list[float] = field(default_factory=list, repr=False)
    interrupted: bool = field(default=False, repr=False)

    @property
    def start(self) -> float:
        """In virtual seconds."""
        return self.began.time

    @property
    def end(self) -> float:
        """In virtual seconds; infinite if it never ended."""
        return self.ended.time

    @property
    def returned(self) -> bool:
        return self.ended is not NEVER and self.exception is None


@dataclass(eq=False, slots=True)
class Opening:
    """One open session. Those with equal `conversation` (tenant and id) share their calls."""

    conversation: tuple[str | None, str | None]
    userdata: Any
    options: Mapping[str, Any]
    closing: Moment = NEVER


@dataclass(eq=False, slots=True)
class Delivery:
    """One request by a host or a body. A redelivery has no `call` of its own."""

    request: ToolCall
    sent: Sent
    opening: Opening
    at: Moment  # Shared by the deliveries of one turn.
    via: str  # The session's method: `call`, `call_all` or `submit`.
    call: CallRecord | None = None
    answer: ToolResult | None = None
    answered: Moment = NEVER
    gave_up: Moment = NEVER


@dataclass(eq=False, slots=True)
class CallRecord:
    """One call that the runtime took for a new one."""

    id: str
    name: str
    tool: AnyTool | None  # As the user defined it.
    delivery: Delivery
    opening: Opening
    arrived: Moment
    parent: CallRecord | None
    arguments: Any = UNSEEN  # A copy of the validated arguments, if they were seen.
    started: Moment = NEVER
    runs: list[Run] = field(default_factory=list)  # Several, if a middleware retries.
    spans: list[Run] = field(default_factory=list)  # Of the outermost middleware, or the body.
    committing: Moment = NEVER  # Just before a `commit` that succeeded,
    committed: Moment = NEVER  # and just after.
    backgrounded: Moment = NEVER
    finished: Moment = NEVER
    finals: list[ToolResult] = field(default_factory=list)  # One, unless a promise is broken.

    def __str__(self) -> str:
        return f"{self.id!r} ({self.name!r} in {self.opening.conversation[1]!r})"

    @property
    def cancellable(self) -> bool:
        return self.tool is not None and bool(self.tool.flags & ToolFlag.CANCELLABLE)

    @property
    def ended(self) -> Moment:
        """When it really stopped being in flight, whatever the runtime said."""
        return self.spans[-1].ended if self.spans else self.finished


@dataclass(eq=False, slots=True)
class Request:
    """A `cancel`, `interrupt` or `close`. Only the runtime's own close has no `opening`."""

    kind: str
    opening: Opening | None
    at: Moment
    detail: Any  # The call's id, `background`, or the timeout.
    caller: CallRecord | None
    outcome: object = None
    done: Moment = NEVER


class Receipt(NamedTuple):
    """A result that reached a host or a body."""

    result: ToolResult
    opening: Opening
    at: Moment
    via: str


class Log:
    """All the records of one simulation."""

    def __init__(self, clock: Callable[[], float], options: Mapping[str, Any]) -> None:
        self.options = options  # The runtime's.
        self.steps: list[Moment] = []  # When each step of the scenario was taken.
        self.deliveries: list[Delivery] = []
        self.calls: list[CallRecord] = []
        self.requests: list[Request] = []
        self.receipts: list[Receipt] = []
        self.announced: list[ToolResult] = []  # By `CallFinished`.
        self.lingering: list[CallRecord] = []  # Still going when the simulation lost patience.
        self.faults: list[tuple[int, str]] = []  # Broken promises that were seen on the spot.
        self._clock = clock
        self.order = 0  # That of the latest moment.

    def now(self) -> Moment:
        self.order += 1
        return Moment(self.order, round(self._clock(), 9))
