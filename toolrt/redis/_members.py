"""The two things that have entries: a call, and a request to cancel one."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from toolrt import CancelUnknownError
from toolrt.coordination import Claim, Verdict
from toolrt.redis._format import Entry, digest

if TYPE_CHECKING:
    from toolrt.redis._lane import Lane
    from toolrt.redis._ledger import Ledger

# Waiting for Redis is counted in steps of a timer, not read off a clock: a blocked event loop
# then costs one step, and is not taken for an outage.
STEPS_TO_TIMEOUT = 15
STEPS_TO_REPLY = 5


class Party:
    """A call. It enters its ledger and then its lane, and leaves them in the opposite order."""

    def __init__(self, claim: Claim, serial: int, conversation: str, ledger: Ledger) -> None:
        self.claim = claim
        self.serial = serial
        self.conversation = conversation
        self.request = digest(claim.request)
        self.ledger = ledger
        self.lane: Lane | None = None  # Until it has left, or has waited too long to.
        self.memo: str | None = None  # The key of its remembered result.
        self.stored = ""  # What to put there, once it has ended well.
        self.original = False  # Known not to be a redelivery.
        self.ended = 0.0  # When, on the loop's clock.
        self.told = 0  # The ticket of the newest redelivery that has been left its reply.
        self.lost = False  # Redis is no longer known to have its entries.
        self._stalls = 0

    def changed(self) -> None:
        if self.claim.result is not None:
            self.ended = self.ledger.shard.loop.time()
            self._stalls = 0
            if self.lane is not None:
                self.lane.depart(self)
            self.ledger.depart(self)
        elif self.claim.reply is not None:
            self.ledger.replied()
        elif self.lane is not None:
            self.lane.touch()

    def stall(self) -> None:
        self._stalls += 1
        if self._stalls < (STEPS_TO_TIMEOUT if self.claim.result is None else STEPS_TO_REPLY):
            return
        self.lost = True
        self.claim.refuse(Verdict.OVERLOADED)  # Does nothing to a call that has its result.
        if self.lane is not None:  # If only the lane's node is down, redeliveries need not wait.
            self.lane = None
            self.ledger.touch()
        self.claim.released()  # The release goes on without the caller.

    def lose(self) -> None:
        if not self.lost:
            self.lost = True
            self.claim.lose()


class Canceller:
    """A `cancel`. Its entry stays until it is answered, even if its caller stops waiting."""

    def __init__(self, call_id: str, serial: int, ledger: Ledger) -> None:
        self.call_id = call_id
        self.serial = serial
        self.lost = False
        # Until it has been judged: no answer is needed, as only this worker has calls under the id.
        self.certain = ledger.is_ours_alone()
        self.targets: list[Entry] = []  # The calls that it has yet to hear about.
        self.stopped = False
        self.error: Exception | None = None
        self.answered = asyncio.Event()
        self._ledger = ledger
        self._stalls = 0

    def finish(self) -> None:
        self.answered.set()
        self._ledger.dismiss(self)

    def doubt(self) -> None:
        if self.error is None and not self.certain:
            self.error = CancelUnknownError(
                f"No worker acknowledged the cancel of call {self.call_id!r}, "
                "so it may still take effect."
            )

    def abandon(self) -> None:
        """Answer the caller, and leave the request in Redis for the call's worker to find."""
        self.doubt()
        self.answered.set()

    def stall(self) -> None:
        self._stalls += 1
        if self._stalls >= STEPS_TO_TIMEOUT:
            self.lose()

    def lose(self) -> None:
        self.lost = True
        self.doubt()
        self.finish()
