"""Calls through Redis, as `benchmarks.workers` measures them."""

from benchmarks.harness import Bench, load
from benchmarks.peers import has


def measure(bench: Bench):
    if has(bench, "redis", peer=False):
        yield from load("benchmarks.workers").measure(bench)
