"""`toolrt unknown`."""

import argparse
import asyncio
import json
from dataclasses import asdict
from datetime import UTC, datetime

from toolrt import Runtime, StoreError, UnknownCall, _log
from toolrt._durable.coordinator import StoreCoordinator, forbid_creating
from toolrt.cli.target import coordinator_at, load
from toolrt.cli.terminal import Failure, note, reserved_stdout, show, starting, unlogged

_HEADER = "KEY", "STARTED", "TOOL", "TENANT", "SESSION", "CALL"


def run(options: argparse.Namespace) -> int:
    if options.output is not None and options.took_effect is None:
        raise Failure("--output needs --took-effect")
    with reserved_stdout() as out, unlogged("call cut short"):
        if options.target is None:
            runtime = Runtime(coordinator=coordinator_at(options.coordinator))
        elif ":" not in options.target or "://" in options.target:
            raise Failure("name a store with --coordinator, or a Runtime as module:attribute")
        else:
            runtime = load(options.target)
        if (coordinator := runtime.coordinator) is None:
            raise Failure(f"{options.target} has no coordinator. Name its store with --coordinator")
        if isinstance(coordinator, StoreCoordinator):
            forbid_creating(coordinator)  # A new store would answer that all is well.
        if text := asyncio.run(_carry_out(runtime, options)):
            show(text, out)
    return 0


async def _carry_out(runtime: Runtime, options: argparse.Namespace) -> str:
    with starting():
        await runtime.start()
    try:
        calls = await runtime.unknown_calls()
        if options.took_effect is not None:
            return await _resolve(runtime, calls, options.took_effect, True, options.output)
        if options.no_effect is not None:
            return await _resolve(runtime, calls, options.no_effect, False, None)
    except StoreError as error:
        raise Failure(f"{error} List the calls again once it is back.") from error
    finally:
        await runtime.aclose()
    if options.json:
        return json.dumps([asdict(call) for call in calls], indent=2, default=datetime.isoformat)
    if not calls:
        note("No call is unknown. A dead worker's calls appear once its lease has run out.")
    return _table(calls) if calls else ""


async def _resolve(
    runtime: Runtime, calls: list[UnknownCall], key: str, took_effect: bool, output: str | None
) -> str:
    call = next((call for call in calls if call.idempotency_key == key.strip()), None)
    if call is None or not await runtime.resolve(call, took_effect=took_effect, output=output):
        raise Failure(f"no unknown call has the key {key!r}. It may have been resolved already")
    status = "ok" if took_effect else "cancelled"
    return f"{_log.clip(call.name)} {_log.clip(call.call_id)} is now {status}."


def _table(calls: list[UnknownCall]) -> str:
    rows = [list(_HEADER)]
    for call in calls:
        started = f"{call.started_at.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
        cells = call.idempotency_key, started, call.name, call.tenant, call.session_id, call.call_id
        rows.append(["-" if cell is None else _log.clip(str(cell)) for cell in cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
