"""A run as Markdown tables, padded so that they also read well in a terminal."""

import math
from collections.abc import Iterator, Sequence

from benchmarks.results import Row, Run, Section

_HEADER = ["Case", "toolrt", "Beside", "Its figure", "Ratio", "Target", "Verdict"]


def number(value: float) -> str:
    """Give three significant digits, or all of the whole part."""
    if not value or not math.isfinite(value):
        return f"{value:g}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    cells = [[cell.replace("|", "\\|") for cell in line] for line in [header, *lines]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def environment(run: Run) -> str:
    return table(["Measured with", ""], list(run.environment.items()))


def section(section: Section) -> str:
    parts = [f"### {section.title}"]
    if lines := [line for row in section.rows for line in _lines(row)]:
        used = [i for i in range(len(_HEADER)) if any(line[i] for line in lines)]
        parts.append(table([_HEADER[i] for i in used], [[line[i] for i in used] for line in lines]))
    if section.notes:
        parts.append("\n".join(f"- {note}" for note in section.notes))
    return "\n\n".join(parts)


def summary(run: Run) -> str:
    """Count the targets met, and repeat the lines where one is missed or a peer wins."""
    met, missed, lost = 0, 0, []
    for row in (row for section in run.sections for row in section.rows):
        for line in _comparisons(row):
            verdict = line[-1]
            met += verdict.startswith("met")
            missed += verdict.startswith("MISSED")
            if verdict not in ("", "met"):
                lost.append([row.name, _figure(row, row.value), *line])
    count = f"Targets met: {met} of {met + missed}." if met or missed else "No row has a target."
    parts = ["### Summary", count]
    if lost:
        parts += ["Where a target is missed or a peer wins:", table(_HEADER, lost)]
    return "\n\n".join(parts)


def markdown(run: Run) -> str:
    return "\n\n".join([environment(run), *map(section, run.sections), summary(run)])


def comparison(run: Run, saved: Run) -> str:
    """Set toolrt's figures beside those of a saved run, for the rows that both have."""
    before = {(s.name, row.name, row.unit): row for s in saved.sections for row in s.rows}
    lines = []
    for s in run.sections:
        for row in s.rows:
            if (old := before.get((s.name, row.name, row.unit))) is not None:
                change = _lead(row.lead_over(old.value))
                lines.append([row.name, _figure(row, old.value), _figure(row, row.value), change])
    parts = ["### Against the saved run"]
    parts.append(table(["Case", "Saved", "Now", "Change"], lines) if lines else "No row is shared.")
    if differ := [
        f"- {key} was {was}, and is {now}."
        for key, now in run.environment.items()
        if key != "Date" and (was := saved.environment.get(key, "absent")) != now
    ]:
        parts.append("\n".join(differ))
    return "\n\n".join(parts)


def _lines(row: Row) -> Iterator[list[str]]:
    first = [row.name, _figure(row, row.value)]
    for line in list(_comparisons(row)) or [[""] * 5]:
        yield first + line
        first = ["", ""]


def _comparisons(row: Row) -> Iterator[list[str]]:
    if row.limit is not None:
        yield ["", "", "", f"≤ {row.limit:g} {row.unit}", _verdict(row.value <= row.limit)]
    for peer in row.peers:
        lead = row.lead_over(peer.value)
        target, verdicts = "", ["peer wins"] if _lead(lead).endswith("worse") else []
        if peer.target is not None:
            target = f"≥ {peer.target:.3g}×"
            verdicts.insert(0, _verdict(lead >= peer.target))
        name = f"{peer.name} ({peer.kind})" if peer.kind else peer.name
        yield [name, _figure(row, peer.value), _lead(lead), target, ", ".join(verdicts)]
    if (base := row.baseline) is not None:
        cost = base.value / row.value if row.is_rate else row.value / base.value
        judged = ["", ""]
        if base.target is not None:
            judged = [f"≤ {base.target:g}×", _verdict(cost <= base.target)]
        yield [base.name, _figure(row, base.value), f"{number(cost)}× its cost", *judged]


def _lead(lead: float) -> str:
    times = number(max(lead, 1 / lead) if lead else math.inf)
    return "level" if times == "1.00" else f"{times}× {'better' if lead > 1 else 'worse'}"


def _figure(row: Row, value: float) -> str:
    return f"{number(value)} {row.unit}"


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"
