"""Plausibly wrong tools, each beside its corrected form, and how often the kit finds them.

    python -m tests.testing.wrong_tools

A case is a function of `fixed`. It gives the tools, and a property of the fake and the trace.
"""

import argparse
import asyncio
import logging
import sys
import time
from collections import Counter
from contextlib import suppress
from typing import Literal

import hypothesis
from hypothesis import HealthCheck, Phase

from toolrt import Cancelled, Resource, RunContext, ToolError, ToolFlag, tool
from toolrt.testing import scenarios, simulate

CANCELLABLE = ToolFlag.CANCELLABLE
ONCE = {"on_duplicate": "queue", "duplicate_key": "args", "duplicate_within": "global"}
ONCE["remember"] = 86_400
CASES = {}


class Fake:
    """A remote service: a request takes effect halfway through its round trip."""

    def __init__(self):
        self.effects = Counter()
        self.keys = set()
        self.data = {}

    async def get(self, name, default=None):
        await asyncio.sleep(0.5)
        return self.data.get(name, default)

    async def put(self, name, value):
        await asyncio.sleep(0.5)
        self.data[name] = value

    async def do(self, what, key=None, times=1):
        await asyncio.sleep(1)
        if key is None or key not in self.keys:
            self.keys.add(key)
            self.effects[what] += times
        await asyncio.sleep(1)


def case(**options):
    """`options` are for `scenarios`."""

    def register(make):
        CASES[make.__name__] = make, {"sessions": 2} | options

    return register


def nothing_twice(fake, trace):
    return all(count <= 1 for count in fake.effects.values())


def succeeded(trace, name=None):
    return [run for run in trace.runs(name) if run.returned]


@case()
def missing_commit(fixed):
    @tool(flags=CANCELLABLE, **ONCE)
    async def pay(order: int, ctx: RunContext):
        await ctx.userdata.get("price")
        if fixed:
            ctx.commit()
        await ctx.userdata.do(order)

    return [pay], nothing_twice


@case()
def late_commit(fixed):
    @tool(flags=CANCELLABLE, **ONCE)
    async def refund(order: int, ctx: RunContext):
        await ctx.userdata.get("order")
        await ctx.userdata.get("policy")
        if fixed:
            ctx.commit()
        await ctx.userdata.do(order)
        ctx.commit()
        await ctx.userdata.put(order, "refunded")

    return [refund], nothing_twice


@case()
def thread_stops_after_its_effect(fixed):
    @tool(flags=CANCELLABLE, timeout=30, **ONCE)
    def send(invoice: int, ctx: RunContext):
        for stage in "render", "upload", "mail", "archive":
            if fixed and stage == "mail":
                ctx.commit()
            if ctx.cancel_requested:
                raise Cancelled
            time.sleep(1)
            ctx.userdata.effects[invoice] += stage == "mail"

    return [send], nothing_twice


def booking(**options):
    @tool(on_duplicate="queue", **options)
    async def book(seat: str, passenger: str, ctx: RunContext):
        if await ctx.userdata.get(seat):
            raise ToolError("It is taken.")
        await ctx.userdata.do(seat)
        await ctx.userdata.put(seat, [passenger])

    return [book], nothing_twice


def by_seat(args):
    return args["seat"]


@case()
def wrong_key(fixed):
    return booking(duplicate_key=by_seat if fixed else "args", duplicate_within="global")


@case()
def wrong_scope(fixed):
    return booking(duplicate_key=by_seat, duplicate_within="global" if fixed else "session")


@case()
def check_then_act(fixed):
    accounts = Resource("account", within="global").by(lambda args: args["account"])

    @tool(writes=accounts if fixed else ())
    async def withdraw(account: Literal["a", "b"], amount: Literal[10, 60], ctx: RunContext):
        await ctx.userdata.get("limits")
        if ctx.userdata.effects[account] + amount > 100:
            raise ToolError("There is not enough.")
        await ctx.userdata.do(account, times=amount)

    return [withdraw], lambda fake, trace: all(spent <= 100 for spent in fake.effects.values())


def holds_match_orders(fake, trace):
    return fake.effects.total() == len(succeeded(trace))


@case()
def cleanup_misses_a_cancel(fixed):
    caught = BaseException if fixed else Exception

    @tool(flags=CANCELLABLE)
    async def order(item: str, ctx: RunContext):
        await ctx.userdata.get(item)
        ctx.userdata.effects[item] += 1
        try:
            await ctx.userdata.put(item, "ordered")
        except caught:
            ctx.userdata.effects[item] -= 1
            raise

    return [order], holds_match_orders


@case()
def cleanup_starts_too_late(fixed):
    @tool(flags=CANCELLABLE, on_duplicate="replace")
    async def reserve(room: str, ctx: RunContext):
        fake, key = ctx.userdata, ctx.idempotency_key
        await fake.get("rooms")
        if not fixed:
            await fake.do(room, key)
        try:
            if fixed:
                await fake.do(room, key)
            await fake.put(room, "confirmed")
        except asyncio.CancelledError:
            fake.effects[room] -= key in fake.keys
            raise

    return [reserve], holds_match_orders


