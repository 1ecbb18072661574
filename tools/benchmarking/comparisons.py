"""What is compared with what, and the ratio that farblock aims for."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from . import clients, jobs, servers
from .jobs import Job
from .options import Options, in_lab
from .rig import Store


@dataclass(frozen=True)
class Stack:
    server: servers.Server
    client: clients.Client
    store: Store = "memory"
    delay_ms: int = 0
    """Added each way on the lab's cable."""
    short_cut: bool = False
    """Whether RDMA stays inside one of the lab's devices, as TCP stays on loopback."""
    baseline: bool = False
    """Whether farblock's programs are those of --baseline."""

    @property
    def settings(self) -> str:
        return "; ".join(filter(None, (self.server.settings, self.client.settings)))


@dataclass(frozen=True)
class Contender:
    """Where it has several stacks, a trial picks the fastest for each job."""

    name: str
    stacks: tuple[Stack, ...]


@dataclass(frozen=True)
class Comparison:
    title: str
    ours: Contender
    peer: Contender
    jobs: tuple[Job, ...] = jobs.STANDARD
    goals: Mapping[Job, float] = field(default_factory=dict)


def _one(
    name: str,
    server: servers.Server,
    client: clients.Client,
    store: Store = "memory",
    delay_ms: int = 0,
) -> Contender:
    return Contender(name, (Stack(server, client, store, delay_ms),))


def _goals(deep: float, rest: float) -> dict[Job, float]:
    return {job: deep if job.depth == 32 else rest for job in jobs.STANDARD}


NBD = Contender(
    "nbdfuse + nbdkit",
    (
        Stack(servers.Nbdkit(threads=16), clients.Nbdfuse("-C 4")),
        Stack(servers.Nbdkit(threads=1), clients.Nbdfuse("-C 1")),
        Stack(servers.Nbdkit(threads=1), clients.Nbdfuse("-C 4")),
    ),
)


def _spdk(options: Options, name: str, bdevs: tuple[str, ...], store: Store) -> Contender:
    targets = (
        servers.Spdk(bdev, in_capsule, receive_pipe, zero_copy)
        for bdev in bdevs
        for in_capsule, receive_pipe in ((4096, True), (128 << 10, False))
        for zero_copy in ((False, True) if options.target_host else (False,))
    )
    return Contender(name, tuple(Stack(target, clients.SpdkPerf(), store) for target in targets))


def thread_sweep(options: Options) -> dict[str, Comparison]:
    """Mounts with more and more threads, up to the cores, against a mount with one."""
    target, cores = servers.Farblock("tcp", options.serve_options), len(os.sched_getaffinity(0))

    def mount(threads: int) -> Contender:
        client = clients.Mount(f"--threads {threads} {options.mount_options}".strip())
        return _one(f"--threads {threads}", target, client)

    work = (jobs.SMALL_READS, *(job for job in jobs.PARALLEL_READS if job.threads <= max(4, cores)))
    return {
        f"threads-{threads}": Comparison(
            f"A mount with {threads} threads against one with 1, TCP", mount(threads), mount(1), work
        )
        for threads in (2, 4, 8, 16)
        if threads <= max(2, cores)
    }


