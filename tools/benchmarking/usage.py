"""Reads the use of processors and memory from /proc."""

import re
import statistics
import time
from collections.abc import Sequence
from itertools import pairwise

from .machine import Failure, Machine, Process

TICKS_PER_SECOND = 100
"""The unit of times in /proc, on every architecture that matters."""

SAMPLE_SECONDS = 0.25


def busy_seconds(machine: Machine) -> float:
    """The processor time that the whole machine has used, kernel threads and interrupts too."""
    user, nice, system, _idle, _iowait, irq, softirq = machine.read("/proc/stat").split()[1:8]
    return sum(map(int, (user, nice, system, irq, softirq))) / TICKS_PER_SECOND


def cpu_seconds(process: Process) -> float:
    """The processor time that a process has used."""
    fields = process.machine.read(f"/proc/{process.pid}/stat").rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / TICKS_PER_SECOND


def peak_mib(process: Process, image: str | None = None) -> float:
    """A process's own memory at its peak: page tables count, and a mapped image's pages do not."""
    status = process.machine.read(f"/proc/{process.pid}/status")
    kib = sum(map(int, re.findall(r"^(?:VmHWM|VmPTE|HugetlbPages):\s+(\d+)", status, re.MULTILINE)))
    if image:
        smaps = process.machine.read(f"/proc/{process.pid}/smaps")
        kib -= sum(map(int, re.findall(rf"(?s){re.escape(image)}\n.*?\nRss:\s+(\d+)", smaps)))
    return kib / 1024


def watch(load: Process, machines: Sequence[Machine], seconds: int) -> tuple[float, float]:
    """Waits for a load to end. Returns the cores that were busy under it, and its peak MiB.

    The cores are the median over its last `seconds`, which leaves its start and its end out.
    """
    readings: list[tuple[float, float]] = []
    memory = 0.0
    deadline = time.monotonic() + seconds + 120
    while True:
        readings.append((time.monotonic(), sum(map(busy_seconds, machines))))
        try:
            memory = max(memory, peak_mib(load))
        except (OSError, Failure):
            pass  # It has just ended.
        if load.exits_within(SAMPLE_SECONDS):
            break
        if time.monotonic() > deadline:
            raise load.failure("hangs")
    if load.child.returncode or len(readings) < 2:
        raise load.failure("failed")
    steady = readings[-round(seconds / SAMPLE_SECONDS) :]
    rates = [
        (busy1 - busy0) / (time1 - time0) for (time0, busy0), (time1, busy1) in pairwise(steady)
    ]
    return statistics.median(rates), memory
