"""Who is at the other end of a pipe, as Linux's /proc tells it."""

from __future__ import annotations

import glob
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def is_fed_by_a_pipeline(descriptor: int) -> bool:
    """Whether it is written to by another command, and not by a program that started us."""
    writers = set(_writers(f"pipe:[{os.fstat(descriptor).st_ino}]"))
    return bool(writers) and writers.isdisjoint(_our_line())


def _writers(pipe: str) -> Iterator[int]:
    for link in glob.iglob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):  # It has been closed since.
            if os.readlink(link) == pipe and os.lstat(link).st_mode & stat.S_IWUSR:
                yield int(link.split("/")[2])


def _our_line() -> Iterator[int]:
    """This process, its parent, and so on up."""
    process = os.getpid()
    with suppress(OSError):
        while process:
            yield process
            process = int(Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[1])
