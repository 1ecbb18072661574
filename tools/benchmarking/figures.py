"""Measurements that are not the speed of a job: how they are gathered and summed up."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from .rig import Rig
from .rounds import Report

Case = TypeVar("Case")
Result = TypeVar("Result")


def interleaved(
    rig: Rig, cases: Sequence[Case], run: Callable[[Case], Result]
) -> Mapping[Case, list[Result]]:
    """Runs each case once a round, in an order that favours none on a machine that drifts."""
    results: dict[Case, list[Result]] = {case: [] for case in cases}
    for number in range(1, rig.options.rounds + 1):
        for case in cases if number % 2 else reversed(cases):
            results[case].append(run(case))
            print(f"round {number}: {case}: {results[case][-1]}", file=sys.stderr, flush=True)
    return results


def seconds_of(action: Callable[[], object]) -> float:
    start = time.monotonic()
    action()
    return time.monotonic() - start


def figure(
    what: str,
    samples: Sequence[float],
    unit: str,
    *,
    digits: int = 0,
    floor: float | None = None,
    limit: float | None = None,
) -> Report:
    """The goal, if there is one, is a median between `floor` and `limit`."""
    return {
        "what": what,
        "value": statistics.median(samples),
        "unit": unit,
        "digits": digits,
        "floor": floor,
        "limit": limit,
        "samples": list(samples),
    }


def section(title: str, figures: Sequence[Report], *notes: str) -> Report:
    """A table of figures. The notes give their method."""
    return {"title": title, "figures": list(figures), "notes": list(notes)}
