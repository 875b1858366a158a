"""Serves a folder read-only through FUSE, with a delay on every read, as a network would add.

It needs libfuse and the package mfusepy. Each read's size goes to standard output, a line each.
"""

import argparse
import os
import time
from pathlib import Path
from typing import Any

import mfusepy

ENDED_BY_SIGNAL = 8
STATUS_FIELDS = ("st_mode", "st_size", "st_nlink", "st_uid", "st_gid")


class SlowFolder(mfusepy.Operations):  # type: ignore[misc]
    use_ns = True

    def __init__(self, folder: Path, seconds: float) -> None:
        self.folder, self.seconds = folder, seconds

    def getattr(self, path: str, _: int | None = None) -> dict[str, int]:
        status = (self.folder / path.lstrip("/")).stat()
        return {field: getattr(status, field) for field in STATUS_FIELDS}

    def readdir(self, path: str, _: int) -> list[str]:
        return [".", "..", *(entry.name for entry in (self.folder / path.lstrip("/")).iterdir())]

    def open(self, path: str, _: Any) -> int:
        return os.open(self.folder / path.lstrip("/"), os.O_RDONLY)

    def release(self, _: str, descriptor: int) -> int:
        os.close(descriptor)
        return 0

    def read(self, _: str, size: int, offset: int, descriptor: int) -> bytes:
        time.sleep(self.seconds)
        os.write(1, b"%d\n" % size)
        return os.pread(descriptor, size, offset)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("mount_point")
    parser.add_argument("seconds", type=float)
    arguments = parser.parse_args()
    served = SlowFolder(arguments.folder.resolve(), arguments.seconds)
    try:
        mfusepy.FUSE(served, arguments.mount_point, foreground=True, ro=True, kernel_cache=True)
    except RuntimeError as failure:
        if failure.args != (ENDED_BY_SIGNAL,):
            raise


if __name__ == "__main__":
    main()
