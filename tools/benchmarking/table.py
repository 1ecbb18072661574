"""A report as Markdown, with its columns aligned for a terminal."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from .jobs import BY_NAME
from .rounds import Report

EMULATED = "emulated: only the ratio means anything"


def speed(job: str, iops: float) -> str:
    """IOPS for small I/O, and bandwidth for large."""
    kib = BY_NAME[job].kib
    if kib == 4 and iops < 10_000:
        return f"{iops:.0f} IOPS"
    if kib == 4:
        return f"{iops / 1000:.{1 if iops < 100_000 else 0}f}k IOPS"
    mib = iops * kib / 1024
    return f"{mib / 1024:.2f} GiB/s" if mib >= 1024 else f"{mib:.1f} MiB/s"


def ratio(row: Report) -> str:
    """Rounded down, so that a ratio never looks better than it is."""
    return f"{math.floor(row['ratio'] * 100) / 100:.2f}"


def _grid(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    for cells in (rows[0], ["-" * width for width in widths], *rows[1:]):
        yield "| " + " | ".join(cell.ljust(width) for cell, width in zip(cells, widths)) + " |"
    yield ""


def _row(row: Report) -> list[str]:
    sides = (row["ours"], row["peer"])

    def both(key: str, digits: int) -> str:
        return " / ".join("-" if side[key] is None else f"{side[key]:.{digits}f}" for side in sides)

    return [
        BY_NAME[row["job"]].title,
        *(f"{speed(row['job'], side['iops'])} ±{side['spread'] / 2:.0%}" for side in sides),
        ratio(row),
        both("p99_us", 0),
        both("cpu_us_per_io", 1),
        both("target_mib", 0),
        both("initiator_mib", 0),
    ]


def _comparison(comparison: Report) -> Iterator[str]:
    rows = comparison["rows"]
    yield f"### {comparison['title']}" + (f" ({EMULATED})" if comparison["emulated"] else "")
    yield ""
    names = [rows[0][side]["name"] for side in ("ours", "peer")]
    costs = ["p99 µs", "CPU µs per I/O", "Target MiB", "Initiator MiB"]
    yield from _grid([["Job", *names, "Ratio", *costs], *map(_row, rows)])
    uses: dict[str, list[str]] = defaultdict(list)
    for side in ("ours", "peer"):
        for row in rows:
            uses[f"{row[side]['name']}: `{row[side]['settings']}`"].append(row["job"])
    for settings, jobs in uses.items():
        yield f"- {settings}" + ("" if len(jobs) == len(rows) else f" for {', '.join(jobs)}")
    yield from (f"- {note}" for note in comparison.get("notes", ()))
    yield ""


def _footprint(figures: Sequence[Report]) -> Iterator[str]:
    def cells(figure: Report) -> list[str]:
        return [figure["what"], f"{figure['value']:.1f} {figure['unit']}"]

    yield from ("### Footprint, TCP", "")
    yield from _grid([["What", "Measured"], *map(cells, figures)])


def _section(section: Report) -> Iterator[str]:
    def cells(figure: Report) -> list[str]:
        median, least, most = (
            f"{value:.{figure['digits']}f}"
            for value in (figure["value"], min(figure["samples"]), max(figure["samples"]))
        )
        return [figure["what"], f"{median} {figure['unit']}".strip(), f"{least} to {most}"]

    yield from (f"### {section['title']}", "")
    yield from _grid([["What", "Median", "Range"], *map(cells, section["figures"])])
    yield from (f"- {note}" for note in section["notes"])
    yield ""


def render(report: Report) -> str:
    lines = [line for comparison in report["comparisons"] for line in _comparison(comparison)]
    if report["footprint"]:
        lines += _footprint(report["footprint"])
    lines += [line for section in report.get("sections", ()) for line in _section(section)]
    lines += [
        (
            f"Medians of {report['rounds']} interleaved rounds of {report['seconds']} s, ± half"
            " their range. Pairs are farblock / peer."
        ),
        "CPU time is the whole of every machine's, the load generator's included. Memory is a",
        "process's peak, less the image's pages.",
        "",
        *(f"- {name}: {fact}" for name, fact in report["environment"].items()),
    ]
    return "\n".join(lines) + "\n"
