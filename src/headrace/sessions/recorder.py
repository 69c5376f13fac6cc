"""A session's log while it is open: gives events their cursors, and stores them before they are shown."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from ..core.store import SessionInfo, Store
from ..core.tasks import Signal, join, to_the_end
from ..exceptions import StoreError
from ..messages.record import Record
from .events import TYPE_OF, AgentRef, SessionEvent, SessionEventType, uuid_text
from .ledger import SessionRecord
from .stored import id_base, to_entries

MAX_UNSAVED = 8192
# A crash can lose deltas that a viewer has seen. Cursors then jump over more than can be unsaved.
CRASH_GAP = 1_000_000

# Ephemeral for `get_events()`, but recovery and viewers on other servers depend on them.
_URGENT = (
    SessionEventType.ASSISTANT_MESSAGE_START,
    SessionEventType.USER_MESSAGE_QUEUED,
    SessionEventType.ASSISTANT_IDLE,
    SessionEventType.SESSION_IDLE,
)
_RUNNING_COUNT = SessionEventType.ASSISTANT_STREAMING_DELTA


class Recorder:
    """Call `add`, then `save` if it is `due`, then `publish`. Its owner holds the session's claim."""

    def __init__(self, store: Store, info: SessionInfo) -> None:
        self.store = store
        self.found = info
        """The session as it was when it was claimed."""
        self.stored = info
        """As it is in the store."""
        self.info = replace(info, closed=False)
        self.cursor = info.cursor if info.closed else info.cursor + CRASH_GAP
        self.due = False
        """Something must be stored before it is shown."""
        self.failure: StoreError | None = None
        self._base = id_base(info)
        self._last_number = self._base + info.cursor if info.cursor else None
        self._fresh: list[SessionEvent] = []
        self._unsaved: list[SessionEvent] = []
        self._history: list[SessionRecord] = []
        self._writing: asyncio.Task[None] | None = None
        self._written = Signal()
        self._writing_what_is_due = False
        self._timer: asyncio.TimerHandle | None = None
        self.published_cursor = info.cursor

    def add(self, data: Record, agent: AgentRef | None = None) -> SessionEvent:
        kind = TYPE_OF[type(data)]
        self.cursor = cursor = self.cursor + 1
        parent, self._last_number = self._last_number, self._base + cursor
        event = SessionEvent(kind, data, cursor, time.time(), self._last_number, parent)
        if agent:
            event = replace(event, agent_id=agent[0], parent_tool_use_id=agent[1])
        self._fresh.append(event)
        if kind is _RUNNING_COUNT:  # It is shown, and never stored.
            return event
        self._unsaved.append(event)
        if not kind.ephemeral or kind in _URGENT or len(self._unsaved) > MAX_UNSAVED:
            self.due = True
        return event

    def remember(self, record: SessionRecord) -> None:
        self._history.append(record)

    def update(self, **fields: Any) -> None:
        self.info = replace(self.info, **fields)

    def next_id(self) -> str:
        """The id that the next event will have. It also serves to name the message that it begins."""
        return uuid_text(self._base + self.cursor + 1)

    async def save(self) -> None:
        """Store everything so far. After one failure nothing more is written, so there is never a hole."""
        for _ in range(2 if self._writing else 1):  # A write that is under way lacks the latest.
            if writing := self._writing or self._start_writing():
                # Like `asyncio.shield`, but a turn of the loop sooner, and a run waits here twice a round.
                while not writing.done():
                    await self._written.wait()
                writing.result()
        if self.failure:
            raise self.failure

    def _start_writing(self) -> asyncio.Task[None] | None:
        if (self._unsaved or self._history or self.due) and not self.failure:
            self._writing = asyncio.create_task(self._write())
            self._writing.add_done_callback(self._written.wake)  # It may be cancelled before it begins.
        return self._writing

    def save_later(self) -> None:
        """For deltas, which are shown without waiting for it."""
        if not self._timer and (self._unsaved or self._history):
            self._timer = asyncio.get_running_loop().call_later(self.store.write_delay, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        if self._writing:
            self.save_later()
        else:
            self._start_writing()

    async def _write(self) -> None:
        events, history, self._unsaved, self._history = self._unsaved, self._history, [], []
        self._writing_what_is_due, self.due = self.due, False
        self.update(cursor=self.cursor)
        try:
            records = [*map(msgspec.json.encode, history)]
            await self.store.append(info := self.info, to_entries(events, self._base), records)
            self.stored = info
        except Exception as error:
            self.failure = error if isinstance(error, StoreError) else StoreError(f"Cannot store: {error!r}")
        finally:
            self._writing, self._writing_what_is_due = None, False
            self._written.wake()

    @property
    def settled(self) -> bool:
        """Whether all that is fresh may be shown."""
        return not (self.due or self._writing_what_is_due or self.failure)

    def publish(self) -> list[SessionEvent]:
        """What was added since the last call, for the caller to show."""
        events, self._fresh = self._fresh, []
        if events:
            self.published_cursor = self.cursor
        return events

    def discard(self) -> None:
        """What could not be stored is not shown either."""
        self._fresh, self._unsaved, self._history = [], [], []

    async def close(self) -> None:
        await to_the_end(self._release())

    async def _release(self) -> None:
        if self._timer:
            self._timer.cancel()
        await join([self._writing] if self._writing else [])
        # Everything is stored or reported by now, and the store goes on trying to release the claim.
        with suppress(StoreError):
            await self.store.release(self.info.session_id)
