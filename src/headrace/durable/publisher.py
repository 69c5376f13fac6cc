"""Writes one unit's events to the run's session, where viewers read them by cursor.

Units run in any process, overlap and repeat. So the session is claimed for one write at a time, and each
write carries a `Mark` that says what has been told and who may go on.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Container, Iterator
from datetime import UTC, datetime

import msgspec

from .. import messages as m
from ..capabilities.masking import Masker
from ..core.run import Run
from ..core.store import SessionInfo, Store
from ..core.tasks import join
from ..exceptions import SessionBusy, SessionNotFound, StoreError
from ..faces.session.events import SessionEvent, SessionEventType
from ..faces.session.narrator import Narrator, announce, describe
from ..faces.session.recorder import Recorder
from ..faces.session.recovery import loose_ends
from ..faces.session.stored import read_events
from ..faces.view import Speaker, View
from ..messages import payloads as p
from ..messages.record import Record, well_formed
from .jobs import Cue, Ended, Job, Live, Opened, Remembered

CLAIM_SECONDS = 10
AGAIN = "The engine is running this again."

logger = logging.getLogger("headrace.durable")


class Mark(msgspec.Struct, omit_defaults=True):
    run_id: str = ""
    requests: int = 0
    told: set[str] = set()
    """The keys of the backlog's events."""
    writers: dict[str, int] = {}
    """For each unit since the latest request, the one attempt that may still write."""
    # The latest response, as viewers know it.
    message_id: str | None = None
    reasoning_id: str | None = None
    shown: bool = False


class _Recorder(Recorder):
    """Narrators keep it across claims. Muted, it lets them catch up on what another unit has told."""

    muted = False

    def __init__(self) -> None:
        pass

    def open(self, store: Store, info: SessionInfo) -> None:
        super().__init__(store, info)
        self.update(closed=True)  # Or a reader would take the gaps between claims for a dead owner.

    def add(self, data: Record, speaker: Speaker | None = None) -> SessionEvent:
        if self.muted:
            return SessionEvent(SessionEventType.UNKNOWN, data, 0, 0, 0, None)
        return super().add(data, speaker)


