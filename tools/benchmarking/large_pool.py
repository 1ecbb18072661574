"""How long a target takes to start with a large pool, and to list it."""

import time
from typing import NamedTuple

from . import node
from .figures import figure, interleaved, seconds_of, section
from .machine import Failure
from .rig import Rig
from .rounds import Report

VOLUMES = 1000
SNAPSHOTS = 10


class Seconds(NamedTuple):
    start: float
    listing: float


def _fill(rig: Rig, store: node.Xfs) -> None:
    volumes = [f"v{number}" for number in range(VOLUMES)]
    snapshots = [f"{volume}@s{number}" for number in range(SNAPSHOTS) for volume in volumes]
    with node.serve(rig, store.folder) as target:
        for command, names in ("volume create --size 1G", volumes), ("snapshot create", snapshots):
            rig.target.run(
                f"xargs -n 1 -P 4 {rig.target_farblock} {command} {target.control}",
                stdin="\n".join(names).encode(),
                patience=1800,
            )


def _restart(rig: Rig, store: node.Xfs) -> Seconds:
    store.remount()
    with rig.initiator.folder("/dev/shm") as folder:
        begun = time.monotonic()
        with node.serve(rig, store.folder) as target:
            last = target.connection(f"v{VOLUMES - 1}")
            rig.initiator.run(f"{rig.farblock} copy {last} {folder}/copy")
            seconds = Seconds(
                time.monotonic() - begun, seconds_of(lambda: target.run("volume list"))
            )
            found = [len(target.ask(f"{kind} list")[f"{kind}s"]) for kind in ("volume", "snapshot")]
    if found != [VOLUMES, VOLUMES * SNAPSHOTS]:
        raise Failure(f"the pool came back with {found[0]} volumes and {found[1]} snapshots")
    return seconds


def measure(rig: Rig) -> list[Report]:
    with node.xfs(rig) as store:
        _fill(rig, store)
        (runs,) = interleaved(rig, ["restart"], lambda _: _restart(rig, store)).values()
    figures = [
        figure("From start to serving", [run.start for run in runs], "s", digits=2, limit=3),
        figure("`volume list`", [run.listing for run in runs], "s", digits=2, limit=1),
    ]
    return [
        section(
            f"A pool of {VOLUMES:,} volumes with {SNAPSHOTS} snapshots each",
            figures,
            f"{node.XFS} It is remounted before each start, which drops its caches.",
            "The volumes are empty. Serving means that a host has connected and copied the last.",
        )
    ]
