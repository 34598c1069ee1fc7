"""Measure toolrt beside its peers. Tables go to stdout, and progress to stderr."""

import argparse
import asyncio
import sys
import time
from importlib import import_module
from pathlib import Path

from benchmarks import environment, report
from benchmarks.harness import Bench
from benchmarks.results import Curve, Run, Section
from benchmarks.sections import TITLES


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--quick", dest="effort", action="store_const", const="quick", default="full")
    add("--smoke", dest="effort", action="store_const", const="smoke")
    add("--only", nargs="+", choices=TITLES)
    add("--no-peers", action="store_true")
    add("--cpu-time", action="store_true")
    add("--output", type=Path, default=Path("benchmark-results"))
    args = parser.parse_args(argv)
    clock = time.process_time if args.cpu_time else time.perf_counter
    bench = Bench(args.effort, not args.no_peers, clock)
    run = Run(environment.describe(bench))
    print(report.environment(run), end="\n\n")
    for name in args.only or TITLES:
        section = asyncio.run(_measure(name, bench))
        run.sections.append(section)
        print(report.section(section), end="\n\n", flush=True)
    print(report.summary(run))
    args.output.mkdir(parents=True, exist_ok=True)
    run.save(args.output / "results.json")


async def _measure(name: str, bench: Bench) -> Section:
    section = Section(name, TITLES[name])
    bench.notes = section.notes
    async for item in import_module(f"benchmarks.sections.{name}").measure(bench):
        (section.curves if isinstance(item, Curve) else section.rows).append(item)
        print(f"{name}: {item.name}", file=sys.stderr)
    return section


if __name__ == "__main__":
    main()
