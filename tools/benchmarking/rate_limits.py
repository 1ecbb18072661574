"""How closely a volume's limits hold, what they cost, and what they do for a neighbour."""

from contextlib import ExitStack
from typing import NamedTuple

from . import jobs, node
from .figures import figure, interleaved, section
from .jobs import Job
from .rig import Rig
from .rounds import Report

ACCURACY_SECONDS = 4
NOISE = Job("write", 128, 32)
NOISE_LIMIT = "50M"


class Limit(NamedTuple):
    rate: int
    unit: str
    job: Job

    @property
    def options(self) -> str:
        if self.unit == "IOPS":
            return f"--max-iops {self.rate} --max-bandwidth none"
        return f"--max-iops none --max-bandwidth {self.rate}M"

    def __str__(self) -> str:
        return f"{self.rate:,} {self.unit}: {self.job.title}"


LIMITS = (
    Limit(1000, "IOPS", jobs.SMALL_READS),
    Limit(50_000, "IOPS", jobs.SMALL_WRITES),
    Limit(20, "MiB/s", jobs.LARGE_WRITES),
    Limit(500, "MiB/s", jobs.LARGE_READS),
)


def _accuracy(rig: Rig, target: node.Node) -> Report:
    def percent_delivered(limit: Limit) -> float:
        target.run(f"volume set shared {limit.options}")
        with ExitStack() as running:
            loads = [
                running.enter_context(target.load("shared", limit.job, ACCURACY_SECONDS, host))
                for host in node.HOSTS
            ]
            reports = list(map(node.result, loads))
        iops: float = sum(one["ios"] for one in reports) / max(one["seconds"] for one in reports)
        return 100 * (iops if limit.unit == "IOPS" else iops * limit.job.kib / 1024) / limit.rate

    return section(
        "Rate limits: delivered over set, TCP",
        [
            figure(str(limit), samples, "%", digits=1, floor=95, limit=105)
            for limit, samples in interleaved(rig, LIMITS, percent_delivered).items()
        ],
        f"Two hosts each run the job for {ACCURACY_SECONDS} s with `farblock bench`, on one volume"
        " on tmpfs. The target has two threads. The opening burst is counted.",
    )


def _cost(rig: Rig, target: node.Node) -> Report:
    cases = {
        "No limit": "--max-iops none --max-bandwidth none",
        "Limits too high to bite": "--max-iops 100000000 --max-bandwidth 1000G",
    }

    def thousands_of_iops(case: str) -> float:
        target.run(f"volume set shared {cases[case]}")
        return float(target.bench("shared", jobs.SMALL_READS, rig.options.seconds)["iops"]) / 1000

    runs = interleaved(rig, list(cases), thousands_of_iops)
    return section(
        "Rate limits: their cost, in thousands of IOPS, TCP",
        [figure(case, samples, "") for case, samples in runs.items()],
        f"`farblock bench` on a volume on tmpfs: {jobs.SMALL_READS.title}.",
    )


def _tenants(rig: Rig, target: node.Node) -> Report:
    cases = {
        "Alone": None,
        "Beside a noisy tenant": "none",
        f"With `--max-bandwidth {NOISE_LIMIT}` on the noisy one": NOISE_LIMIT,
    }
    for volume in ("quiet", "noisy"):
        target.create_written(volume, "1G", written_mib=1024)

    def p99_us(case: str) -> float:
        with ExitStack() as running:
            if cases[case]:
                target.run(f"volume set noisy --max-bandwidth {cases[case]}")
                noise = running.enter_context(
                    target.load("noisy", NOISE, rig.options.seconds + 1, node.HOSTS[1])
                )
                noise.exits_within(0.5)
            quiet = target.bench("quiet", jobs.LONE_READ, rig.options.seconds)
            if cases[case]:
                node.result(noise)
        return float(quiet["latency_us"]["p99"])

    runs = interleaved(rig, list(cases), p99_us)
    return section(
        "Rate limits: a quiet tenant's p99, TCP",
        [figure(case, samples, "µs") for case, samples in runs.items()],
        node.XFS,
        "Each tenant runs `farblock bench` on a volume of its own: the quiet one"
        f" ({jobs.LONE_READ.title}) and the noisy one ({NOISE.title}).",
    )


def measure(rig: Rig) -> list[Report]:
    with rig.target.folder("/dev/shm") as folder, node.serve(rig, folder) as target:
        target.run("volume create shared --size 1G --preallocate --shared")
        # The target has yet to touch its mapping of the image.
        target.bench("shared", jobs.LARGE_WRITES, 2)
        sections = [_accuracy(rig, target), _cost(rig, target)]
    with node.xfs(rig) as store, node.serve(rig, store.folder) as target:
        return [*sections, _tenants(rig, target)]
