"""Ends everything that a command started, and waits until it is gone. This blocks, so it is for a thread."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# Seconds for processes to tidy up, and then for killed ones to go.
GRACE_TO_EXIT = 0.25
GRACE_TO_VANISH = 3.0

_PR_SET_CHILD_SUBREAPER = 36
_adopting = threading.Lock()
_adopters = 0


def end_processes(leader: subprocess.Popen[bytes]) -> bool:
    """`leader` began a session. Returns whether anything in that was left."""
    if not (groups := _groups(leader.pid)):
        return False
    with _adopting_orphans():
        for number, grace in ((signal.SIGTERM, GRACE_TO_EXIT), (signal.SIGKILL, GRACE_TO_VANISH)):
            deadline = time.monotonic() + grace
            groups = [group for group in groups if _send(group, number)]
            while groups and time.monotonic() < deadline:
                time.sleep(0.002)
                if leader.poll() is not None:  # Its own status is for `Popen` to collect.
                    groups = [group for group in groups if _reap(group)]
            groups = _groups(leader.pid)
    return True


def _groups(session: int) -> list[int]:
    """A program such as `timeout` moves to a group of its own. Only Linux lets us find those."""
    groups = {session}
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with suppress(OSError):
            if os.getsid(int(name)) == session:
                groups.add(os.getpgid(int(name)))
    return [group for group in groups if _send(group, 0)]


def _send(group: int, number: int) -> bool:
    """Whether anyone was there to get the signal."""
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _reap(group: int) -> bool:
    """Whether anyone is left."""
    with suppress(ChildProcessError):
        while os.waitpid(-group, os.WNOHANG)[0]:
            pass
    return _send(group, 0)


@contextmanager
def _adopting_orphans() -> Iterator[None]:
    """Orphans go to process 1, which in a container may reap them late or never. For now, we take them."""
    _count_adopters(+1)
    try:
        yield
    finally:
        _count_adopters(-1)


def _count_adopters(change: int) -> None:
    global _adopters
    if sys.platform == "linux":
        import ctypes

        with _adopting:
            _adopters += change
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(_adopters > 0), 0, 0, 0)
