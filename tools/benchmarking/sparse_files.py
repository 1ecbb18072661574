"""Makes and compares files that are too large to read whole."""

import errno
import os
from collections.abc import Iterator

MIB = 1 << 20


def scatter(path: str, size: int, data_mib: int) -> None:
    """Makes a file of holes, with random pieces of 1 MiB at even distances."""
    with open(path, "wb", buffering=0) as file:
        file.truncate(size)
        for offset in range(0, size, size // data_mib):
            os.pwrite(file.fileno(), os.urandom(MIB), offset)
        os.fsync(file.fileno())


def _data_offsets(descriptor: int) -> Iterator[int]:
    """Offsets from which reads of 1 MiB cover all but the holes."""
    offset = 0
    try:
        while True:
            offset = os.lseek(descriptor, offset, os.SEEK_DATA)
            yield offset
            offset += MIB
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise


def are_equal(first: str, second: str) -> bool:
    with open(first, "rb") as one, open(second, "rb") as other:
        both = one.fileno(), other.fileno()
        offsets = sorted({offset for file in both for offset in _data_offsets(file)})
        return os.path.getsize(first) == os.path.getsize(second) and all(
            os.pread(both[0], MIB, offset) == os.pread(both[1], MIB, offset) for offset in offsets
        )
