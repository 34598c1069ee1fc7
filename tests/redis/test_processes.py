"""Four real worker processes, judged by a log that their bodies write."""

import asyncio
import json
import random
import signal
import sys
from collections import Counter, defaultdict
from pathlib import Path
from subprocess import PIPE

import pytest

FOR_EVER = 600


class Worker:
    def __init__(self, process):
        self.process = process
        self._answers = []
        self.reader = asyncio.create_task(self._read())

    def order(self, *words):
        self.process.stdin.write(f"{json.dumps([len(self._answers), *words])}\n".encode())
        self._answers.append(asyncio.get_running_loop().create_future())
        return self._answers[-1]

    def call(self, name, call_id, seconds=0):
        return self.order("call", name, {"key": "k", "seconds": seconds}, call_id)

    async def _read(self):
        async for line in self.process.stdout:
            number, answer = json.loads(line)
            self._answers[number].set_result(answer)


class Log:
    def __init__(self, path):
        self.path = path
        path.touch()

    def events(self):
        return [json.loads(line) for line in self.path.read_text().split("\n")[:-1]]

    def story(self, name):
        return [f"{what} {id}" for what, place, id, _ in self.events() if place == f"{name} k"]

    async def started(self, *ids):
        async with asyncio.timeout(30):
            while not set(ids) <= {id for _, _, id, _ in self.events()}:
                await asyncio.sleep(0.01)


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "bodies.log")


@pytest.fixture
async def hire(server, prefix, log):
    workers = []

    async def hire(lease=60, timeout=30):
        command = [sys.executable, "-m", "tests.redis.worker", server.url, prefix, lease, timeout]
        root = Path(__file__).parents[2]
        for _ in range(4):
            process = await asyncio.create_subprocess_exec(
                *map(str, [*command, log.path]), stdin=PIPE, stdout=PIPE, cwd=root, limit=1 << 24
            )
            workers.append(Worker(process))
        await asyncio.gather(*(worker.order("cancel", "are you up?") for worker in workers))
        return workers

    yield hire
    for worker in workers:
        if worker.process.returncode is None:
            worker.process.kill()
        worker.process.stdin.close()
        await worker.process.wait()
        await worker.reader


async def status(answer):
    return (await answer)[0]


async def test_ten_thousand_racing_calls(hire, log, entries):
    rng = random.Random(7)
    outcomes = {
        "reject": {"ok", "rejected"},
        "firm": {"ok", "rejected"},
        "replace": {"ok", "replaced", "rejected"},
        "confirm": {"ok", "needs_confirmation"},
        "queue": {"ok"},
        "once": {"ok"},
    }
    calls = []
    for number in range(10_000):
        name = rng.choice(list(outcomes))
        key = number % 2500 // 25 if name == "once" else rng.randrange(4)
        seconds, commit = rng.choice([0, 0.001, 0.01]), rng.random() < 0.2
        calls.append([name, {"key": str(key), "seconds": seconds, "commit": commit}, f"c{number}"])
    workers = await hire()
    orders = [w.order("race", calls[n * 2500 : (n + 1) * 2500]) for n, w in enumerate(workers)]
    replies = [reply for share in await asyncio.gather(*orders) for reply in share]

    assert sorted(id for id, _, _ in replies) == sorted(id for _, _, id in calls)
    running, fences, starts = {}, defaultdict(list), Counter()
    for what, place, id, fence in log.events():
        if what == "start":
            assert running.setdefault(place, id) == id, f"{id} overlaps {running[place]}"
            fences[place].append(fence)
            starts[id] += 1
        else:
            assert running.pop(place) == id
    assert running == {}
    assert all(each == sorted(set(each)) for each in fences.values())
    assert {len(each) for place, each in fences.items() if place.startswith("once")} == {1}

    names, seen = {id: name for name, _, id in calls}, defaultdict(set)
    for id, outcome, reused_from in replies:
        seen[names[id]].add(outcome)
        ran = outcome == "ok" and reused_from is None
        assert starts[id] in ((0, 1) if outcome == "replaced" else (ran,))
    assert seen == outcomes
    await entries("key", 0)
    await entries("id", 0)


