"""The command line."""

import argparse
import ipaddress
import os
import re
from dataclasses import dataclass
from pathlib import Path

from .jobs import BY_NAME

CHECKOUT = Path(__file__).resolve().parents[2]
BUILD = CHECKOUT / os.environ.get("CARGO_TARGET_DIR", "build")

NEED_SPDK = ("target-disk", "target", "target-tls", "initiator")
OVER_TCP = ("mount", "cache", "ceiling", "disk", "threads", *NEED_SPDK, "tls", "footprint")
ATTACH = ("attach-loop", "attach-nvme")
OVER_RDMA = ("rdma-target", "rdma-stack", "rdma-mount", "one-sided", "packed", "slots", *ATTACH)
NEED_ROOT = ("pool", "snapshot", "limits")
ON_A_NODE = (*NEED_ROOT, "copy", "ceph")
ON_THE_LATEST = ("fuse-uring", "ktls", "attach-zero-copy")
GROUPS = {"tcp": OVER_TCP, "node": ON_A_NODE, "rdma": OVER_RDMA, "latest": ON_THE_LATEST}

DESCRIPTION = """\
Runs farblock and its peers in turn, on one image and the same cores, and writes a table,
JSON and a chart. Without a name, every comparison runs, which takes about an hour.

  mount         fio through our mount, against nbdfuse and nbdkit
  cache         the same with --cache, for fio's default job
  ceiling       our mount, against a FUSE file system that does nothing
  disk          the same with the image on a disk, against fio on the bare file
  threads       our mount with more threads and jobs, up to the cores, against one thread
  target-disk   our target against SPDK's, on a disk, under spdk_nvme_perf (needs --spdk)
  target        the same in memory, against SPDK's RAM disk (needs --spdk)
  target-tls    the same with TLS, under farblock bench (needs --spdk)
  initiator     farblock bench against spdk_nvme_perf, on our target (needs --spdk)
  tls           farblock bench on our target with TLS, against plain TCP
  footprint     processor time when idle, and memory when busy
  tcp           all of the above

  pool          starting and listing 1,000 volumes with 10 snapshots each (needs root)
  snapshot      the pause that hosts see at a snapshot (needs root)
  limits        how rate limits hold, their cost, and a quiet tenant's latency (needs root)
  copy          farblock copy against nbdcopy and nbdkit, and on a sparse image
  ceph          a gateway against fio's rbd engine, its memory, and the pause at its loss
  node          these five, which take neither --target-host nor --baseline

  rdma-target   our target against Linux's nvmet, both under Linux's host
  rdma-stack    farblock bench on our target, against Linux's host on nvmet
  rdma-mount    fio through our mount, against nbdfuse and nbdkit
  one-sided     one-sided reads, against --no-extensions
  packed        packed writes and completion bundles, against --no-extensions
  slots         write slots, against --no-extensions
  attach-loop   fio on farblock attach, against a loop device on our mount
  attach-nvme   the same against Linux's host, on our target
  rdma          these eight; without --address they run in tools/lab

  fuse-uring    our mount by io_uring, against our mount by /dev/fuse; unless this
                kernel has that switched on, it runs in tools/lab on the latest
  ktls          our target with the kernel's TLS, against OpenSSL alone; unless this
                kernel has it loaded, it runs there too
  attach-zero-copy
                farblock attach over TCP, against the same without zero copy; unless
                this is Linux 6.17 or later with ublk loaded, it runs there too
  latest        these three

Between two machines, run it on the initiator, as root on both:

  tools/benchmark --target-host root@storage --address 192.0.2.7
"""


@dataclass
class Options:
    names: list[str]
    jobs: list[str] | None
    rounds: int
    lab_rounds: int
    seconds: int
    no_trial: bool
    build: bool
    binary: Path
    baseline: Path | None
    spdk: Path | None
    output: Path
    render: Path | None
    disk_dir: str
    cores: tuple[int, int] | None
    serve_options: str
    mount_options: str
    bench_options: str
    target_host: str | None
    address: str | None
    source: str | None
    ssh: str

    @property
    def ceiling(self) -> Path:
        return self.binary.parent / "examples/ceiling"


def in_lab() -> bool:
    return "FARBLOCK_LAB" in os.environ


