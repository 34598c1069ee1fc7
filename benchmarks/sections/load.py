"""Latency against offered rate, for each policy, number of sessions and event loop."""

from itertools import product

from benchmarks.harness import Bench, progress
from benchmarks.openloop import Setup, offer
from benchmarks.peers import LIVEKIT, NO_ENGINE, PEERS, TOOLRT, has, installed, peers_of
from benchmarks.results import Baseline, Curve, Peer, Row
from benchmarks.sweep import P99_LIMIT_MS, Sweep, median

_POLICIES = ["allow", "reject", "replace", "confirm", "queue"]
_COMMON_RATE = 1000  # Within every peer's reach.
_NO_COLLECTOR = Setup(TOOLRT, collector=False)


def measure(bench: Bench):
    peers = installed(bench, bench.size([LIVEKIT], [LIVEKIT], PEERS))
    yield from _at_common_rate(bench, [TOOLRT, *peers])
    sweeps = _plan(bench, peers)
    unfinished = [sweep.run() for sweep in sweeps.values()]
    while unfinished:
        progress(f"  The next try, for {len(unfinished)} of {len(sweeps)} curves")
        unfinished = [run for run in unfinished if next(run, "done") is None]
    for setup, sweep in sweeps.items():
        if setup.collector:
            label = setup.engine.label
            yield Curve(label, setup.policy, setup.sessions, setup.loop, sweep.points())
    shares = [point.cpu_share for sweep in sweeps.values() for point in sweep.tries]
    if disturbed := sum(share < 0.97 for share in shares):
        bench.note(
            f"Other processes took CPU time in {disturbed} of {len(shares)} tries, which inflates "
            "their latency. Use a quieter machine, or `--cpu-time`."
        )
    yield from _highest_rates(bench, sweeps)


def _at_common_rate(bench, engines):
    seconds, rounds = bench.size((0.01, 1), (0.3, 1), (2, 3))
    tries = {engine: [] for engine in engines}
    for seed, engine in product(range(rounds), engines):
        tries[engine].append(offer(Setup(engine), _COMMON_RATE, seconds, bench.clock, seed))
    fields = {"p50": "p50", "p99": "p99"}
    if _COMMON_RATE * seconds > 1000:  # With fewer calls, it would only be the slowest.
        fields["p99.9"] = "p999"
    for label, field in fields.items():
        figures = {engine: getattr(median(some), field) * 1e3 for engine, some in tries.items()}
        yield Row(f"{label} at {_COMMON_RATE:,} calls/s", "µs", figures[TOOLRT], peers_of(figures))


def _plan(bench, peers):
    seconds = bench.size(0.01, 0.1, 0.5)

    def sweeps(setups, first, walk):
        def of(setup):
            return Sweep(lambda rate, n: offer(setup, rate, seconds, bench.clock, n), first, walk)

        return {setup: of(setup) for setup in setups}

    policies = bench.size(["allow"], ["allow", "replace"], _POLICIES)
    loops = ["asyncio", "uvloop"] if has(bench, "uvloop", peer=False) else ["asyncio"]
    main = [Setup(TOOLRT, policy) for policy in policies] + [Setup(peer) for peer in peers]
    if LIVEKIT in peers:
        main += [Setup(LIVEKIT, policy) for policy in policies if policy != "queue"]
    others = [Setup(TOOLRT, "replace", 1, loops[-1])]
    if bench.effort == "full":
        main.append(Setup(NO_ENGINE))
        # Each curve takes about ten seconds, so only two policies get every setting.
        grid = product(["allow", "replace"], loops, [1, 100, 10_000])
        others = [_NO_COLLECTOR, *(Setup(TOOLRT, policy, n, loop) for policy, loop, n in grid)]
    others = [setup for setup in others if setup not in main]
    plan = sweeps(main, *bench.size((8000, 1), (1000, 4), (500, 10)))
    return plan | sweeps(others, *bench.size((8000, 1), (8000, 2), (8000, 4)))


def _highest_rates(bench, sweeps):
    bench.note(
        f"The highest rate is the one at which half of the tries have p99 under {P99_LIMIT_MS} ms."
    )
    highest = {}
    for setup, sweep in sweeps.items():
        if sweep.highest is None:
            bench.note(f"{setup.engine.label} ({setup.policy}) bore no rate. Is the machine busy?")
        else:
            highest[setup] = sweep.highest
    for setup, rate in highest.items():
        name = f"Highest rate, {setup.policy}"
        if setup == Setup(TOOLRT, setup.policy):
            yield Row(name, "calls/s", rate, *_beside(bench, setup.policy, highest))
        elif setup == _NO_COLLECTOR:
            yield Row(f"{name}, with the garbage collector off", "calls/s", rate)
        elif setup.engine is TOOLRT:
            yield Row(f"{name}, {setup.loop}, sessions: {setup.sessions:,}", "calls/s", rate)


def _beside(bench, policy, highest):
    """Give the peers and the baseline for a policy's highest rate."""
    rival = Setup(LIVEKIT, "reject" if policy == "queue" else policy)
    if rival.policy != policy and rival in highest:
        bench.note("LiveKit has no `queue`, so that row is set against its `reject`.")
    rivals = [rival, *(Setup(e) for e in PEERS if e is not LIVEKIT and policy == "allow")]
    rivals = [setup for setup in rivals if setup in highest]
    targets = {rival: 25 if policy == "allow" else 20}
    if inline := [setup for setup in rivals if setup.engine.kind == "inline"]:
        targets[max(inline, key=highest.get)] = 1.5
    peers = [Peer(s.engine.name, highest[s], s.engine.kind, targets.get(s)) for s in rivals]
    ceiling = highest.get(Setup(NO_ENGINE, policy))
    return peers, ceiling and Baseline(NO_ENGINE.name, ceiling)
