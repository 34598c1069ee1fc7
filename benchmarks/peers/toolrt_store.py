"""toolrt with a coordinator."""

import re
from contextlib import asynccontextmanager
from itertools import islice

from benchmarks.peers import Recorder
from benchmarks.work import NAME, as_async
from tests.stores.places import Place
from toolrt import Runtime, tool
from toolrt._durable import rows
from toolrt._durable.store import Batch

# As the peers do, it runs equal calls once, in any conversation, and keeps their result.
_ONCE = {
    "on_duplicate": "queue",
    "duplicate_key": "args",
    "duplicate_within": "tenant",
    "remember": 3600,
}
_FILL = 5000  # Rows in each write.


def place_of(kind, address, name):
    return Place(kind, f"{address}.{name}" if kind == "sqlite" else address, prefix=name)


@asynccontextmanager
async def coordinated(body, kind, address, lease=60, name="toolrt", options=_ONCE, shared=True):
    """Unless `shared`, each call has a session of its own, as a request to a web service does."""
    place = place_of(kind, address, name)
    coordinator = place.coordinator(lease=lease, timeout=30)  # A busy disk is no outage.

    async def dispatch(arguments, call_id):
        return (await session.call(NAME, arguments, call_id=call_id)).content

    async def request(arguments, call_id):
        async with runtime.session(call_id) as own:
            return (await own.call(NAME, arguments, call_id=call_id)).content

    async def recorded():
        return sum('"done"' in text for text in (await place.texts(rows.CALLS)).values())

    try:
        async with (
            Runtime([tool(as_async(body), **options)], coordinator=coordinator) as runtime,
            runtime.session("chat") as session,
        ):
            yield Recorder(recorded, dispatch if shared else request)
    finally:
        await place.aclose()


async def fill(place, count):
    """Copy the row of one remembered call, under keys that are spread as real ones are."""
    [(key, text)] = (await place.texts(rows.KEYS)).items()
    start, until = re.sub("[0-9a-f]{32}$", "", key), rows.load(text)["remembered"]["until"]
    await _write(place, (f"{start}{(n << 128) // count:032x}" for n in range(count)), text, until)


async def _write(place, keys, text, until):
    while writes := [(0, key, text, until) for key in islice(keys, _FILL)]:
        await place.commit(Batch("filled.1", writes=writes))


async def add_expired(place, count):
    """Add rows whose time is up, and give what their keys begin with."""
    prefix = f"{rows.KEYS}expired:"
    await _write(place, (f"{prefix}{n}" for n in range(count)), rows.dump({"until": 1.0}), 1.0)
    return prefix
