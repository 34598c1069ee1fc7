"""Latency against offered rate, for each policy, number of sessions and event loop."""

from itertools import product

from benchmarks.harness import Bench, progress
from benchmarks.openloop import P99_LIMIT_MS, Search, Setup, bears, sweep
from benchmarks.peers import LIVEKIT, PEERS, TOOLRT, has, installed, peers_of
from benchmarks.results import Curve, Peer, Row

_POLICIES = ["allow", "reject", "replace", "confirm", "queue"]
_COMMON_RATE = 1000  # On every ladder, and within every peer's reach.
_SMOKE = Search(seconds=0.01, first=_COMMON_RATE, factor=2, halvings=0, last=2000)
_QUICK = Search(seconds=0.12, first=_COMMON_RATE, factor=3, halvings=2)
_FINE = Search(seconds=0.6, first=500, factor=2, halvings=3)
_COARSE = Search(seconds=0.3, first=8000, factor=2, halvings=2)


def measure(bench: Bench):
    searches = _plan(bench)
    points = {setup: [] for setup in searches}
    sweeps = {setup: sweep(setup, search, bench.clock) for setup, search in searches.items()}
    while sweeps:
        progress(f"  The next rate, for {len(sweeps)} of {len(searches)} curves")
        for setup in list(sweeps):
            if (point := next(sweeps[setup], None)) is None:
                del sweeps[setup]
                ordered = sorted(points[setup], key=lambda point: point.rate)
                yield Curve(setup.engine.label, setup.policy, setup.sessions, setup.loop, ordered)
            else:
                points[setup].append(point)
    shares = [point.cpu_share for some in points.values() for point in some]
    if disturbed := sum(share < 0.97 for share in shares):
        bench.note(
            f"Other processes took CPU time at {disturbed} of {len(shares)} points, which inflates "
            "their latency. Use a quieter machine, or `--cpu-time`."
        )
    yield from _at_common_rate(points)
    yield from _highest_rates(bench, points)


def _plan(bench):
    search = bench.size(_SMOKE, _QUICK, _FINE)
    policies = bench.size(["allow"], ["allow", "replace"], _POLICIES)
    peers = installed(bench, bench.size([LIVEKIT], [LIVEKIT], PEERS))
    setups = [Setup(TOOLRT, policy) for policy in policies] + [Setup(peer) for peer in peers]
    if LIVEKIT in peers:
        setups += [Setup(LIVEKIT, policy) for policy in policies if policy != "queue"]
    plan = dict.fromkeys(setups, search)
    loops = ["asyncio", "uvloop"] if has(bench, "uvloop", peer=False) else ["asyncio"]
    if bench.effort == "full":
        for policy, loop, sessions in product(_POLICIES, loops, [1, 100, 10_000]):
            plan.setdefault(Setup(TOOLRT, policy, sessions, loop), _COARSE)
    else:
        plan[Setup(TOOLRT, "replace", 1, loops[-1])] = search
    return plan


def _at_common_rate(points):
    common = {
        setup.engine: point
        for setup, some in points.items()
        for point in some
        if setup == Setup(setup.engine) and point.rate == _COMMON_RATE
    }
    if TOOLRT in common:
        for label, field in ("p50", "p50"), ("p99", "p99"), ("p99.9", "p999"):
            figures = {engine: getattr(point, field) * 1e3 for engine, point in common.items()}
            name = f"{label} at {_COMMON_RATE:,} calls/s"
            yield Row(name, "µs", figures[TOOLRT], peers_of(figures))


def _highest_rates(bench, points):
    highest = {}
    for setup, some in points.items():
        if rates := [point.rate for point in some if bears(point)]:
            highest[setup] = max(rates)
        else:
            bench.note(f"{setup.engine.label} ({setup.policy}) bore no rate. Is the machine busy?")
    bench.note(f"The highest rate is the highest tried with p99 under {P99_LIMIT_MS} ms.")
    for setup, rate in highest.items():
        if setup.engine is not TOOLRT:
            continue
        name = f"Highest rate, {setup.policy}"
        if setup != Setup(TOOLRT, setup.policy):
            yield Row(f"{name}, {setup.loop}, sessions: {setup.sessions:,}", "calls/s", rate)
            continue
        rival = Setup(LIVEKIT, "reject" if setup.policy == "queue" else setup.policy)
        if rival.policy != setup.policy and rival in highest:
            bench.note("LiveKit has no `queue`, so that row is set against its `reject`.")
        rivals = [rival, *(Setup(e) for e in PEERS if e is not LIVEKIT and setup.policy == "allow")]
        peers = [
            Peer(s.engine.name, highest[s], s.engine.kind, 20 if s is rival else None)
            for s in rivals
            if s in highest
        ]
        yield Row(name, "calls/s", rate, peers)
