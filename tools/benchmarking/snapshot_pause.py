"""The pause that hosts see when a snapshot is taken."""

import re
import time
from typing import NamedTuple

from . import node
from .figures import figure, interleaved, section
from .jobs import Job
from .machine import Failure
from .rig import Rig
from .rounds import Report

SECONDS = 2
# In order, so that the writes stay in the written part and add no extents.
WRITES = Job("write", 4, 8)
NEIGHBOUR = Job("randrw", 4, 1)


class Run(NamedTuple):
    worst_ms: float
    neighbour_worst_ms: float
    extents: int
    pause_ms: float


def _run(target: node.Node, folder: str, case: str) -> Run:
    # A new volume each time, since writes after a snapshot split its extents.
    image = target.create_written("large", "100G", written_mib=256)
    (extents,) = re.findall(r"nextents = (\d+)", target.rig.target.run(f"xfs_io -rc stat {image}"))
    pause = 0.0
    with (
        target.load("large", WRITES, SECONDS) as writer,
        target.load("neighbour", NEIGHBOUR, SECONDS, node.HOSTS[1]) as neighbour,
    ):
        time.sleep(SECONDS / 2)
        if case == "fsync":
            target.rig.target.run(f"dd if=/dev/zero of={folder}/other count=1 conv=fsync")
        elif case == "snapshot":
            pause = target.ask("snapshot create large@now")["pause_s"]
            if writer.exits_within(0) or neighbour.exits_within(0):
                raise Failure("the load ended before the snapshot was complete")
        own, other = (node.result(load)["latency_us"]["max"] / 1000 for load in (writer, neighbour))
    if case == "snapshot":
        target.run("snapshot delete large@now")
    target.run("volume delete large")
    return Run(own, other, int(extents), pause * 1000)


def measure(rig: Rig) -> list[Report]:
    with node.xfs(rig) as store, node.serve(rig, store.folder) as target:
        target.create_written("neighbour", "256M", written_mib=256)
        cases = ["snapshot", "fsync", "nothing"]
        runs = interleaved(rig, cases, lambda case: _run(target, store.folder, case))
    taken, synced, plain = runs.values()

    def row(what: str, samples: list[float], limit: float | None = None) -> Report:
        return figure(what, samples, "ms", digits=1, limit=limit)

    figures = [
        row("Worst latency on the volume", [run.worst_ms for run in taken], 50),
        row("With an fsync in the snapshot's place", [run.worst_ms for run in synced]),
        row("With neither", [run.worst_ms for run in plain]),
        row("Worst latency on another volume", [run.neighbour_worst_ms for run in taken]),
        row("With an fsync in the snapshot's place", [run.neighbour_worst_ms for run in synced]),
        row("With neither", [run.neighbour_worst_ms for run in plain]),
        row("The pause that the target reports", [run.pause_ms for run in taken]),
    ]
    return [
        section(
            "A snapshot of 100 GiB under load, TCP",
            figures,
            f"{node.XFS} The image is preallocated, its first 256 MiB are written, and it has at most"
            f" {max(run.extents for run in taken)} extents.",
            f"`farblock bench` runs for {SECONDS} s on the volume ({WRITES.title}) and on the other"
            f" ({NEIGHBOUR.title}). `snapshot create` comes halfway, or else `dd` writes and syncs"
            " one block of another file.",
        )
    ]
