"""The machine and the versions that a run was measured with."""

import os
import platform
import re
from datetime import date
from itertools import chain
from pathlib import Path

from benchmarks.harness import Bench
from benchmarks.peers import PEERS, RECORDERS, version_of

_OURS = ["toolrt", "pydantic", "anyio", "uvloop"]


def describe(bench: Bench) -> dict[str, str]:
    engines = chain(PEERS, *RECORDERS.values())
    peers = sorted({peer.distribution for peer in engines} | {"pipecat-ai"})
    return {
        "Date": date.today().isoformat(),
        "Machine": f"{_processor()}, {os.cpu_count()} cores, {platform.system()}",
        "Python": f"{platform.python_implementation()} {platform.python_version()}",
        "Mode": f"{bench.effort}, timed by {bench.clock.__name__}",
        "Packages": _versions(_OURS),
        "Peers": _versions(peers if bench.with_peers else []),
    }


def _versions(names: list[str]) -> str:
    return ", ".join(f"{name} {found}" for name in names if (found := version_of(name))) or "none"


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return model[1] if model else platform.processor() or platform.machine()
