"""One reader of a session for all its viewers in this process, wherever the session runs."""

from __future__ import annotations

import asyncio
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from ..core.store import SessionInfo, not_found
from ..core.tasks import Pause, Signal
from ..exceptions import SessionNotFound, StoreError
from ..messages import payloads as p
from .events import SessionEvent
from .stored import current_info, read_page

if TYPE_CHECKING:
    from .host import Host

TAIL = 128
SHARED_BATCHES = 8
# Viewers that join together need the same few stored events. A long page is not worth its memory.
SHORT_PAGE = 16
# A viewer that stalls holds on to its batch, so one has only so many of the events that can be huge.
LARGE_IN_A_BATCH = 4
_LARGE = frozenset([p.UserMessageData, p.AssistantMessageData, p.ToolExecutionCompleteData])
_cursor = attrgetter("cursor")


class Batch:
    """Events that travel together."""

    __slots__ = ("cursor", "events", "forms")

    def __init__(self, events: list[SessionEvent]) -> None:
        self.events = events
        self.cursor = events[-1].cursor
        self.forms: dict[object, Any] = {}
        """Each encoding of them is made once, however many viewers take it."""


class Feed:
    """Viewers that keep up share its batches. The rest read from the store, so none holds a run back.

    It has no task, and lasts as long as a viewer refers to it.
    """

    def __init__(self, host: Host, info: SessionInfo) -> None:
        self._host = host
        self._info = info
        self._tail: list[SessionEvent] = []
        self._before_tail = self._cursor = 0
        self._shared: dict[int, Batch] = {}
        """The latest batches, each by the cursor that it follows."""
        self._grown = Signal()
        self._polling = Pause()
        self._just_polled = self._deleted = False

    def skip_to(self, cursor: int) -> None:
        """The events up to this cursor are to be had from the store."""
        if cursor > self._cursor:
            self._tail, self._before_tail, self._cursor = [], cursor, cursor

    def take(self, after: int, events: list[SessionEvent]) -> None:
        if after != self._cursor:
            self._tail, self._before_tail = [], after
        elif len(self._tail) > 2 * TAIL:
            self._tail, self._before_tail = self._tail[-TAIL:], self._tail[-TAIL - 1].cursor
        self._tail += events
        self._cursor = events[-1].cursor
        self.wake()

    def wake(self) -> None:
        self._polling.end()
        self._grown.wake()

    async def read(self, after: int, ended: Callable[[], bool] = lambda: False) -> Batch | None:
        """What follows the cursor, once there is anything, or None once `ended`. Deltas may come merged."""
        while not (batch := self._shared.get(after)):
            if after < (known := self._cursor):
                if not self._in_tail(after) and (events := await self._read_store(after)):
                    return self._share(after, events) if len(events) <= SHORT_PAGE else Batch(events)
                if known != self._cursor:
                    continue
                if events := self._tail[bisect_right(self._tail, after, key=_cursor) :]:
                    return self._share(after, events)
            if ended():
                return None
            if self._deleted:
                raise not_found(self._info.session_id)
            fed = self._polling.lasting or self._host.live(self._info)
            await (self._grown.wait() if fed else self._poll())
        return batch

    def _in_tail(self, after: int) -> bool:
        """A cursor inside merged deltas, or in a gap, is not."""
        index = bisect_right(self._tail, after, key=_cursor)
        return after == (self._tail[index - 1].cursor if index else self._before_tail)

    async def _read_store(self, after: int) -> list[SessionEvent]:
        await asyncio.sleep(0)  # A long replay must not keep the loop to itself.
        async with self._host.store as store:
            if live := self._host.live(self._info):
                with suppress(StoreError):  # The driver reports it.
                    await live.driver.recorder.save()
            return await read_page(store, self._info, after)

    def _share(self, after: int, events: list[SessionEvent]) -> Batch:
        if len(events) > LARGE_IN_A_BATCH:
            large = [index for index, event in enumerate(events) if type(event.data) in _LARGE]
            events = events[: large[LARGE_IN_A_BATCH]] if len(large) > LARGE_IN_A_BATCH else events
        self._shared[after] = batch = Batch(events)
        if len(self._shared) > SHARED_BATCHES:
            del self._shared[next(iter(self._shared))]
        return batch

    async def _poll(self) -> None:
        """One waiting viewer reads the store for all. If it leaves, the next one does."""
        store, info, after = self._host.store, self._info, self._cursor
        just_polled, self._just_polled = self._just_polled, False
        try:
            async with self._polling.until_ended():
                if just_polled:  # The next events need time to gather.
                    await store.wait(info.session_id, after)
                while not (events := await read_page(store, info, after)):
                    await self._host.notice_silence(await current_info(store, info))
                    await store.wait(info.session_id, after)
                if after == self._cursor:
                    if len(events) > LARGE_IN_A_BATCH:
                        self._tail, self._before_tail = [], after
                    self.take(after, events)
                    self._just_polled = True
        except SessionNotFound:
            self._deleted = True
        finally:
            self._grown.wake()
