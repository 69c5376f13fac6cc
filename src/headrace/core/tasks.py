"""Waiting for tasks and callbacks, so that none outlives its owner."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext, suppress
from functools import cache
from typing import Any, TypeVar

from .exits import not_exiting

T = TypeVar("T")


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """A pool for each process, since a forked child inherits the pool but not its threads."""
    # asyncio's own pool has as few as five threads and also resolves host names: slow tools would fill it.
    return ThreadPoolExecutor(max_workers=256, thread_name_prefix="headrace")


class Signal:
    """Wakes everyone who waits at the moment. Unlike `asyncio.Event`, it keeps no state."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: list[asyncio.Future[None]] = []

    def wait(self) -> asyncio.Future[None]:
        waiters = self._waiters
        while waiters and waiters[-1].cancelled():
            waiters.pop()
        waiters.append(waiter := asyncio.get_running_loop().create_future())
        return waiter

    def wake(self, _: object = None) -> None:
        if waiters := self._waiters:
            self._waiters = []
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)


class Pause:
    """A wait that another task can cut short."""

    def __init__(self) -> None:
        self.lasting: asyncio.Timeout | None = None

    @asynccontextmanager
    async def until_ended(self) -> AsyncIterator[None]:
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as self.lasting:
                    yield
        finally:
            self.lasting = None

    def end(self) -> None:
        if self.lasting and not self.lasting.expired():
            self.lasting.reschedule(0)


def _anyio_shield() -> AbstractContextManager[object]:
    """A cancelled anyio scope cancels its task again on every turn of the loop, which would spin a core."""
    anyio = sys.modules.get("anyio")
    return anyio.CancelScope(shield=True) if anyio else nullcontext()


async def _outwait(is_done: Callable[[], bool], ended: Signal) -> asyncio.CancelledError | None:
    """Wait in spite of being cancelled, and return that cancellation."""
    cancellation = None
    while not is_done():
        try:
            with _anyio_shield() if cancellation else nullcontext():
                await ended.wait()
        except asyncio.CancelledError as error:
            cancellation = cancellation or error
    return cancellation


async def join(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Wait until the tasks have ended, however they end. Our own cancellation waits as well."""
    cancellation, ended = None, Signal()
    for task in tasks:
        if not task.done():
            task.add_done_callback(ended.wake)
            latest = await _outwait(task.done, ended)
            cancellation = cancellation or latest
        if not task.cancelled():
            task.exception()  # Its owner reports it; asyncio need not.
    if cancellation:
        raise cancellation


async def join_thread(work: Future[Any]) -> None:
    """`join`, for work in a thread. It takes a turn of the loop less than one of asyncio's futures would."""
    loop, ended = asyncio.get_running_loop(), Signal()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(ended.wake)

    work.add_done_callback(wake)
    if cancellation := await _outwait(work.done, ended):
        raise cancellation


async def to_the_end(work: Coroutine[Any, Any, T]) -> T:
    """Await work that must not be left half done. Our own cancellation is raised once it is over."""
    await join([task := asyncio.create_task(work)])
    return task.result()


async def stop(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Cancel the tasks, and wait until they have cleaned up."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await join(tasks)


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


async def resolved(value: T | Awaitable[T]) -> T:
    """The result of a callback that may be sync or async."""
    return await value if inspect.isawaitable(value) else value


async def in_thread(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    def call() -> T:
        try:
            return function(*args, **kwargs)
        except StopIteration as error:  # A future cannot carry it, and would never finish.
            raise RuntimeError(f"{function!r} raised StopIteration") from error

    threads, context = _threads(os.getpid()), contextvars.copy_context()
    return await asyncio.get_running_loop().run_in_executor(threads, context.run, call)


async def without_blocking(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function: an async one here, a sync one in a thread."""
    with not_exiting():
        if inspect.iscoroutinefunction(function):
            return await function(*args, **kwargs)
        return await resolved(await in_thread(function, *args, **kwargs))
