"""The seam through which a coordinator makes the policies hold across processes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from toolrt._call import Call, Key
from toolrt._results.result import ToolResult

if TYPE_CHECKING:
    from toolrt._engine import Engine
    from toolrt._session.opener import Opener


class Coordinator(Protocol):
    """What a runtime needs from a store that its workers share."""


class Claim(Protocol):
    fence: int | None

    def replied(self, result: ToolResult) -> None:
        """The call has a reply that is not final."""

    def release(self, result: ToolResult) -> bool:
        """The call has ended. True defers its result until the claim calls `conclude` again."""


class Remote:
    """The engine's side of a coordinator."""

    def __init__(self, engine: Engine, coordinator: Coordinator) -> None:
        raise NotImplementedError

    async def start(self) -> None:
        """Called once the task group is up, before any call."""

    async def aclose(self) -> None:
        """Called once every session has drained."""

    def claim(self, call: Call, lane: Key | None, memo: Key | None, confirmed: bool) -> None:
        """The call is WAITING with one hold, which this lifts if the call may run."""

    async def cancel(self, opener: Opener, call_id: str) -> bool:
        """Cancel the id's calls on other workers."""
        raise NotImplementedError
