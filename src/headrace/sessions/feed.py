"""One reader of a session for all its viewers in this process, wherever the session runs."""

from __future__ import annotations

import asyncio
from bisect import bisect_right
from collections.abc import Awaitable, Callable
from contextlib import suppress
from operator import attrgetter
from typing import Any

from ..core.store import SessionInfo, Store
from ..core.tasks import Signal, stop
from ..exceptions import StoreError
from ..messages import payloads as p
from .events import SessionEvent
from .recorder import Recorder
from .stored import read_page

TAIL = 128
SHARED_BATCHES = 8
# A viewer that stalls holds on to its batch, so one has only so many of the events that can be huge.
LARGE_IN_A_BATCH = 4
_LARGE = frozenset([p.UserMessageData, p.AssistantMessageData, p.ToolExecutionCompleteData])
_cursor = attrgetter("cursor")


class Batch:
    """Events that travel together."""

    __slots__ = ("cursor", "events", "forms")

    def __init__(self, events: list[SessionEvent], cursor: int | None = None) -> None:
        self.events = events
        self.cursor = cursor or events[-1].cursor
        self.forms: dict[object, Any] = {}
        """Each encoding of them is made once, however many viewers take it."""


class Feed:
    """Viewers that keep up share its batches. The rest read from the store, so none holds a run back."""

    def __init__(
        self,
        store: Store,
        info: SessionInfo,
        when_quiet: Callable[[str], Awaitable[None]] | None = None,
        *,
        follows_store: bool = True,
    ) -> None:
        """Unless it `follows_store`, it ends with its recorder. `when_quiet` hears that nothing is new."""
        self.viewers = 0
        self.ended = False
        self._follows_store = follows_store
        self._store = store
        self._info = info
        self._when_quiet = when_quiet
        self._recorder: Recorder | None = None
        self._tail: list[SessionEvent] = []
        self._before_tail = self._cursor = info.cursor
        self._shared: dict[int, Batch] = {}
        """The latest batches, each by the cursor that it follows."""
        self._grown = Signal()
        self._follower: asyncio.Task[None] | None = None

    def attach(self, recorder: Recorder) -> None:
        """The session is open in this process, so its events come from memory."""
        if self._follower:
            self._follower.cancel()
        self._recorder, self._tail = recorder, []
        self._before_tail = self._cursor = recorder.published_cursor
        recorder.viewers.append(self.take)
        if recorder.ended:
            self.take(None)
        self._grown.wake()

    def take(self, events: list[SessionEvent] | None) -> None:
        """New events, or None when the recorder has closed."""
        if events is None:
            self._recorder, self.ended = None, self.ended or not self._follows_store
        else:
            tail = self._tail
            if len(tail) > 2 * TAIL:
                self._before_tail = tail[-TAIL - 1].cursor
                del tail[:-TAIL]
            tail += events
            self._cursor = events[-1].cursor
        self._grown.wake()

    async def read(self, after: int) -> Batch | None:
        """What follows the cursor, once there is anything, or None at the end. Deltas may come merged."""
        while True:
            if batch := self._shared.get(after):
                return batch
            if after < (known := self._cursor):
                if not self._in_tail(after):
                    if events := await self._read_store(after):
                        return Batch(events)
                    if known != self._cursor:
                        continue
                if events := self._tail[bisect_right(self._tail, after, key=_cursor) :]:
                    return self._share(after, events)
            if self.ended:
                return None
            if not self._recorder:
                self._follow()
            await self._grown.wait()

    def _in_tail(self, after: int) -> bool:
        """A cursor inside merged deltas, or in a gap, is not."""
        index = bisect_right(self._tail, after, key=_cursor)
        return after == (self._tail[index - 1].cursor if index else self._before_tail)

    async def _read_store(self, after: int) -> list[SessionEvent]:
        await asyncio.sleep(0)  # A long replay must not keep the loop to itself.
        async with self._store:
            if self._recorder:
                with suppress(StoreError):  # The driver reports it.
                    await self._recorder.save()
            return await read_page(self._store, self._info, after)

    def _share(self, after: int, events: list[SessionEvent]) -> Batch:
        if len(events) > LARGE_IN_A_BATCH:
            large = [index for index, event in enumerate(events) if type(event.data) in _LARGE]
            events = events[: large[LARGE_IN_A_BATCH]] if len(large) > LARGE_IN_A_BATCH else events
        self._shared[after] = batch = Batch(events)
        if len(self._shared) > SHARED_BATCHES:
            del self._shared[next(iter(self._shared))]
        return batch

    def _follow(self) -> None:
        if (follower := self._follower) and not follower.done():
            return
        self._follower = None
        if follower and not follower.cancelled():
            follower.result()  # The store's error ends a viewer's stream.
        self._follower = asyncio.create_task(self._follow_store())
        self._follower.add_done_callback(self._grown.wake)

    async def _follow_store(self) -> None:
        store, session_id = self._store, self._info.session_id
        while True:
            if events := await read_page(store, self._info, self._cursor):
                if len(events) > LARGE_IN_A_BATCH:
                    self._before_tail, self._tail = self._cursor, []
                self.take(events)
            elif self._when_quiet:
                await self._when_quiet(session_id)
            await store.wait(session_id, self._cursor)

    async def close(self) -> None:
        self.ended = True
        if self._recorder:
            self._recorder.viewers.remove(self.take)
        self.take(None)
        await stop([self._follower] if self._follower else [])
