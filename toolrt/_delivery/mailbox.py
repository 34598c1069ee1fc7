"""The results that nobody has received.

Each result is returned by a caller that has claimed it, or else posted here. A caller that gives
up hands its claim back. While the reply is claimed, nothing later is posted either, so an update
never reaches the history ahead of its reply.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable

from toolrt import _log
from toolrt._call import Call
from toolrt._results.result import ToolResult
from toolrt._run.outcomes import naming
from toolrt._run.waiting import resolve

MAX_UNTAKEN = 10_000


class Mailbox:
    __slots__ = ("_changed", "_key", "untaken")

    def __init__(self, key: tuple[str | None, str | None]) -> None:
        self._key = key  # The conversation's tenant and id.
        self.untaken: OrderedDict[int, ToolResult] = OrderedDict()  # By `id`, oldest first.
        self._changed: asyncio.Future[None] | None = None

    def take_reply(self, call: Call) -> ToolResult:
        """Settle a claim by returning the reply."""
        reply = call.reply
        assert reply is not None
        call.claims -= 1
        if call.reply_told:
            self.untaken.pop(id(reply), None)
        call.reply_told = True
        if call.latest is not reply:
            self.post(call)
        return reply

    def take_latest(self, call: Call) -> None:
        self.untaken.pop(id(call.latest), None)
        if call.latest is call.reply:
            call.reply_told = True
        else:
            call.latest_told = True

    def hand_back(self, call: Call) -> None:
        """Settle a claim without the reply."""
        call.claims -= 1
        self.post(call)

    def supersede(self, call: Call, update: ToolResult) -> None:
        """Put an update in the place of the call's untaken one. A missed reply stays."""
        if call.latest is not call.reply:
            self.untaken.pop(id(call.latest), None)
        update.first = False
        call.latest = update
        call.latest_told = False

    def post(self, call: Call) -> None:
        """Post whatever the call has that is neither told nor claimed."""
        reply, latest = call.reply, call.latest
        if call.claims or reply is None or latest is None:
            return
        if not call.reply_told and not (reply.final and call.watchers):
            call.reply_told = True
            self._put(call, reply)
        if latest is not reply and not call.latest_told and not (latest.final and call.watchers):
            call.latest_told = True
            self._put(call, latest)

    def take_all(self, where: Callable[[ToolResult], bool] | None) -> list[ToolResult]:
        results = list(filter(where, self.untaken.values()))
        for result in results:
            del self.untaken[id(result)]
        return results

    def put_back(self, results: list[ToolResult]) -> None:
        for result in reversed(results):
            self.untaken[id(result)] = result
            self.untaken.move_to_end(id(result), last=False)
        self._grown()

    async def wait(self) -> None:
        """Wait for a post, or for `wake`."""
        if self._changed is None:
            self._changed = asyncio.get_running_loop().create_future()
        await asyncio.wait([self._changed])

    def wake(self) -> None:
        resolve(self._changed)
        self._changed = None

    def _put(self, call: Call, result: ToolResult) -> None:
        result.parent = call.parent_id
        self.untaken[id(result)] = result
        self._grown()

    def _grown(self) -> None:
        while len(self.untaken) > MAX_UNTAKEN:
            _, lost = self.untaken.popitem(last=False)
            fields = naming(lost.name, lost.call_id, *self._key)
            _log.error("untaken result dropped", None, status=lost.status.value, **fields)
        if self._changed is not None:
            self.wake()
