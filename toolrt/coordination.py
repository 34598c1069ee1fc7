"""The seam through which a coordinator makes the policies hold across processes.

`toolrt.redis` is built on this module alone, and so can a coordinator for another store be.
Everything here happens on the runtime's event loop.
"""

from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any, Protocol, TypeAlias

from toolrt._call import Key
from toolrt._results.result import Status, ToolResult
from toolrt._schedule.policy import Holder, Verdict, decide

__all__ = ["Claim", "Coordinator", "Holder", "Key", "Spawn", "Verdict", "decide"]

# Runs a named job in the runtime's task group. A close waits for it.
Spawn: TypeAlias = Callable[[str, Callable[[], Coroutine[Any, Any, None]]], None]


class Claim(Protocol):
    """A valid call that waits for a coordinator's word.

    The coordinator answers with `run`, `refuse`, `reuse` or `follow`. However the call then ends,
    `result` is set, and its caller hears nothing until `released`. A method that comes too late
    does nothing. Any of them may reach the host's listeners, and so bring new claims.

    Attributes:
        request: A digest of the name and arguments. With an equal id, it marks a redelivery.
        policy: The tool's `on_duplicate`. It and `confirmed` are for `decide`.
        key: Calls with equal keys are duplicates. None under `allow`. Its first item is who
            shares it: `(tenant, session_id)`, `(tenant,)` or `()`.
        memo: Calls with equal memos share an `ok` result for `remember` seconds. Else None.
        reply: Set if the call has replied without ending.
        result: Set once the call has ended.
    """

    tenant: str | None
    session_id: str | None
    call_id: str
    request: str
    policy: str
    confirmed: bool
    key: Key | None
    memo: Key | None
    remember: float
    reply: ToolResult | None
    result: ToolResult | None

    @property
    def cancellable(self) -> bool:
        """It is CANCELLABLE and has not committed."""

    @property
    def committed(self) -> bool:
        """It is CANCELLABLE, but past its point of no return."""

    @property
    def barred(self) -> bool:
        """It waits for a sequential call in its turn."""

    def ancestors(self) -> Iterable["Claim"]:
        """The claims of the running calls that made this one, directly or not."""

    def held_up_by(self) -> Mapping["Claim", bool]:
        """The claims on this worker that wait for the coordinator, and that this call waits for.

        The wait may pass through nested calls, limits and sequential calls, and a claim that has
        not been let run waits for itself. True marks those that were made by a body on the way:
        if one of them waits for this call in turn, refuse it with `Verdict.DEADLOCK`.
        """

    def run(self, fence: int | None) -> None:
        """Let the body start, as soon as this worker's limits allow."""

    def refuse(
        self, verdict: Verdict, other_id: str | None = None, committed: bool = False
    ) -> None:
        """End the call unstarted. Name the holder only if it is in the same conversation."""

    def reuse(self, remembered: ToolResult) -> None:
        """Answer with an earlier call's result."""

    def follow(self) -> None:
        """Mark the call as a redelivery of another worker's. Its results come through `relay`.

        If it has been withdrawn already, its `result` now says that the outcome is unknown.
        """

    def relay(self, result: ToolResult) -> None:
        """Pass on the original's reply, or its final result."""

    def share(self, shared: bool) -> None:
        """Say whether a redelivery on another worker waits for the call.

        While one does, the call outlives a caller that gives up and a session that closes.
        """

    def stop(self, reason: Status) -> bool:
        """Withdraw the call or cancel its body. False if it has to be left to finish."""

    def lose(self) -> None:
        """Say that the store no longer vouches for the call.

        One that has not started is `overloaded`, a redelivery's outcome is unknown, and a body is
        cancelled if it can be.
        """

    def released(self) -> None:
        """Deliver `result`: other workers can see the end, or it is no use waiting for that."""


class Coordinator(Protocol):
    """What a runtime needs from a store that its workers share."""

    async def start(self, spawn: Spawn) -> None:
        """Called before any claim."""

    async def aclose(self) -> None:
        """Called once every session has drained. It must end the jobs that were spawned."""

    def claim(self, claim: Claim) -> Callable[[], None]:
        """Take a call, in the order of arrival.

        Gives a function that is called when the claim's `barred`, `reply` or `result` changes.
        Neither this method nor that function may call a claim's methods: they only take note.
        """

    async def cancel(self, tenant: str | None, session_id: str | None, call_id: str) -> bool:
        """Do as `Session.cancel` does, for the calls on other workers.

        Raises:
            NotCancellableError: A call's worker refused.
            CancelUnknownError: No answer came.
        """