async def test_a_killed_worker(hire, log, entries):
    a, b, c, d = await hire(lease=5)
    for name in "queue", "replace", "reject":
        a.call(name, f"dead-{name}", FOR_EVER)
    await log.started("dead-queue", "dead-replace", "dead-reject")
    queued, again = b.call("queue", "queued"), c.call("reject", "dead-reject", FOR_EVER)
    await entries("id", 5)
    a.process.kill()
    await a.process.wait()
    replacing, cancel = c.call("replace", "new"), d.order("cancel", "dead-queue")
    assert await status(d.call("reject", "early")) == "rejected"

    assert [await status(queued), await status(replacing), await cancel] == ["ok", "ok", "unknown"]
    assert "outcome is unknown" in (await again)[1]
    assert await status(d.call("reject", "late")) == "ok"
    assert log.story("reject") == ["start dead-reject", "start late", "end late"]


async def test_a_worker_paused_past_its_lease(hire, log, entries):
    a, b, c, _ = await hire(lease=3)
    stale = a.call("queue", "stale", FOR_EVER)
    await log.started("stale")
    behind = a.call("queue", "behind")
    await entries("key", 2)
    a.process.send_signal(signal.SIGSTOP)
    fresh = b.call("queue", "fresh", FOR_EVER)
    await log.started("fresh")
    a.process.send_signal(signal.SIGCONT)

    assert [await status(stale), await status(behind)] == ["cancelled", "overloaded"]
    last = a.call("queue", "last")
    await entries("key", 2)  # The late release took nothing from the new holder.
    assert await c.order("cancel", "fresh") is True
    assert [await status(fresh), await status(last)] == ["cancelled", "ok"]
    story = ["start stale", "start fresh", "end stale", "end fresh", "start last", "end last"]
    assert log.story("queue") == story
    fences = [fence for what, _, _, fence in log.events() if what == "start"]
    assert fences == sorted(set(fences))


async def test_redis_restarted(hire, log, server, entries):
    a, b, c, d = await hire(timeout=1.5)
    soft = a.call("reject", "soft", FOR_EVER)
    b.call("firm", "firm", FOR_EVER)
    await log.started("soft", "firm")
    server.kill()
    assert await status(c.call("queue", "refused")) == "overloaded"
    await asyncio.to_thread(server.start)

    assert await status(soft) == "cancelled"
    await entries("key", 1)
    while (outcome := await status(d.call("firm", "second"))) == "overloaded":
        pass
    assert outcome == "rejected"
    assert await status(d.call("reject", "after")) == "ok"
    starts = {id: fence for what, _, id, fence in log.events() if what == "start"}
    assert starts.keys() == {"soft", "firm", "after"}
    assert starts["after"] > starts["soft"]


@pytest.mark.parametrize("subscribable", [True, False])
async def test_subscriptions_dropped_in_the_middle_of_a_cancel(
    hire, log, server, entries, subscribable
):
    # With the long lease only a new subscription can help in time; with the short, only renewal.
    a, b, _, _ = await hire(lease=3600 if subscribable else 6)
    victim = a.call("reject", "victim", FOR_EVER)
    await log.started("victim")
    try:
        server.ask("ACL", "SETUSER", "default", "-subscribe")
        assert sum(server.ask("CLIENT", "KILL", "TYPE", "pubsub")) > 0
        cancel = b.order("cancel", "victim")
        if subscribable:
            await entries("id", 2)
        else:
            await cancel
    finally:
        server.ask("ACL", "SETUSER", "default", "+subscribe")
    assert await cancel is True
    assert log.story("reject") == ["start victim", "end victim"]
    assert await status(victim) == "cancelled"