def has_fuse_uring() -> bool:
    setting = Path("/sys/module/fuse/parameters/enable_uring")
    return setting.exists() and setting.read_text().strip() == "Y"


def has_ublk_zero_copy() -> bool:
    version = tuple(int(number) for number in re.findall(r"\d+", os.uname().release)[:2])
    return version >= (6, 17) and Path("/dev/ublk-control").exists()


def has_ktls() -> bool:
    return Path("/proc/net/tls_stat").exists()


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def pair(text: str) -> tuple[int, int]:
    first, second = map(int, text.split(","))
    return first, second


def address(text: str) -> str:
    return str(ipaddress.ip_address(text))


def path(text: str) -> Path:
    return Path(text).resolve()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "tools/benchmark",
        usage="%(prog)s [NAME...] [OPTION...]",
        description=DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", help=argparse.SUPPRESS)
    add(
        "--job",
        dest="jobs",
        action="append",
        choices=BY_NAME,
        metavar="JOB",
        help=f"run this job in place of the usual ones; may be repeated: {', '.join(BY_NAME)}",
    )
    add("--rounds", type=count, default=5, metavar="N", help="default: 5")
    add("--lab-rounds", type=count, default=11, metavar="N", help="the lab is noisier; default: 11")
    add("--seconds", type=count, default=2, metavar="N", help="of each run; default: 2")
    add("--no-trial", action="store_true", help="do not search for each peer's best settings")
    add(
        "--binary",
        type=path,
        metavar="FILE",
        help="a farblock that is already built, with examples/ceiling beside it",
    )
    add(
        "--baseline",
        type=path,
        metavar="FILE",
        help="another build of farblock, which then takes the place of every peer",
    )
    add("--spdk", type=path, metavar="DIR", help="an SPDK that is already built, on each machine")
    add(
        "--output",
        type=path,
        default=BUILD / "benchmark",
        metavar="DIR",
        help="for results.md, results.json and results.svg; default: build/benchmark",
    )
    add("--render", type=path, metavar="JSON", help="measure nothing, and draw these results")
    add(
        "--disk-dir",
        default="/var/tmp",
        metavar="DIR",
        help="for the images on a disk; default: /var/tmp",
    )
    add(
        "--cores",
        type=pair,
        metavar="T,I",
        help="of the target and the initiator, where each gets one; default: the first and last",
    )
    for command in ("serve", "mount", "bench"):
        add(f"--{command}-options", default="", metavar="=TEXT", help=f"for farblock {command}")
    add("--target-host", metavar="HOST", help="run the targets there, through ssh")
    add("--address", type=address, metavar="IP", help="the target's, on its RDMA card")
    add("--source", type=address, metavar="IP", help="the initiator's, on its RDMA card")
    add("--ssh", default="ssh", metavar="COMMAND", help="ssh, with any options")
    return parser


def _obstacle(name: str, given: argparse.Namespace) -> str | None:
    if name in NEED_SPDK and not given.spdk:
        return "needs --spdk DIR"
    if name in ON_A_NODE and (given.target_host or given.baseline):
        return "takes neither --target-host nor --baseline"
    if name in NEED_ROOT and os.geteuid():
        return "needs root, to mount XFS on a loop device"
    return None


def parse() -> Options:
    parser = _parser()
    given = parser.parse_intermixed_args()
    names = []
    for name in given.names or GROUPS:
        if name in GROUPS:
            names += [one for one in GROUPS[name] if not _obstacle(one, given)]
        elif not any(name in group for group in GROUPS.values()):
            parser.error(f"no comparison is called {name}; see --help")
        elif obstacle := _obstacle(name, given):
            parser.error(f"{name} {obstacle}")
        else:
            names.append(name)
    if given.target_host and not given.address:
        parser.error("--target-host needs --address, at which the initiator reaches it")
    if given.baseline and given.target_host:
        parser.error("--baseline works on one machine only")
    if given.baseline:
        # The first one's farblock side is that of `mount`. The others need options of this build.
        left_out = ("ceiling", "cache", "threads", *ON_THE_LATEST, *ATTACH)
        left_out += ("target-tls", "tls")
        names = [name for name in names if name not in left_out]
    given.names, given.build = names, not given.binary
    given.binary = given.binary or BUILD / "release/farblock"
    return Options(**vars(given))
