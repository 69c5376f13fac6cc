"""Keeps a `SystemExit` in users' code, such as argparse's, from ending the whole event loop."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Coroutine
from contextvars import ContextVar
from typing import Any

_in_a_run = ContextVar("in_a_run", default=False)


class not_exiting:
    """Around users' code."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, SystemExit):
            raise RuntimeError(f"Code in the run tried to exit the program, with {error.code!r}") from error


def guard_new_tasks() -> None:
    """The same for the tasks that the current one starts, and theirs. A program's own task factory stays."""
    _in_a_run.set(True)
    if (loop := asyncio.get_running_loop()).get_task_factory() is None:
        loop.set_task_factory(_create_task)


def _create_task(loop: asyncio.AbstractEventLoop, work: Any, /, **options: Any) -> asyncio.Task[Any]:
    if not (_in_a_run.get() and inspect.iscoroutine(work)):
        return asyncio.Task(work, loop=loop, **options)
    guarded: Any = _guarded(work)
    guarded.__qualname__ = work.__qualname__
    task = asyncio.Task(guarded, loop=loop, **options)
    task.add_done_callback(lambda _: work.close())  # One that is cancelled at once never reaches its work.
    return task


async def _guarded(work: Coroutine[Any, Any, Any]) -> Any:
    with not_exiting():
        return await work
