"""Runs a process whose job is to hold thousands of streams open."""

from __future__ import annotations

import asyncio
import gc
import selectors
import sys
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

TURNS_FOR_EACH_POLL = 5


class _Selector(selectors.DefaultSelector):
    """Lets what one poll brought reach the viewers before the next poll brings more.

    A delta passes through three tasks, a turn of the loop each. If every turn also read every socket, it
    would wait behind all the other streams three times.
    """

    _turns = 0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self._turns = (self._turns + 1) % TURNS_FOR_EACH_POLL if timeout == 0 else 0
        return [] if self._turns else super().select(timeout)


def run(main: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, for a server. It also changes the garbage collector and the limit on open files."""
    # By default, the futures that streams wait on set off full collections, and each stalls every viewer.
    gc.freeze()
    gc.set_threshold(50_000)
    if sys.platform == "win32":
        return asyncio.run(main)
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = max(soft, 65536) if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(_Selector())) as runner:
        return runner.run(main)
