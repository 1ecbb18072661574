"""Runs commands on this machine or, through ssh, on another."""

import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

PATIENCE = 120
"""Seconds after which a step that is not a measurement counts as hung."""


class Failure(Exception):
    """The benchmark cannot go on, for a reason that the user can read."""


@dataclass
class Process:
    """A command running in the background. Its `pid` is one of its own machine's."""

    machine: "Machine"
    command: str
    pid: int
    child: subprocess.Popen[bytes]
    log: IO[bytes]

    def output(self) -> str:
        """What it has printed so far, on both streams."""
        return Path(self.log.name).read_text(errors="replace").partition("\n")[2]

    def exits_within(self, seconds: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self.child.wait(seconds)
        return self.child.returncode is not None

    def failure(self, what: str) -> Failure:
        return Failure(f"`{self.command}` {what}:\n{self.output()[-2000:]}")

    def wait_until(self, ready: Callable[[], object]) -> None:
        """Waits for it to get ready, and fails if it exits instead."""
        deadline = time.monotonic() + PATIENCE
        while not ready():
            if self.exits_within(0.05) and not ready():
                raise self.failure("ended early")
            if time.monotonic() > deadline:
                raise self.failure("did not get ready")

    def stop(self) -> None:
        for signal in ("TERM", "KILL"):
            if self.child.poll() is None:
                self.machine.succeeds(f"kill -{signal} {self.pid}")
                self.exits_within(20)


@dataclass(frozen=True)
class Machine:
    """Where shell commands run."""

    shell: tuple[str, ...] = ("sh", "-c")

    @property
    def is_local(self) -> bool:
        return self == Machine()

    def _words(self, script: str) -> list[str]:
        return [*self.shell, f"set -e; PATH=$PATH:/usr/sbin:/sbin; {script}"]

    def run(self, script: str, stdin: bytes = b"", patience: int = PATIENCE) -> str:
        """Runs a script that must succeed, and returns what it printed."""
        try:
            done = subprocess.run(
                self._words(script), input=stdin, capture_output=True, timeout=patience, check=False
            )
        except subprocess.TimeoutExpired:
            raise Failure(f"`{script}` did not finish in {patience} s") from None
        if done.returncode:
            raise Failure(f"`{script}` failed: {done.stderr.decode(errors='replace').strip()}")
        return done.stdout.decode(errors="replace")

    def succeeds(self, script: str) -> bool:
        try:
            self.run(script)
        except Failure:
            return False
        return True

    def read(self, path: str) -> str:
        return Path(path).read_text() if self.is_local else self.run(f"cat {shlex.quote(path)}")

    def write(self, path: str, content: bytes) -> None:
        self.run(f"cat >{shlex.quote(path)}", stdin=content)

    @contextmanager
    def start(self, command: str) -> Iterator[Process]:
        """Runs one command until the block ends."""
        with tempfile.NamedTemporaryFile(prefix="farblock-benchmark.") as log:
            # In a session of its own, Ctrl-C leaves it for us to end in the right order.
            child = subprocess.Popen(
                self._words(f"echo $$; exec {command}"),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            process = Process(self, command, child.pid, child, log)
            try:
                if not self.is_local:
                    process.wait_until(lambda: "\n" in Path(log.name).read_text())
                    process.pid = int(Path(log.name).read_text().partition("\n")[0])
                yield process
            finally:
                process.stop()

    @contextmanager
    def folder(self, parent: str) -> Iterator[str]:
        """A new folder, removed when the block ends."""
        path = self.run(f"mktemp -d {shlex.quote(parent)}/farblock-benchmark.XXXXXX").strip()
        try:
            if shlex.quote(path) != path:
                raise Failure(f"{parent} has characters that a shell treats specially")
            yield path
        finally:
            self.succeeds(f"rm -rf --one-file-system {shlex.quote(path)}")

    @contextmanager
    def setting(self, do: str, undo: str) -> Iterator[None]:
        """Runs `do` now, and as much of `undo` as works when the block ends."""
        try:
            self.run(do)
            yield
        finally:
            self.succeeds(f"set +e; {undo}")
