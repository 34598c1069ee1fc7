"""Arguments from 40 bytes to 1 MB, as one long string and as many small records."""

import json

from pydantic import BaseModel

from benchmarks.harness import Bench
from benchmarks.peers import PEERS, TOOLRT, installed, opened, peers_of
from benchmarks.results import Row
from benchmarks.work import ARGUMENTS, Work

_LABELS = {40: "40 bytes", 1000: "1 KB", 30_000: "30 KB", 1_000_000: "1 MB"}


class Stop(BaseModel):
    city: str
    days: int


async def measure(bench: Bench):
    work = Work()

    async def forecast(stops: list[Stop]) -> str:
        """Forecast the weather along a route."""
        return await work.execute()

    sizes = bench.size([40, 1000], [40, 1_000_000], list(_LABELS))
    bench.note("Each row shows the fastest peer of each kind.")
    for shape, body, build in ("one string", work.body, _string), ("records", forecast, _records):
        peers = installed(bench, bench.size(PEERS, PEERS[-3:], PEERS))
        async with opened([TOOLRT, *peers], body) as drivers:
            for size in sizes:
                cases = {e: work.one_by_one(d.dispatch, build(size)) for e, d in drivers.items()}
                times = await bench.race(cases, slow=size == max(_LABELS))
                fastest = {peer.kind: peer for peer in reversed(peers_of(times))}
                name = f"{_LABELS[size]}, {shape}"
                yield Row(name, "µs", times[TOOLRT], list(reversed(fastest.values())))


def _string(size):
    return ARGUMENTS.replace("Oslo", "Oslo" + "o" * (size - len(ARGUMENTS)))


def _records(size):
    stop = {"city": "Oslo", "days": 3}
    count = (size - len('{"stops":[]}')) // len('{"city":"Oslo","days":3},')
    return json.dumps({"stops": [stop] * count}, separators=(",", ":"))
