"""Hands calls and cancels to the coordinator."""

from __future__ import annotations

from typing import TYPE_CHECKING

from toolrt import _log
from toolrt._call import Call, Key
from toolrt._remote.claim import CallClaim
from toolrt._run.outcomes import about
from toolrt.coordination import Coordinator, Verdict

if TYPE_CHECKING:
    from toolrt._engine import Engine
    from toolrt._session.opener import Opener


class Remote:
    """What the engine calls when it has a coordinator."""

    def __init__(self, engine: Engine, coordinator: Coordinator) -> None:
        self._engine = engine
        self._coordinator = coordinator
        self._started = False
        self._newest: dict[Key, CallClaim] = {}  # The end of each key's chain of claims.

    async def start(self) -> None:
        await self._coordinator.start(self._engine.runner.serve)
        self._started = True

    def begin_close(self) -> None:
        """A runtime that is closing keeps no call alive for another worker's sake."""
        for call in self._engine.calls():
            if call.remote is not None:
                call.remote.share(False)

    async def aclose(self) -> None:
        if self._started:
            self._started = False
            await self._coordinator.aclose()

    def claim(self, call: Call, lane: Key | None, memo: Key | None) -> None:
        claim = call.remote = CallClaim(call, lane, memo, self._newest)
        if claim.would_deadlock():
            self._refuse(call, claim, Verdict.DEADLOCK)
            return
        try:
            claim.changed = self._coordinator.claim(claim)
        except Exception as error:
            _log.error("coordinator failed", error, **about(call))
            self._refuse(call, claim, Verdict.OVERLOADED)

    async def cancel(self, opener: Opener, call_id: str) -> bool:
        """Cancel the id's calls on other workers."""
        return self._started and await self._coordinator.cancel(*opener.conversation.key, call_id)

    def _refuse(self, call: Call, claim: CallClaim, verdict: Verdict) -> None:
        claim.unlink()
        call.remote = None
        self._engine.end(call, self._engine.outcomes.refused(call, verdict))