class Publisher:
    def __init__(self, store: Store, job: Job, attempt: int, host: Run, raw_texts: Container[str]) -> None:
        self._store = store
        self._job = job
        self._attempt = attempt
        self._cwd = str(host.conversation.cwd)
        self._masker = Masker.of(host)
        self._view = View(raw_texts)
        self._recorder = _Recorder()
        self._narrators: dict[Speaker, Narrator] = {}
        self._mark = Mark()
        self._backlog: list[m.LogEvent] = []
        self._opened = next((event for event in job.backlog if isinstance(event, Opened)), None)
        self._live = self._over = False

    async def publish(self, batch: list[m.LogEvent]) -> None:
        """The backlog is written whole, before the unit's work, and only that write can fail the unit."""
        try:
            if not self._live:
                self._backlog += batch
                if any(isinstance(event, Live) for event in batch):
                    await self._write(self._backlog)
                    self._live = True
            elif not self._over:
                await self._write(batch)
        except StoreError as error:
            if not self._live and not isinstance(error, SessionNotFound):
                raise
            self._live = self._over = True
            logger.warning("The unit %r goes on without its viewers: %s", self._job.label, error)

    async def _write(self, events: list[m.LogEvent]) -> None:
        await join([task := asyncio.create_task(self._claimed(events))])  # A stop must not strand a claim.
        task.result()

    async def _claimed(self, events: list[m.LogEvent]) -> None:
        recorder, info = self._recorder, await self._claim()
        recorder.open(self._store, info)
        try:
            self._mark = msgspec.json.decode(info.mark or "{}", type=Mark)
            if not self._live:
                await self._catch_up(events)
            elif self._mark.writers.get(self._job.id) == self._attempt:
                self._tell(events)
            else:
                self._over = True  # The engine gave this attempt up for lost.
            recorder.update(mark=msgspec.json.encode(self._mark).decode())
            if recorder.has_unsaved:
                await recorder.save()
            elif not self._live:
                await self._store.append(recorder.info, [], [])
        finally:
            await recorder.close()

    async def _claim(self) -> SessionInfo:
        session_id, deadline = self._job.session_id or "", time.monotonic() + CLAIM_SECONDS
        while True:
            try:
                return await self._store.claim(session_id)
            except SessionNotFound:
                if self._live or not self._opened:
                    raise  # Someone has deleted it.
                info = SessionInfo(session_id, self._cwd, now := time.time(), now, user=self._opened.user)
                await self._store.create(info)
                return info
            except SessionBusy:
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.005)

    # The backlog.

    async def _catch_up(self, events: list[m.LogEvent]) -> None:
        job = self._job
        if self._mark.run_id != job.run_id and self._opened:
            await self._end(Ended("failed"))  # Of an earlier run, if it was terminated.
            self._mark = Mark(job.run_id)
        mark = self._mark
        if mark.run_id != job.run_id or mark.requests > job.requests:
            return
        if mark.requests < job.requests:
            mark.requests, mark.writers = job.requests, {}
            mark.told &= {event.key for event in events if isinstance(event, Cue)}
        for key, section in _sections(events):
            self._recorder.muted = key is None or key in mark.told
            match section:
                case [Ended() as ended]:
                    self._recorder.muted = False
                    await self._end(ended)
                    return
                case [Opened() | Remembered()] if self._recorder.muted:
                    pass
                case [Opened() as opened]:
                    self._open(opened)
                case [Remembered(message)]:
                    self._recorder.remember(message)
                case _:
                    self._tell(section)
            mark.told.update([key] if key else ())
        self._recorder.muted = False
        if job.id in mark.writers:
            await self._retract()
        mark.writers[job.id] = self._attempt

    def _open(self, opened: Opened) -> None:
        recorder = self._recorder
        if not recorder.cursor:
            recorder.add(
                p.SessionStartData(recorder.info.session_id, datetime.now(UTC), opened.model, self._cwd)
            )
            for message in opened.history:
                recorder.remember(message)
        recorder.add(p.SessionToolsUpdatedData(opened.model, opened.tools))
        for prompt in opened.prompts:
            announce(recorder, prompt, "idle", self._mask)

    async def _retract(self) -> None:
        job, mark, add = self._job, self._mark, self._recorder.add
        if job.request and mark.shown:
            add(p.AssistantMessageRetractedData(mark.message_id, mark.reasoning_id, AGAIN))
            mark.message_id, mark.reasoning_id, mark.shown = None, None, False
        elif job.call and job.kind == "tool":
            await self._close_loose_ends(job.call.tool_call_id)
            add(p.AssistantMessageRetractedData(None, None, AGAIN, job.call.tool_call_id))

    async def _end(self, ended: Ended) -> None:
        recorder, outcome = self._recorder, ended.outcome
        if recorder.info.idle_cursor == recorder.cursor:
            return
        prompts = await self._close_loose_ends()
        if ended.failure:
            recorder.add(describe(ended.failure.error(), self._mask))
        elif outcome == "failed":
            recorder.add(p.SessionErrorData("interrupted", "The run that was answering this prompt is gone."))
        elif outcome == "aborted":
            recorder.add(p.AbortData("user_initiated"))
        recorder.add(p.AssistantIdleData(prompts, outcome, outcome == "aborted"))
        recorder.update(idle_cursor=recorder.add(p.SessionIdleData(outcome == "aborted")).cursor)
        self._mark.writers = dict.fromkeys(self._mark.writers, 0)

    async def _close_loose_ends(self, of_call: str | None = None) -> list[str]:
        """Of the whole run, or of one call's sub-agents. Returns the prompts that have no outcome."""
        recorder = self._recorder
        stored = [event async for event in read_events(self._store, recorder.info, recorder.info.idle_cursor)]
        closers, prompts = loose_ends([*stored, *recorder.publish()])
        for sibling, data in closers:
            if of_call in (None, sibling.parent_tool_use_id):
                start = m.SubagentStart(sibling.agent_id or "", sibling.parent_tool_use_id or "", "")
                recorder.add(data, Speaker((), start))
        return prompts

    # Narrating.

    def _mask(self, text: str) -> str:
        return well_formed(self._masker.text(text))

    def _tell(self, events: list[m.LogEvent]) -> None:
        for speaker, passage in self._view.read(events):
            if speaker not in self._narrators:
                self._narrators[speaker] = Narrator(self._recorder, speaker, self._mask, deltas=True)
            self._narrators[speaker].tell(passage)
        reply, mark = self._narrators[self._view.main].reply, self._mark
        if self._recorder.muted:
            reply.message_id = reply.message_id and (mark.message_id or reply.message_id)
            reply.reasoning_id = reply.reasoning_id and (mark.reasoning_id or reply.reasoning_id)
        else:
            mark.message_id, mark.reasoning_id = reply.message_id, reply.reasoning_id
            mark.shown = bool(reply.size or reply.calls)


def _sections(events: list[m.LogEvent]) -> Iterator[tuple[str | None, list[m.LogEvent]]]:
    """The events between one cue and the next, with its key."""
    key, section = None, list[m.LogEvent]()
    for event in events:
        if isinstance(event, Cue | Live):
            yield key, section
            key, section = getattr(event, "key", None), []
        else:
            section.append(event)
