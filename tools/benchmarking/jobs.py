"""The patterns of I/O that are measured."""

from dataclasses import dataclass

READ_PERCENT = 70
"""The share of reads in a mixed job."""


@dataclass(frozen=True)
class Job:
    """One pattern, from one thread. `rw` is spelled as in fio."""

    rw: str
    kib: int
    depth: int

    @property
    def name(self) -> str:
        return f"{self.rw}-{self.kib}k-{self.depth}"

    @property
    def title(self) -> str:
        kind = {
            "randread": "random read",
            "randwrite": "random write",
            "randrw": f"{READ_PERCENT}/{100 - READ_PERCENT} mix",
        }.get(self.rw, self.rw)
        return f"{self.kib} KiB {kind}, depth {self.depth}"


LONE_READ = Job("randread", 4, 1)
SMALL_READS = Job("randread", 4, 32)
SMALL_WRITES = Job("randwrite", 4, 32)
SMALL_MIX = Job("randrw", 4, 32)
LARGE_READS = Job("read", 128, 8)
LARGE_WRITES = Job("write", 128, 8)
LONE_LARGE_WRITE = Job("write", 128, 1)

STANDARD = (LONE_READ, SMALL_READS, SMALL_WRITES, SMALL_MIX, LARGE_READS, LARGE_WRITES)
BY_NAME = {job.name: job for job in (*STANDARD, LONE_LARGE_WRITE)}
