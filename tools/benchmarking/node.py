"""A target that serves a pool, the file system under it, and hosts that load its volumes."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .jobs import Job
from .loads import FarblockBench
from .machine import PATIENCE, Process
from .rig import HOST_NQN, Rig
from .rounds import Report
from .servers import next_port

HOSTS = (HOST_NQN, f"{HOST_NQN[:-1]}2")

XFS = "The pool is on XFS with reflinks, on a loop device with direct I/O over a file on the disk."


@dataclass(frozen=True)
class Xfs:
    rig: Rig
    device: str
    folder: str

    def remount(self) -> None:
        """Drops all that the kernel has cached of it."""
        self.rig.target.run(f"umount {self.folder}; mount {self.device} {self.folder}")


@contextmanager
def xfs(rig: Rig) -> Iterator[Xfs]:
    """An empty file system of 1 TiB. Only what is written to it takes space."""
    with rig.target.folder(rig.options.disk_dir) as parent:
        file, folder = f"{parent}/xfs.img", f"{parent}/xfs"
        rig.target.run(f"truncate -s 1T {file}; mkfs.xfs -q -l size=128m {file}; mkdir {folder}")
        device = rig.target.run(f"losetup --find --show --direct-io=on {file}").strip()
        with rig.target.setting(
            f"mount {device} {folder}", f"umount {folder}; losetup --detach {device}"
        ):
            yield Xfs(rig, device, folder)


@dataclass(frozen=True)
class Node:
    rig: Rig
    port: int

    @property
    def control(self) -> str:
        return f"--control {self.rig.target_scratch}/control{self.port}"

    def run(self, words: str) -> str:
        """Runs one of the commands that manage a target."""
        return self.rig.target.run(f"{self.rig.target_farblock} {words} {self.control}")

    def ask(self, words: str) -> Report:
        return dict(json.loads(self.run(f"{words} --json")))

    def connection(self, volume: str, host: str = HOST_NQN) -> str:
        return f"'tcp://{self.rig.host}:{self.port}/{volume}' --hostnqn {host}"

    @contextmanager
    def load(self, volume: str, job: Job, seconds: int, host: str = HOST_NQN) -> Iterator[Process]:
        """Starts `farblock bench`, whose `result` is to be taken inside the block."""
        start = f"{self.rig.farblock} bench {self.connection(volume, host)} --numjobs={job.threads}"
        with self.rig.initiator.start(FarblockBench(start).command(job, seconds)) as process:
            yield process

    def bench(self, volume: str, job: Job, seconds: int) -> Report:
        with self.load(volume, job, seconds) as process:
            return result(process)

    def create_written(self, volume: str, size: str, written_mib: int) -> str:
        """Makes a preallocated volume that starts with data, and returns its image's path."""
        created = self.ask(f"volume create {volume} --size {size} --preallocate")
        image = str(created["volume"]["path"])
        self.rig.target.run(
            f"dd if={self.rig.image('memory')} of={image} bs=1M count={written_mib}"
            " oflag=direct conv=notrunc,fsync"
        )
        return image


def result(load: Process) -> Report:
    """Waits for a load to end, and returns its report."""
    if not load.exits_within(PATIENCE) or load.child.returncode:
        raise load.failure("failed")
    output = f"\n{load.output()}"
    return dict(json.JSONDecoder().raw_decode(output, output.index("\n{") + 1)[0])


@contextmanager
def serve(rig: Rig, folder: str) -> Iterator[Node]:
    """Serves the pool in a folder with two threads, to both of the `HOSTS`."""
    node = Node(rig, next_port())
    allowed = " ".join(f"--allow-host {host}" for host in HOSTS)
    with rig.target.start(
        f"{rig.target_farblock} serve --pool {folder}/pool --listen 'tcp://{rig.host}:{node.port}'"
        f" --threads 2 {allowed} {node.control}"
    ) as process:
        # The start is timed, and `wait_until` looks too seldom for that.
        deadline = time.monotonic() + PATIENCE
        while f":{node.port}" not in process.output():
            if process.exits_within(0.005) or time.monotonic() > deadline:
                raise process.failure("did not get ready")
        yield node