def over_tcp(options: Options) -> dict[str, Comparison]:
    target = servers.Farblock("tcp", options.serve_options)
    mount = clients.Mount(options.mount_options)
    mounted = _one("farblock mount", target, mount)

    pinned = servers.Farblock("tcp", f"--threads 1 {options.serve_options}", one_core=True)
    cached = clients.Mount(f"--cache {options.mount_options}".strip())
    by_device = clients.Mount(f"--no-fuse-uring {options.mount_options}".strip())
    small = (jobs.SMALL_READS, jobs.BY_NAME["randread-4k-32x4"])
    huge = (jobs.HUGE_READS, jobs.HUGE_WRITES)
    on_disk = (jobs.LONE_READ, jobs.SMALL_READS, jobs.SMALL_WRITES, jobs.LARGE_READS)
    return {
        "mount": Comparison(
            "fio through a FUSE mount, TCP",
            mounted,
            NBD,
            (*jobs.STANDARD, *huge),
            _goals(3, 1.5) | dict.fromkeys(huge, 1.5),
        ),
        "cache": Comparison(
            "fio's default job through a FUSE mount with --cache, TCP",
            _one("farblock mount", target, cached),
            NBD,
            (jobs.BUFFERED_READS,),
            {jobs.BUFFERED_READS: 3},
        ),
        "fuse-uring": Comparison(
            "The mount by io_uring against the mount by /dev/fuse, TCP",
            _one("io_uring", target, mount),
            _one("/dev/fuse", target, by_device),
            small,
            dict.fromkeys(small, 1.2),
        ),
        "ceiling": Comparison(
            "The mount as a share of a FUSE file system that does nothing",
            mounted,
            _one("ceiling", servers.NoServer(), clients.Ceiling()),
        ),
        "disk": Comparison(
            "An image on a disk, with O_DIRECT, TCP",
            _one("farblock mount", target, mount, store="disk"),
            _one("the bare file", servers.NoServer(), clients.BareFile(), store="disk"),
            (jobs.SMALL_READS, jobs.SMALL_WRITES),
            {jobs.SMALL_READS: 0.7, jobs.SMALL_WRITES: 0.7},
        ),
        "target-disk": Comparison(
            "Targets on one core, on a disk with direct I/O, under spdk_nvme_perf, TCP",
            _one("farblock serve", pinned, clients.SpdkPerf(), store="disk"),
            _spdk(options, "SPDK", ("aio", "uring"), "disk"),
            on_disk,
            _goals(1.05, 1),
        ),
        "target": Comparison(
            "Targets on one core, in memory, under spdk_nvme_perf, TCP",
            _one("farblock serve", pinned, clients.SpdkPerf()),
            _spdk(options, "SPDK's RAM disk", ("malloc",), "memory"),
            goals=_goals(1.25, 1),
        ),
        "initiator": Comparison(
            "Initiators on one core, on farblock's target, TCP",
            _one("farblock bench", pinned, clients.Bench(options.bench_options, one_core=True)),
            _one("spdk_nvme_perf", pinned, clients.SpdkPerf()),
            goals=_goals(1, 1),
        ),
    }


def _short_cut(comparison: Comparison) -> Comparison:
    def inside(contender: Contender) -> Contender:
        stacks = tuple(replace(stack, short_cut=True) for stack in contender.stacks)
        return contender if contender is NBD else replace(contender, stacks=stacks)

    return replace(comparison, ours=inside(comparison.ours), peer=inside(comparison.peer))


def in_both_ways(name: str, comparison: Comparison) -> dict[str, Comparison]:
    """The lab's cable puts every packet through the IP stack, so peers are met without it too."""
    if not (in_lab() and name.startswith("rdma-")):
        return {name: comparison}
    return {
        name: replace(_short_cut(comparison), title=f"{comparison.title}, on one device"),
        f"{name}-cable": replace(comparison, title=f"{comparison.title}, across the cable"),
    }


def against_baseline(comparison: Comparison) -> Comparison:
    """The same jobs, with another build of farblock in the peer's place."""
    stacks = tuple(replace(stack, baseline=True) for stack in comparison.ours.stacks)
    return replace(comparison, peer=Contender("baseline", stacks), goals={})


def over_rdma(options: Options) -> dict[str, Comparison]:
    def target(more: str = "") -> servers.Farblock:
        return servers.Farblock("rdma", f"{more} {options.serve_options}".strip())

    def extension(title: str, server: servers.Farblock, job: Job, delay_ms: int = 0) -> Comparison:
        plain = clients.Bench(f"--no-extensions {options.bench_options}")
        return Comparison(
            title + (f", {delay_ms} ms of delay each way" if delay_ms else ""),
            _one("farblock bench", server, bench, delay_ms=delay_ms),
            _one("--no-extensions", server, plain, delay_ms=delay_ms),
            (job,),
            {job: 1.5},
        )

    def against(peer: Contender, title: str, ours: Contender, goal: float) -> Comparison:
        # Emulation makes every job slow to start, so the lab takes one unless asked for more.
        usual = (jobs.SMALL_READS,) if in_lab() else jobs.STANDARD
        return Comparison(title, ours, peer, usual, {jobs.SMALL_READS: goal})

    bench, host = clients.Bench(options.bench_options), clients.LinuxHost()
    linux = Contender("Linux", tuple(Stack(servers.Nvmet(mode), host) for mode in (True, False)))
    return {
        "rdma-target": against(
            linux, "Targets under Linux's host, RDMA", _one("farblock serve", target(), host), 1
        ),
        "rdma-stack": against(
            linux, "Host and target together, RDMA", _one("farblock bench", target(), bench), 1.3
        ),
        "rdma-mount": against(
            NBD,
            "fio through a FUSE mount, RDMA against NBD's TCP",
            _one("farblock mount", target(), clients.Mount(options.mount_options)),
            4,
        ),
        "one-sided": extension("One-sided reads, RDMA", target("--one-sided read"), jobs.LONE_READ),
        "packed": extension("Packed writes and completion bundles, RDMA", target(), jobs.SMALL_WRITES),
        "slots": extension(
            "Write slots, RDMA", target("--backend uring"), jobs.LONE_LARGE_WRITE, int(in_lab())
        ),
    }
