"""One reader of a session for all its viewers on this worker, wherever the session runs."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from ..core.store import SessionInfo
from ..core.tasks import Signal, stop
from ..faces.session import Client, SessionEvent, SessionEventType
from ..faces.session.stored import PAGE, read_page
from .commands import Refusal

TAIL = 8

# A running byte count, which is not stored either. It would double the frames of a reply.
_UNSENT = SessionEventType.ASSISTANT_STREAMING_DELTA


class Batch:
    """Events that travel together. Each form of them is made once, however many viewers take it."""

    __slots__ = ("_array", "_frames", "cursor", "events")

    def __init__(self, events: list[SessionEvent]) -> None:
        self.events = events
        self.cursor = events[-1].cursor
        self._frames: bytes | None = None
        self._array: str | None = None

    def frames(self) -> bytes:
        if self._frames is None:
            self._frames = b"".join(
                [
                    b"id: %d\ndata: %b\n\n" % (e.cursor, e.to_json())
                    for e in self.events
                    if e.type is not _UNSENT
                ]
            )
        return self._frames

    def message(self) -> str:
        if self._array is None:
            events = b",".join([event.to_json() for event in self.events if event.type is not _UNSENT])
            self._array = (b'{"type":"events","events":[%b]}' % events).decode()
        return self._array


class Feed:
    """Viewers that keep up share its batches. The rest read for themselves, and hold nothing back."""

    def __init__(self, client: Client, info: SessionInfo, recover: Callable[[str], Awaitable[None]]) -> None:
        self.viewers = 0
        self.ended = False
        self._client = client
        self._info = info
        self._recover = recover
        self._cursor = info.cursor
        self._tail: dict[int, Batch] = {}
        """The latest batches, each by the cursor that it follows."""
        self._grown = Signal()
        self._follower: asyncio.Task[None] | None = None

    async def read(self, after: int) -> Batch | None:
        """What follows the cursor, once there is anything, or None at the end."""
        sessions, session_id = self._client.sessions, self._info.session_id
        while True:
            if batch := self._tail.get(after):
                return batch
            session, known = sessions.get(session_id), self._cursor
            if after < known:
                await asyncio.sleep(0)  # A long replay must not keep the loop to itself.
            # Read directly: under load, each task between the run and the socket adds a turn of the loop.
            if session and (events := await session.read(after)):
                return self._tail.get(after) or self._share(after, events)
            if after < known and (events := await read_page(self._client.store, self._info, after)):
                return Batch(events)
            if self.ended:
                return None
            if known == self._cursor and sessions.get(session_id) in (None, session):
                self._follower = self._follower or asyncio.create_task(self._follow_store())
                await self._grown.wait()

    def _share(self, after: int, events: list[SessionEvent]) -> Batch:
        batch = Batch(events)
        if batch.cursor >= self._cursor:
            self._tail[after], self._cursor = batch, batch.cursor
            if len(self._tail) > TAIL:
                del self._tail[next(iter(self._tail))]
        return batch

    async def _follow_store(self) -> None:
        store, session_id = self._client.store, self._info.session_id
        try:
            while True:
                if events := await read_page(store, self._info, after := self._cursor):
                    self._share(after, events)
                    self._grown.wake()
                else:
                    await self._recover(session_id)
                await (store.wait(session_id, self._cursor) if len(events) < PAGE else asyncio.sleep(0))
        except Exception as error:
            Refusal.of(error)  # Logs it. Viewers are told when they reconnect.
            self.ended = True
            self._grown.wake()

    async def look_again(self) -> None:
        """The session has been opened here, so stop waiting for the store."""
        follower, self._follower = self._follower, None
        self._grown.wake()
        await stop([follower] if follower else [])

    async def close(self) -> None:
        self.ended = True
        await self.look_again()
