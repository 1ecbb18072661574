"""What farblock costs when idle, and the memory that it takes when busy."""

import time
from contextlib import ExitStack

from . import clients, jobs, servers, usage
from .comparisons import Stack
from .rig import Rig, Store
from .rounds import Report, running

IDLE_MOUNTS = 10
IDLE_SECONDS = 10


def _figure(what: str, value: float, unit: str, limit: float) -> Report:
    return {"what": what, "value": value, "unit": unit, "limit": limit}


def _idle(rig: Rig, stack: Stack) -> list[Report]:
    with running(rig, stack) as first, ExitStack() as more:
        attach = stack.client.attach
        others = [more.enter_context(attach(rig, first.export)) for _ in range(IDLE_MOUNTS - 1)]
        # Idle after work, which is when a poller that never gives up would show.
        first.run(jobs.SMALL_READS, 1)
        daemons = [attachment.daemon for attachment in (first.attachment, *others)]
        processes = list(filter(None, (first.export.process, *daemons)))
        before = list(map(usage.cpu_seconds, processes))
        time.sleep(IDLE_SECONDS)
        target, *mounts = (
            100 * (usage.cpu_seconds(process) - start) / IDLE_SECONDS
            for process, start in zip(processes, before)
        )
    return [
        _figure(f"Idle target with {IDLE_MOUNTS} mounts", target, "% of a core", 1),
        _figure("Idle mount, the busiest of them", max(mounts), "% of a core", 1),
    ]


def _busy(rig: Rig, stack: Stack, volume: str) -> list[Report]:
    with running(rig, stack) as ready:
        # Each peak is the process's so far, so the last covers them all.
        *_, last = [ready.run(job, 1) for job in jobs.STANDARD]
    return [
        _figure(f"Busy target, {volume}", last.target_mib or 0, "MiB", 64),
        _figure(f"Busy mount, {volume}", last.initiator_mib or 0, "MiB", 64),
    ]


def measure(rig: Rig) -> list[Report]:
    def stack(store: Store) -> Stack:
        server = servers.Farblock("tcp", rig.options.serve_options)
        return Stack(server, clients.Mount(rig.options.mount_options), store)

    return [
        *_idle(rig, stack("memory")),
        *_busy(rig, stack("memory"), "1 GiB on tmpfs"),
        *_busy(rig, stack("sparse"), "sparse 10 TiB on a disk"),
    ]
