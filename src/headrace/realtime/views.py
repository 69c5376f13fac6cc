"""What a program reads. Each view is built from what left the chain, and holds only so much."""

from __future__ import annotations

import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Generic, Literal, Self, TypeVar

from ..core.channel import Channel
from ..core.tasks import Signal
from ..exceptions import UserError
from ..messages import (
    AgentStreamEvent,
    LifecycleEvent,
    LogEvent,
    PartDeltaEvent,
    PartEndEvent,
    PartStartEvent,
    RunEnd,
    SpeechPart,
    SpeechPartDelta,
    SubagentEvent,
    ToolOutputEvent,
)
from ..messages.record import Record
from .audio import BYTES_PER_SECOND

T = TypeVar("T")

MAX_UNREAD = 512
MAX_BEHIND = 2048
MAX_UNPLAYED_BYTES = 300 * BYTES_PER_SECOND


class TranscriptUpdate(Record, frozen=True):
    index: int
    """The same for every update of one turn."""
    speaker: Literal["user", "assistant"]
    delta: str
    """Empty if the transcript was corrected and not extended."""
    transcript: str


class LossyQueue(Generic[T]):
    """A queue for one reader, which never holds up the conversation: the oldest items give way."""

    def __init__(self, limit: int | None = MAX_UNREAD) -> None:
        self.in_use = False
        self.items: deque[T] = deque(maxlen=limit)
        self._ended = False
        self._changed = Signal()

    def put(self, item: T) -> None:
        self.items.append(item)
        self._changed.wake()

    def end(self) -> None:
        self._ended = True
        self._changed.wake()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while not self.items:
            if self._ended:
                raise StopAsyncIteration
            await self._changed.wait()
        return self.items.popleft()


class Playback:
    """Audio to play. A chunk has been heard once its reader asks for the next."""

    def __init__(self) -> None:
        self.in_use = False
        self.chunks: LossyQueue[tuple[int, bytes]] = LossyQueue(None)
        self._unplayed = 0
        self._first_wanted = 0
        self._index = -1  # The part that is playing.
        self._given = self._given_before_part = 0
        self._playing, self._since = 0, 0.0

    def put(self, index: int, pcm: bytes) -> None:
        if index >= self._first_wanted:
            self.chunks.put((index, pcm))
            self._unplayed += len(pcm)
            while self._unplayed > MAX_UNPLAYED_BYTES:
                self._unplayed -= len(self.chunks.items.popleft()[1])

    def drop_before(self, index: int) -> None:
        """Also what is still on its way through the chain."""
        self._first_wanted, self._unplayed = index, 0
        self.chunks.items.clear()

    def heard(self, index: int, position: int | None) -> int:
        """Bytes of that part. `position` is how many of all the bytes given out were played, if known."""
        if index != self._index:
            return sys.maxsize if index < self._index else 0
        if position is None:
            elapsed = int((time.monotonic() - self._since) * BYTES_PER_SECOND)
            position = self._given - max(0, self._playing - elapsed)
        return position - self._given_before_part

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        self._playing = 0
        index, pcm = await anext(self.chunks)
        if index != self._index:
            self._index, self._given_before_part = index, self._given
        self._unplayed -= len(pcm)
        self._given += len(pcm)
        self._playing, self._since = len(pcm), time.monotonic()
        return pcm


class Views(Channel[LogEvent]):
    """The run's log. It sorts events as they are appended, so audio waits for no task in between."""

    def __init__(self) -> None:
        super().__init__()
        self.playback = Playback()
        self.transcripts: LossyQueue[SpeechPart] = LossyQueue()
        self.captions: LossyQueue[TranscriptUpdate] = LossyQueue()
        self._ended = False
        self._patient = True
        # Numbered and kept apart, so that a flood of deltas pushes out nothing else.
        self._deltas: deque[tuple[int, AgentStreamEvent]] = deque()
        self._others: deque[tuple[int, AgentStreamEvent]] = deque()
        self._count = 0
        self._reader: Callable[[], Events | None] = lambda: None
        self._said: dict[int, SpeechPart] = {}

    def append(self, event: LogEvent) -> None:
        if isinstance(event, LifecycleEvent):
            if isinstance(event, RunEnd):
                self.close()
            return
        queue = (
            self._deltas if type(event) in (PartDeltaEvent, ToolOutputEvent, SubagentEvent) else self._others
        )
        self._count += 1
        queue.append((self._count, event))
        while len(queue) > MAX_UNREAD and not self._reader():
            queue.popleft()
        self._appended.wake()

        if type(event) is PartDeltaEvent and type(delta := event.delta) is SpeechPartDelta:
            if delta.audio_chunk and self.playback.in_use:
                self.playback.put(event.index, delta.audio_chunk)
            if delta.transcript_delta or delta.transcript:
                self._caption(event.index, delta)
        elif isinstance(event, PartStartEvent) and isinstance(event.part, SpeechPart):
            self._said[event.index] = event.part
        elif isinstance(event, PartEndEvent) and isinstance(event.part, SpeechPart):
            self._said.pop(event.index, None)
            if event.part.transcript and self.transcripts.in_use:
                self.transcripts.put(event.part)

    def _caption(self, index: int, delta: SpeechPartDelta) -> None:
        if self.captions.in_use and index in self._said:
            part = self._said[index] = delta.apply(self._said[index])
            update = TranscriptUpdate(
                index, part.speaker, delta.transcript_delta or "", part.transcript or ""
            )
            self.captions.put(update)

    async def write(self, events: Iterable[LogEvent]) -> None:
        for event in events:
            self.append(event)
        await self.drained()

    async def drained(self) -> None:
        """A reader holds the stream back only when far behind, as barge-in must not wait for it."""
        while len(self._deltas) + len(self._others) > MAX_BEHIND and self._reader() and self._patient:
            await self._taken.wait()

    def stop_waiting(self) -> None:
        self._patient = False
        self._taken.wake()

    def close(self) -> None:
        self._ended = True
        self.stop_waiting()
        self._appended.wake()
        for feed in (self.playback.chunks, self.transcripts, self.captions):
            feed.end()

    def events(self, at_end: Callable[[], None]) -> Events:
        if self._reader():
            raise UserError(
                "This session is already being iterated. For more readers, use ProcessEventStream."
            )
        reader = Events(self, at_end)
        self._reader = weakref.ref(reader, self._taken.wake)  # `break` gives no other notice.
        return reader

    async def next_event(self) -> AgentStreamEvent | None:
        deltas, others = self._deltas, self._others
        while not (deltas or others):
            if self._ended:
                return None
            await self._appended.wait()
        self._taken.wake()
        return (deltas if not others or (deltas and deltas[0][0] < others[0][0]) else others).popleft()[1]


class Events:
    def __init__(self, views: Views, at_end: Callable[[], None]) -> None:
        self._views = views
        self._at_end = at_end

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> AgentStreamEvent:
        if (event := await self._views.next_event()) is None:
            self._at_end()
            raise StopAsyncIteration
        return event
