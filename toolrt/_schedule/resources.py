"""Read and write locks across tools.

A nested call shares what its ancestors hold. It borrows from the nearest that holds enough: it
then stands only in lines of that ancestor's own, among its other nested calls, and the ancestor's
place is kept until it has ended too.
"""

from collections.abc import Hashable, Iterator

from toolrt._call import ENDED, Call, Use
from toolrt._schedule.lines import READ, READ_PART, WRITE, WRITE_PART, Lines


class Resources:
    def __init__(self) -> None:
        # A line is named by the resource, its key, and the call whose own it is, if any.
        self.lines = Lines()
        self._borrowers: dict[Call, dict[Call, None]] = {}
        self._lenders: dict[Call, dict[Call, None]] = {}

    def join(self, call: Call, uses: tuple[Use, ...]) -> int:
        """Put a call in the lines for all its keys at once. Gives how many it has to wait in."""
        ancestors = call.parent.lineage() if call.parent else []
        passes = frozenset(ancestors)
        waits = 0
        for use in uses:
            resource, key, writes = use
            for owner in self._owners(call, use, ancestors):
                mode = WRITE if writes else READ
                waits += self.lines.join(call, (resource, key, owner), mode, True, passes)
                if key is not None:
                    mode = WRITE_PART if writes else READ_PART
                    waits += self.lines.join(call, (resource, None, owner), mode, True, passes)
        return waits

    def leave(self, call: Call) -> list[Call]:
        """Give up what a call holds, unless it is lent. Gives a call for each wait that ends."""
        freed = []
        leaving = [call]
        for each in leaving:
            if each not in self._borrowers:
                freed += self.lines.leave(each)
                for lender in self._lenders.pop(each, ()):
                    del self._borrowers[lender][each]
                    if not self._borrowers[lender]:
                        del self._borrowers[lender]
                        if lender.state is ENDED:
                            leaving.append(lender)
        return freed

    def borrowers(self, call: Call) -> Iterator[Call]:
        return iter(self._borrowers.get(call, ()))

    def lenders(self, call: Call) -> Iterator[Call]:
        return iter(self._lenders.get(call, ()))

    def _owners(self, call: Call, use: Use, ancestors: list[Call]) -> Iterator[Hashable]:
        """Give those in whose lines a call stands for one key. None stands for everyone's."""
        resource, key, writes = use
        for ancestor in ancestors:
            held = [u for u in ancestor.rules.uses if u[0] == resource] if ancestor.rules else []
            if held:
                yield ancestor
            if any(
                theirs in (key, None) and (written or not writes) for _, theirs, written in held
            ):
                self._borrowers.setdefault(ancestor, {})[call] = None
                self._lenders.setdefault(call, {})[ancestor] = None
                return
        yield None