@case(workers=2)
def false_idempotent(fixed):
    @tool(idempotent=True, **ONCE)
    async def charge(order: int, ctx: RunContext):
        await ctx.userdata.get("card")
        await ctx.userdata.do(order, ctx.idempotency_key if fixed else None)

    return [charge], nothing_twice


@case(workers=1)
def false_read_only(fixed):
    @tool(read_only=not fixed, **ONCE)
    async def credit_score(person: int, ctx: RunContext):
        await ctx.userdata.get("consent")
        await ctx.userdata.do(person)  # Each enquiry is billed.
        return await ctx.userdata.get("score")

    return [credit_score], nothing_twice


@case()
def writer_without_its_resource(fixed):
    files = Resource("file", within="global").by(lambda args: args["path"])

    @tool(writes=files)
    async def append(path: str, ctx: RunContext):
        await ctx.userdata.put(path, [*await ctx.userdata.get(path, []), "line"])

    @tool(writes=files if fixed else ())
    async def tidy(path: str, ctx: RunContext):
        await ctx.userdata.put(path, sorted(await ctx.userdata.get(path, [])))

    def no_line_is_lost(fake, trace):
        return sum(map(len, fake.data.values())) == len(succeeded(trace, "append"))

    return [append, tidy], no_line_is_lost


@case()
def reader_without_its_resource(fixed):
    ledger = Resource("ledger", within="global")

    @tool(writes=ledger)
    async def transfer(ctx: RunContext):
        for account, change in ("from", -1), ("to", 1):
            await ctx.userdata.put(account, await ctx.userdata.get(account, 0) + change)

    @tool(read_only=True, reads=ledger if fixed else ())
    async def audit(ctx: RunContext):
        return await ctx.userdata.get("from", 0) + await ctx.userdata.get("to", 0)

    return [transfer, audit], lambda fake, trace: not any(r.output for r in trace.runs("audit"))


# These four were written after `scenarios` had been shaped on the twelve above.


@case()
def remembers_too_briefly(fixed):
    @tool(**ONCE | {"remember": 86_400 if fixed else 30})
    async def ship(parcel: int, ctx: RunContext):
        await ctx.userdata.do(parcel)

    return [ship], nothing_twice


@case()
def shield_in_place_of_commit(fixed):
    @tool(flags=CANCELLABLE, **ONCE)
    async def donate(cause: str, ctx: RunContext):
        for name in "donor", "cause", "limits", "card":
            await ctx.userdata.get(name)
        if fixed:
            ctx.commit()
        await asyncio.shield(ctx.userdata.do(cause))

    return [donate], nothing_twice


@case(workers=2)
def call_id_as_idempotency_key(fixed):
    @tool(idempotent=True, **ONCE)
    async def top_up(card: int, ctx: RunContext):
        await ctx.update("Topping up.")
        await ctx.userdata.do(card, ctx.idempotency_key if fixed else ctx.call_id)
        await ctx.userdata.put(card, "topped up")

    return [top_up], nothing_twice


@case()
def move_holds_only_its_source(fixed):
    names = ("source", "target") if fixed else ("source",)
    folders = Resource("folder", within="global").by(lambda args: [args[n] for n in names])

    @tool(writes=folders)
    async def move(source: str, target: str, ctx: RunContext):
        for folder, change in (source, -1), (target, 1):
            await ctx.userdata.put(folder, await ctx.userdata.get(folder, 0) + change)

    return [move], lambda fake, trace: sum(fake.data.values()) == 0


def search(name, seed, *, fixed=False, shrink=False, examples=100):
    """Test a case as a user would. Gives the last scenario that broke its property, if any did."""
    make, options = CASES[name]
    tools, holds = make(fixed)
    broken = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=examples,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
        phases=[Phase.generate, Phase.shrink][: 1 + shrink],
    )
    @hypothesis.given(scenarios(tools, **options))
    def test(scenario):
        fake = Fake()
        trace = simulate(scenario, userdata=fake)
        trace.assert_promises()
        trace.assert_no_crashes()
        if not holds(fake, trace):
            broken.append(scenario)
            raise Found

    with suppress(Found):
        test()
    return broken[-1] if broken else None


class Found(Exception):
    pass


def main(argv=None):
    parser = argparse.ArgumentParser(description="Count how often each wrong tool is found.")
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args(argv)
    seeds, is_good = range(args.seeds), True
    logging.disable()
    print("| Wrong tool | Found | Its correction passes | Shrinks to |\n|---|---|---|---|")
    for name in args.names:
        found = [seed for seed in seeds if search(name, seed)]
        passed = [seed for seed in seeds if not search(name, seed, fixed=True)]
        steps = search(name, found[0], shrink=True).steps if found else []
        kinds = ", ".join(type(step).__name__ for step in steps)
        print(
            f"| {name} | {len(found)}/{len(seeds)} | {len(passed)}/{len(seeds)} | {kinds} |",
            flush=True,
        )
        is_good &= len(found) >= 0.9 * len(seeds) and len(passed) == len(seeds)
    return 0 if is_good else 1


if __name__ == "__main__":
    sys.exit(main())
