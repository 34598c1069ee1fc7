"""Judges a simulation's log against the promises.

The checks restate the rules from the documentation, and share no code with the runtime. Where the
log leaves two readings, such as a thread that has returned unknown to the loop, both are allowed.
"""

from collections.abc import Iterator

from toolrt.testing._promises import answers, arguments, limits, repeats, stops, truth, workers
from toolrt.testing._promises.facts import Facts, Fault
from toolrt.testing._records import Log


def broken_promises(log: Log) -> Iterator[Fault]:
    yield from log.faults
    if unended := [call for call in log.calls if len(call.finals) != (not call.killed)]:
        for call in unended:  # The other checks need each call's one result.
            yield 1, f"{call} has {len(call.finals)} final results."
        return
    facts = Facts(log)
    # With a store, calls are judged a moment after they arrive, and results travel as copies.
    for part in (
        answers,
        truth,
        arguments,
        *([workers] if log.lease else [stops, repeats, limits]),
    ):
        yield from part.check(facts)
