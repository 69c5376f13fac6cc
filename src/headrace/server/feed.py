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
        self._pump = asyncio.create_task(self._follow())

    async def read(self, after: int) -> Batch | None:
        """What follows the cursor, once there is anything, or None at the end."""
        while True:
            if batch := self._tail.get(after):
                return batch
            if after < self._cursor and (events := await self._catch_up(after)):
                return Batch(events)
            if self.ended:
                return None
            await self._grown.wait()

    async def _catch_up(self, after: int) -> list[SessionEvent]:
        while True:
            known = self._cursor
            await asyncio.sleep(0)  # A long replay must not keep the loop to itself.
            session = self._client.sessions.get(self._info.session_id)
            events = (session and await session.read(after)) or await self._stored(after)
            if events or known == self._cursor:
                return events

    def _stored(self, after: int) -> Awaitable[list[SessionEvent]]:
        return read_page(self._client.store, self._info, after)

    async def _follow(self) -> None:
        client, session_id = self._client, self._info.session_id
        try:
            while True:
                if session := client.sessions.get(session_id):
                    while events := await session.read(self._cursor):
                        self._add(events)
                if events := await self._stored(self._cursor):
                    self._add(events)
                else:
                    await self._recover(session_id)
                if len(events) < PAGE and session_id not in client.sessions:
                    await client.store.wait(session_id, self._cursor)
                else:
                    await asyncio.sleep(0)
        except Exception as error:
            Refusal.of(error)  # Viewers are told when they reconnect.
            self._end()

    def _add(self, events: list[SessionEvent]) -> None:
        self._tail[self._cursor] = batch = Batch(events)
        self._cursor = batch.cursor
        if len(self._tail) > TAIL:
            del self._tail[next(iter(self._tail))]
        self._grown.wake()

    async def look_again(self) -> None:
        """The session has been opened here, so stop waiting for the store."""
        if not self.ended:
            earlier, self._pump = self._pump, asyncio.create_task(self._follow())
            await stop([earlier])

    def _end(self) -> None:
        self.ended = True
        self._grown.wake()

    async def close(self) -> None:
        self._end()
        await stop([self._pump])
