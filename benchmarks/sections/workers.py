"""Calls through Redis, as `benchmarks.workers` measures them."""

from benchmarks.harness import Bench, load
from benchmarks.peers import has
from benchmarks.results import Peer, Row

# Two to admit and one to release.
_LIMITS = {"Round trips a call, one at a time": 3}


def measure(bench: Bench):
    if not has(bench, "redis", peer=False):
        return
    workers = load("benchmarks.workers")
    if workers.PROGRAM is None:
        bench.note("Skipped: redis-server is not on the PATH.")
        return
    for row in workers.measure(quick=bench.effort != "full"):
        peers = [Peer(row["peer_name"], row["peer"])] if bench.with_peers else []
        yield Row(row["name"], row["unit"], row["ours"], peers, limit=_LIMITS.get(row["name"]))
