"""The record of one call, and its lifecycle.

NEW      Unknown to the scheduler. A call that is refused, or answered from memory, stays here.
WAITING  Held up by a duplicate, a sequential call, a limit or the coordinator.
READY    It owns its slots, but its body has not begun.
RUNNING  Its body has begun. A stop is only a request, so it stays here until the body ends.
ENDED    It holds nothing.

These are all the moves. The runner makes the one to RUNNING, and the scheduler the others.

    NEW --> WAITING: admitted
    WAITING --> READY: nothing holds it, and it has its slots
    READY --> RUNNING: its task enters the body
    RUNNING --> ENDED: the body has really ended
    WAITING --> ENDED: withdrawn, or answered by the coordinator
    READY --> ENDED: withdrawn, or answered from memory

Replying is apart from ending: a RUNNING call that has a reply is in the background.
"""

from __future__ import annotations

import asyncio
from contextlib import contextmanager
from contextvars import Context
from enum import Enum
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from toolrt._define.tool import Tool
    from toolrt._delivery.events import Subscription
    from toolrt._remote.claim import CallClaim
    from toolrt._results.result import Status, ToolResult
    from toolrt._run.scope import OneShotScope
    from toolrt._schedule.slots import Gate
    from toolrt._schedule.turn import Stage
    from toolrt._session.opener import Opener

# Who shares it (a prefix of "tenant, session id"), the tool's name, and the tool's own key.
Key: TypeAlias = tuple[tuple[str | None, ...], str, str]


class State(Enum):
    NEW = "new"
    WAITING = "waiting"
    READY = "ready"
    RUNNING = "running"
    ENDED = "ended"


# Reading a member off its class is slow enough to show in a dispatch.
NEW, WAITING, READY, RUNNING, ENDED = State


class Call:
    """One call. Its fields are grouped by the layer whose concern they are."""

    __slots__ = (  # noqa: RUF023
        "id", "name", "opener", "tool", "text", "args", "context", "parent", "parent_id",
        "confirmed", "exempt", "lane", "memo", "limit", "finishers", "remote",
        "state", "cancellable", "stop", "forced", "holds", "queued", "gate", "barrier", "stages",
        "awaited",
        "task", "scope", "timers", "on_thread", "returned", "size",
        "reply", "latest", "wanted", "sharers", "claims", "watchers", "reply_told", "latest_told",
        "waiters", "listeners",
    )  # fmt: skip

    # These are unset at first. Admission sets the first three for every call that it admits.
    tool: Tool[Any, Any, Any]
    text: str  # The arguments as sent, which the body cannot alter.
    args: Any
    size: int  # Of the content before any cut. Set with an `ok` result.

    def __init__(self, id: str, name: str, opener: Opener, context: Context) -> None:
        # Admission
        self.id = id
        self.name = name
        self.opener = opener
        self.context: Context | None = context  # Dropped at the end: it refers back to the call.
        self.parent: Call | None = None  # The call whose body made this one, until this one ends.
        self.parent_id: str | None = None  # Set only within one conversation.
        self.confirmed = False  # It came with `confirm_duplicate: true`.
        # How many bodies of its tool may run at once. Zero if it needs no slot of any kind.
        self.limit: float = 0
        self.exempt = False  # It takes no runtime-wide slot.
        self.lane: Key | None = None  # Calls with equal lanes are duplicates.
        self.memo: Key | None = None  # Calls with equal memos share a remembered result.
        self.finishers: list[Callable[[ToolResult], object]] | None = None  # From instruments.
        self.remote: CallClaim | None = None  # Set if a coordinator applies its policy.

        # Scheduler
        self.state = NEW
        self.cancellable = False  # CANCELLABLE, and not yet committed.
        self.stop: Status | None = None  # Why it was asked to stop. The first reason stands.
        self.forced = False  # It was stopped although not cancellable.
        self.holds = 0  # How many of lane, turn and coordinator it still waits for.
        self.queued = False  # One of the holds is its lane's.
        self.gate: Gate | None = None  # Set while it holds, or waits for, a slot.
        self.barrier: Stage | None = None  # Set while one of the holds is its turn's.
        self.stages: tuple[Stage, ...] = ()  # The stages that wait for its reply.
        # What its body is taken to wait for: nested calls, and those that it closes or cancels.
        self.awaited: set[Call] | None = None

        # Runner
        self.task: asyncio.Task[None] | None = None
        self.scope: OneShotScope | None = None
        self.timers: dict[str, asyncio.TimerHandle] | None = None
        self.on_thread = False
        self.returned = False  # The body has returned, but the call has not ended yet.

        # Delivery. A result is posted to the mailbox only while nobody has a claim on it.
        self.reply: ToolResult | None = None
        self.latest: ToolResult | None = None  # The reply, until an update follows it.
        self.wanted = 1  # Deliveries of this call whose caller has not given up.
        self.sharers: set[Opener] | None = None  # The sessions that have redelivered it.
        self.claims = 1  # Callers that will return the reply, or else hand it back.
        self.watchers = 0  # The same, for the final result.
        self.reply_told = False  # Returned to a caller, or posted in the mailbox.
        self.latest_told = False
        self.waiters: list[asyncio.Future[None]] | None = None  # Woken by each new result.
        self.listeners: list[Subscription] | None = None  # They hear its progress alone.

    @property
    def concluded(self) -> bool:
        """Whether the final result is known."""
        return self.latest is not None and self.latest.final

    def lineage(self) -> set[Call]:
        """This call and its ancestors, as far up as they are still running."""
        line = set()
        call: Call | None = self
        while call is not None and call.state is RUNNING:
            line.add(call)
            call = call.parent
        return line

    def in_background(self) -> bool:
        """Whether it, or a call of its conversation that it works for, has already replied."""
        if self.reply is not None:
            return True
        ancestors = self.parent.lineage() if self.parent and self.parent_id else ()
        return any(ancestor.reply is not None for ancestor in ancestors)

    def spared(self) -> bool:
        """Nobody here wants it any more. True if a redelivery on another worker keeps it alive."""
        return self.remote is not None and self.remote.spare()

    @contextmanager
    def awaiting(self, others: Iterable[Call]) -> Iterator[None]:
        """Note that the body waits for these, so that none of them comes to wait for it in turn."""
        awaited = self.awaited = self.awaited or set()
        added = set(others) - awaited
        awaited |= added
        try:
            yield
        finally:
            awaited -= added

    def next_result(self, loop: asyncio.AbstractEventLoop) -> asyncio.Future[None]:
        """Give a future that resolves when the call next has a result."""
        waiter = loop.create_future()
        if self.waiters is None:
            self.waiters = [waiter]
        else:
            # Pruned at each doubling, so that a host that polls with a timeout leaves nothing.
            if len(self.waiters).bit_count() == 1:
                self.waiters = [other for other in self.waiters if not other.done()]
            self.waiters.append(waiter)
        return waiter

    async def until_concluded(self) -> ToolResult:
        while self.latest is None or not self.latest.final:
            await self.next_result(asyncio.get_running_loop())
        return self.latest
