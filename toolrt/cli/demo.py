"""A short scripted conversation with a travel agent, played through the real runtime."""

import argparse
import asyncio
from contextlib import suppress

from toolrt import CallFinished, CallStarted, Event, Runtime, ToolFlag, tool

_WORK = 0.2  # Seconds that each tool takes.


@tool(flags=ToolFlag.CANCELLABLE, on_duplicate="replace")
async def search_flights(city: str) -> str:
    """Find flights to a city."""
    await asyncio.sleep(_WORK)
    return f"3 flights to {city}"


@tool(on_duplicate="reject")
async def book_flight(flight: str) -> str:
    """Book a seat."""
    await asyncio.sleep(_WORK)
    return f"Booked {flight}"


@tool(on_duplicate="confirm")
async def add_bag() -> str:
    """Add one checked bag."""
    await asyncio.sleep(_WORK)
    return "Bag added"


@tool
async def charge_card(euros: int) -> str:
    """Take the payment."""
    await asyncio.sleep(_WORK)
    return f"Charged {euros} euros"


_BARGE_IN = ("", "")
# Each scene's steps come a moment apart, while the earlier calls are still running.
_SCENES = {
    'The user changes their mind: "Oslo... no, Bergen."': [
        ("search_flights", '{"city": "Oslo"}'),
        ("search_flights", '{"city": "Bergen"}'),
    ],
    "The model books twice.": [
        ("book_flight", '{"flight": "SK263"}'),
        ("book_flight", '{"flight": "SK263"}'),
    ],
    "The user really does want a second bag.": [
        ("add_bag", "{}"),
        ("add_bag", "{}"),
        ("add_bag", '{"confirm_duplicate": true}'),
    ],
    "The user talks over a search and a payment.": [
        ("search_flights", '{"city": "Paris"}'),
        ("charge_card", '{"euros": 120}'),
        _BARGE_IN,
    ],
    "The model's output is cut off.": [("charge_card", '{"euros": 12')],
}


def run(options: argparse.Namespace) -> int:
    asyncio.run(play())
    return 0


async def play() -> None:
    """Print a timeline of each call's status."""
    clock = asyncio.get_running_loop().time
    begun = clock()

    def line(who: str, what: str, detail: str = "") -> None:
        print(f"  {clock() - begun:4.2f}s  {who:<8} {what:<19} {detail}".rstrip())

    def show(event: Event) -> None:
        # The runtime would log it. The script's next line fails too, and ends the command.
        with suppress(BrokenPipeError):
            if isinstance(event, CallStarted):
                line(event.call_id, "started")
            elif isinstance(event, CallFinished):
                first, *rest = event.result.content.replace(". ", ".\n").splitlines()
                line(event.call_id, event.result.status, first)
                for sentence in rest:
                    print(f"{'':38}{sentence}")

    async with Runtime([search_flights, book_flight, add_bag, charge_card]) as runtime:
        runtime.subscribe(show)
        count = 0
        for title, steps in _SCENES.items():
            print(f"\n{title}")
            handles = []
            for name, arguments in steps:
                if (name, arguments) == _BARGE_IN:
                    line("user", "barges in")
                    runtime.interrupt()
                    continue
                count += 1
                line(f"call_{count}", "requested", f"{name} {arguments}")
                handles.append(runtime.submit(name, arguments, call_id=f"call_{count}"))
                await asyncio.sleep(_WORK / 8)
            for handle in handles:
                await handle.result()
