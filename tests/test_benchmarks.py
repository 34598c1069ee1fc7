"""The benchmarks run, check their own work and report it truly. Nothing here asserts a time."""

import asyncio
import gc
import json
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks import report, soak
from benchmarks.__main__ import main
from benchmarks.harness import Bench, WrongResultError, percentile
from benchmarks.openloop import Setup, offer
from benchmarks.peers import FLOOR, PEERS, TOOLRT, Driver, has, peers_of
from benchmarks.results import Baseline, Peer, Point, Row, Run, Section
from benchmarks.sections import TITLES, crashes, load
from benchmarks.sweep import Sweep
from benchmarks.work import ANSWER, Work
from toolrt import Runtime, tool

ROOT = Path(__file__).parents[1]
PAYMENTS = []


@tool
async def pay(cents: int) -> str:
    PAYMENTS.append(cents)
    return "paid"


def run_of(*rows):
    return Run({"Python": "3"}, [Section("some", "Some", list(rows))])


def cells(text):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]


def test_every_section_runs_without_peers_and_is_saved(tmp_path):
    sections = [name for name in TITLES if name != "crashes"]  # That one starts servers.
    options = ["--smoke", "--no-peers", "--no-plots", "--output", tmp_path, "--only", *sections]
    command = [sys.executable, "-W", "error", "-m", "benchmarks", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    run = Run.load(tmp_path / "results.json")
    assert [section.name for section in run.sections] == sections
    for section in run.sections:
        skipped = any(note.startswith("Skipped") for note in section.notes)
        assert section.rows or section.curves or skipped, section.name
    assert done.stdout == report.markdown(run) + "\n"


@pytest.mark.skipif(sys.platform == "win32", reason="there is no SIGKILL")
async def test_the_crash_section_fills_sweeps_and_kills_a_worker(monkeypatch):
    monkeypatch.setattr(crashes, "_STORES", {"sqlite": "SQLite"})
    monkeypatch.setattr(gc, "freeze", lambda: None)
    rows = {row.name: row.value async for row in crashes.measure(Bench("smoke", with_peers=False))}
    assert rows["SQLite, left of 5 expired"] == 0
    assert rows["SQLite, killed and retried"] == 1
    assert rows["SQLite, 3 at once, 20 finished"] > 0


async def test_a_case_fails_if_the_status_is_wrong_or_the_body_did_not_run():
    work = Work()

    async def canned(arguments, call_id):
        return ANSWER

    async with Runtime([tool(work.body)]) as runtime:
        await work.calls(runtime)(2)
        with pytest.raises(WrongResultError, match="invalid"):
            await work.calls(runtime, "{")(2)
    with pytest.raises(WrongResultError, match="bodies run"):
        await work.one_by_one(canned)(2)


async def test_deferred_callbacks_are_inside_the_timing():
    ticks = []

    async def defer():
        loop = asyncio.get_running_loop()
        loop.call_soon(loop.call_soon, ticks.append, None)

    assert await Bench(clock=ticks.__len__).time(defer()) == 1


def test_a_missing_peer_is_skipped_with_a_note():
    bench = Bench()
    assert not has(bench, "toolrt-absent-peer")
    assert bench.notes == ["Skipped: toolrt-absent-peer is not installed."]


def test_a_target_is_set_on_the_fastest_peer_of_its_kind():
    times = {TOOLRT: 1, FLOOR: 1} | dict(zip(PEERS, [300, 200, 400, 30, 20, 10], strict=True))
    peers = peers_of(times, scheduled=40, inline=2)
    assert [(peer.value, peer.target) for peer in peers if peer.target] == [(200, 40), (10, 2)]
    assert len(peers) == len(PEERS)


def test_the_highest_rate_has_targets_on_livekit_and_the_fastest_inline_peer():
    highest = dict(zip(map(Setup, PEERS), [1, 2, 3, 40, 60, 50], strict=True))
    peers, _ = load._beside(Bench(), "allow", highest)
    assert [(peer.value, peer.target) for peer in peers if peer.target] == [(3, 25), (60, 1.5)]


@pytest.mark.parametrize(
    ("row", "verdict"),
    [
        (Row("x", "µs", 2, [Peer("p", 10, target=5)]), "met"),
        (Row("x", "µs", 2, [Peer("p", 9, target=5)]), "MISSED"),
        (Row("x", "µs", 2, [Peer("p", 1, target=5)]), "MISSED, peer wins"),
        (Row("x", "calls/s", 10, [Peer("p", 2, target=5)]), "met"),
        (Row("x", "calls/s", 1, [Peer("p", 2)]), "peer wins"),
        (Row("x", "µs", 5, baseline=Baseline("idle", 4, 1.25)), "met"),
        (Row("x", "µs", 6, baseline=Baseline("idle", 4, 1.25)), "MISSED"),
        (Row("x", "calls/s", 4, baseline=Baseline("empty", 6, 1.5)), "met"),
        (Row("x", "calls/s", 3, baseline=Baseline("empty", 6, 1.5)), "MISSED"),
        (Row("x", "KB", 3, limit=3), "met"),
        (Row("x", "KB", 4, limit=3), "MISSED"),
    ],
)
def test_verdicts(row, verdict):
    run = run_of(row)
    assert cells(report.section(run.sections[0]))[-1][-1] == verdict
    assert (verdict in report.summary(run).splitlines()[-1].split(":")[-1]) == (verdict != "met")


def test_a_lead_too_small_to_print_is_no_win():
    run = run_of(Row("x", "round trips", 2.001, [Peer("p", 2)]))
    assert cells(report.section(run.sections[0]))[-1][-1] == "level"


def test_a_saved_run_is_shown_and_compared(tmp_path, capsys):
    old, new = tmp_path / "old.json", tmp_path / "new.json"
    run_of(Row("call", "µs", 8), Row("gone", "µs", 1)).save(old)
    run_of(Row("call", "µs", 4)).save(new)
    main(["--show", str(new), "--compare", str(old), "--no-plots"])
    *_, last = cells(capsys.readouterr().out)
    assert last[:3] == ["call", "8.00 µs", "4.00 µs"]
    assert last[3].startswith("2.00")
    assert last[3].endswith("better")


def swept(p99_at, first):
    sweep = Sweep(lambda rate, seed: Point(rate, 0, p99_at(rate, seed), 0), first, walk=12)
    list(sweep.run())
    return sweep


@pytest.mark.parametrize("first", [500, 64_000])
@pytest.mark.parametrize("edge", [4100, 5000, 7900])
def test_a_sweep_closes_in_on_the_highest_rate(first, edge):
    sweep = swept(lambda rate, _: 1 if rate <= edge else 100, first)
    assert sweep.highest == pytest.approx(edge, rel=0.06)
    rates = [point.rate for point in sweep.points()]
    assert rates == sorted(set(rates))


@pytest.mark.parametrize("unlucky", range(20))
def test_one_stall_hardly_moves_the_highest_rate(unlucky):
    sweep = swept(lambda rate, number: 1 if rate <= 7000 and number != unlucky else 100, 500)
    assert sweep.highest == pytest.approx(7000, rel=0.1)


def test_an_engine_that_bears_nothing_has_no_highest_rate():
    assert swept(lambda rate, _: 100, 500).highest is None


def test_a_stalled_loop_counts_against_every_call_that_was_due():
    now = 0.0

    def clock():
        nonlocal now
        return (now := now + 1e-5)

    @asynccontextmanager
    async def stalling(body):
        async def dispatch(arguments, call_id):
            nonlocal now
            now += call_id == "call_100"
            return await body(**json.loads(arguments))

        yield Driver(dispatch)

    point = offer(Setup(SimpleNamespace(open=stalling)), 1000, 0.2, clock)
    assert 800 < point.p50 < point.p99 < 1010  # Three quarters of the calls waited for it.


def test_a_percentile_is_the_nearest_rank():
    assert [percentile(range(1, 1001), share) for share in (0.5, 0.99, 0.999)] == [500, 990, 999]
    assert percentile([7], 0.5) == 7


@pytest.mark.parametrize("run_bodies", [False, True])
def test_a_users_bodies_run_only_when_asked(run_bodies, tmp_path, capsys):
    PAYMENTS.clear()
    options = ["--tools", f"{__name__}:pay", "--call", "pay", '{"cents": 5}']
    main(["--smoke", "--output", str(tmp_path), *options, *["--run-bodies"] * run_bodies])
    assert set(PAYMENTS) == ({5} if run_bodies else set())
    assert "pay, without its body" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--only", "nothing"], "invalid choice"),
        (["--show", "absent.json"], "cannot read absent.json"),
        (["--compare", "newer.json"], "not a run that this version saved"),
        (["--output", "newer.json"], "cannot write to newer.json"),
        (["--run-bodies"], "needs --call"),
        (["--tools", f"{__name__}:absent"], "has no attribute"),
        (["--tools", f"{__name__}:pay", "--call", "pay", "{}"], "cents"),
    ],
)
def test_a_wrong_option_gives_one_clear_line(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("newer.json").write_text(json.dumps({"version": 2, "environment": {}}))
    with pytest.raises(SystemExit):
        main(["--smoke", *options])
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_a_small_soak_leaves_nothing():
    command = [sys.executable, "-m", "benchmarks.soak", "--calls", "3000", "--sessions", "100"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert "tasks left: 0" in done.stdout


async def test_the_soak_notices_a_leak_and_a_stray_task(monkeypatch):
    kept, tasks, converse = [], [], soak.episodes.conversation

    async def leaky(*args):
        kept.extend([] for _ in range(5000))
        tasks.append(asyncio.create_task(asyncio.Event().wait()))
        return await converse(*args)

    gc.collect()
    gc.freeze()  # The soak collects often, and need not scan what earlier tests left.
    monkeypatch.setattr(soak.episodes, "conversation", leaky)
    memory, strays = await soak.soak(calls=20, sessions=10)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert memory.startswith("memory grew")
    assert strays == "10 tasks were left"
