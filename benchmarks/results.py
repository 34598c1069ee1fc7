"""What a run measured, and its JSON form."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter


@dataclass
class Peer:
    """Another project's figure. `target` is the least that toolrt should be ahead by."""

    name: str
    value: float
    kind: str = ""
    target: float | None = None


@dataclass
class Baseline:
    """A figure that is no rival's. `target` is the most that the row may cost, in units of it."""

    name: str
    value: float
    target: float | None = None


@dataclass
class Row:
    """One figure of toolrt's. Lower is better, except for a rate. `limit` is an absolute target."""

    name: str
    unit: str
    value: float
    peers: list[Peer] = field(default_factory=list)
    baseline: Baseline | None = None
    limit: float | None = None

    @property
    def is_rate(self) -> bool:
        return self.unit.endswith("/s")

    def lead_over(self, value: float) -> float:
        """How many times better this row is than another figure in its unit."""
        better, worse = (self.value, value) if self.is_rate else (value, self.value)
        if not worse:
            return float("inf") if better else 1.0
        return better / worse


@dataclass
class Point:
    """Latency from due time to body start, in milliseconds, at one offered rate.

    `cpu_share` is how much of the measured time the process was running. Below 1, others were.
    """

    rate: float
    p50: float
    p99: float
    p999: float
    cpu_share: float = 1.0


@dataclass
class Curve:
    engine: str
    policy: str
    sessions: int
    loop: str
    points: list[Point]

    @property
    def name(self) -> str:
        return f"{self.engine}, {self.policy}, {self.loop}, sessions: {self.sessions:,}"


@dataclass
class Section:
    name: str
    title: str
    rows: list[Row] = field(default_factory=list)
    curves: list[Curve] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0


@dataclass
class Run:
    environment: dict[str, str]
    sections: list[Section] = field(default_factory=list)
    version: Literal[1] = 1

    def save(self, path: Path) -> None:
        path.write_bytes(TypeAdapter(Run).dump_json(self, indent=1))

    @staticmethod
    def load(path: Path) -> "Run":
        return TypeAdapter(Run).validate_json(path.read_bytes())
