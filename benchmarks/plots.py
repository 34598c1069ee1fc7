"""The pictures of a run."""

from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from benchmarks.openloop import BODY_SECONDS, Setup
from benchmarks.report import number
from benchmarks.results import Curve, Row, Run
from benchmarks.sweep import P99_LIMIT_MS

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = {
    "toolrt": "#0072b2",
    "livekit-agents": "#d55e00",
    "langgraph": "#009e73",
    "openai-agents": "#cc79a7",
    "mcp": "#e69f00",
    "pydantic-ai": "#666666",
    "no engine": "#bbbbbb",
}
_SESSION_COLOURS = {1: "#56b4e9", 100: "#0072b2", 10_000: "#00263c"}
_PERCENTILES = {"p50": "p50", "p99": "p99", "p99.9": "p999"}
_RATE = "Offered calls a second"
_PLAIN = FuncFormatter(lambda value, _: f"{value:,g}")


def draw(run: Run, folder: Path) -> Iterator[Path]:
    figures = {}
    for section in run.sections:
        if section.name == "dispatch":
            figures["dispatch"] = _dispatch(section.rows[:4])
        if section.curves:
            figures["load-p99"] = _headline(section.curves)
            figures["load-policies"] = _policies(section.curves)
            figures["load-sessions"] = _sessions(section.curves)
    for name, figure in figures.items():
        caption = f"{run.environment['Python']}; {run.environment['Machine']}"
        figure.supxlabel(caption, x=0.995, ha="right", fontsize=8, color="#777777")
        figure.savefig(path := folder / f"{name}.png", dpi=130)
        yield path


def _dispatch(rows: list[Row]) -> Figure:
    figure = Figure((11, 6), layout="constrained")
    for axes, row in zip(figure.subplots(2, 2, sharex=True).flat, rows, strict=True):
        bars = [(row.value, "toolrt", "")] + [(p.value, p.name, p.kind) for p in row.peers]
        values, names, kinds = zip(*sorted(bars, reverse=True), strict=True)
        labels = [
            f"{n} (inline)" if k == "inline" else n for n, k in zip(names, kinds, strict=True)
        ]
        colours = [_COLOURS["toolrt"] if name == "toolrt" else "#bbbbbb" for name in names]
        axes.bar_label(axes.barh(labels, values, color=colours), map(number, values), padding=3)
        axes.set_title(row.name, loc="left", fontsize=11)
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("Microseconds a call (lower is better)", fontweight="bold")
    return figure


def _headline(curves: list[Curve]) -> Figure:
    figure = Figure((9, 4.8), layout="constrained")
    axes = figure.subplots()
    for curve in sorted(filter(_is_usual, curves), key=_order):
        if curve.policy == "allow":
            _engine_line(axes, curve, "p99")
    _frame(axes)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.set(xlabel=_RATE, ylabel="p99 from due time to body start (ms)")
    title = f"Latency under load: Poisson arrivals, {BODY_SECONDS * 1e3:g} ms tools, one thread"
    axes.set_title(title, loc="left", fontweight="bold")
    place = {"xycoords": ("axes fraction", "data"), "va": "bottom", "color": "#555555"}
    axes.annotate(f"{P99_LIMIT_MS} ms", (0.005, P99_LIMIT_MS), **place)
    _legend(figure, "outside right center", 1)
    if any(map(_is_inline, curves)):
        key = "Solid: a task for each call. Dashed: awaited in the caller, with nothing tracked."
        axes.text(0.995, 0.015, key, transform=axes.transAxes, ha="right", size=9, color="#555555")
    return figure


def _policies(curves: list[Curve]) -> Figure:
    def plot(axes, curve, field):
        if _is_usual(curve) and curve.engine in ("toolrt", "livekit-agents"):
            _engine_line(axes, curve, field)

    return _grid(sorted(curves, key=_order), plot)


def _sessions(curves: list[Curve]) -> Figure:
    def plot(axes, curve, field):
        if curve.engine == "toolrt":
            label = f"{curve.loop}, sessions: {curve.sessions:,}"
            colour = _SESSION_COLOURS[curve.sessions]
            _line(axes, curve, field, label, colour, dashed=curve.loop != "asyncio")

    figure = _grid(sorted(curves, key=lambda curve: (curve.loop, curve.sessions)), plot)
    # Show only the rates at which there is something to compare.
    rates = [point.rate for curve in curves if not _is_usual(curve) for point in curve.points]
    figure.axes[0].set_xlim(left=min(rates) * 0.9)
    if max(rates) / min(rates) < 20:
        figure.axes[0].xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    return figure


def _grid(curves, plot) -> Figure:
    """A column for each policy, and a row for each percentile."""
    policies = sorted({curve.policy for curve in curves})
    figure = Figure((max(8, 3 * len(policies)), 8), layout="constrained")
    grid = figure.subplots(3, len(policies), sharex=True, sharey=True, squeeze=False)
    for line, (percentile, field) in zip(grid, _PERCENTILES.items(), strict=True):
        for axes, policy in zip(line, policies, strict=True):
            for curve in curves:
                if curve.policy == policy:
                    plot(axes, curve, field)
            _frame(axes)
            axes.set(xlabel=_RATE, ylabel=f"{percentile} to body start (ms)")
            axes.label_outer()
    for axes, policy in zip(grid[0], policies, strict=True):
        axes.set_title(policy, fontweight="bold")
    _legend(figure, "outside upper center", 6)
    return figure


def _order(curve: Curve) -> tuple[bool, bool, bool, str]:
    return curve.engine != "toolrt", _is_inline(curve), curve.engine == "no engine", curve.engine


def _is_inline(curve: Curve) -> bool:
    return curve.engine.endswith(("(inline)", "no engine"))


def _is_usual(curve: Curve) -> bool:
    return (curve.sessions, curve.loop) == (Setup.sessions, Setup.loop)


def _engine_line(axes, curve, field):
    name = curve.engine.removesuffix(" (inline)")
    emphasis = {"linewidth": 2.8, "zorder": 3} if name == "toolrt" else {}
    _line(axes, curve, field, curve.engine, _COLOURS[name], dashed=_is_inline(curve), **emphasis)


def _line(axes, curve, field, label, colour, *, dashed, **options):
    rates, delays = zip(*((p.rate, getattr(p, field)) for p in curve.points), strict=True)
    style = "--" if dashed else "-"
    axes.plot(rates, delays, style, color=colour, label=label, marker=".", **options)


def _frame(axes):
    # Past saturation the delay only measures how long the try lasted, so the axis stops short.
    axes.set(xscale="log", yscale="log", ylim=(0.003, 100))
    axes.axhline(P99_LIMIT_MS, color="#555555", linewidth=0.8, linestyle=":")
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(_PLAIN)
        axis.set_minor_formatter(NullFormatter())
    axes.grid(color="#e8e8e8")
    axes.spines[["top", "right"]].set_visible(False)


def _legend(figure, place, columns):
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    named = {label: line for label, line in lines.items() if not label.startswith("_")}
    figure.legend(named.values(), named, loc=place, ncols=columns, frameon=False)
