"""Writes one unit's events to the run's session, where viewers read them by cursor."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from datetime import UTC, datetime

from msgspec.structs import replace

from .. import messages as m
from ..core.run import Run
from ..core.store import SessionInfo, Store
from ..core.stream import RawParts
from ..core.tasks import to_the_end
from ..exceptions import SessionNotFound, StoreError
from ..faces.access import access_of
from ..messages import payloads as p
from ..messages.record import Record
from ..sessions.events import AgentRef, SessionEvent, SessionEventType
from ..sessions.ledger import Ledger, Queued
from ..sessions.recorder import Recorder
from ..sessions.shown import Shown
from ..sessions.writer import SessionWriter
from .claims import Claim, Mark, claimed
from .jobs import Cue, Ended, Job, Live, Opened, Remembered, Waiting

AGAIN = "The engine is running this again."

logger = logging.getLogger("headrace.durable")


class _Muted(Recorder):
    """Lets the writer catch up on what another unit has told, without telling it again. It is never saved."""

    def add(self, data: Record, agent: AgentRef | None = None) -> SessionEvent:
        return SessionEvent(SessionEventType.UNKNOWN, data, 0, 0, 0, None, *(agent or ()))


class Publisher:
    def __init__(self, store: Store, job: Job, attempt: int, host: Run, raw_parts: RawParts) -> None:
        self._store = store
        self._job = job
        self._attempt = attempt
        self._host = host
        self._cwd = str(host.conversation.cwd)
        self._claim: Claim
        self._muted = _Muted(store, SessionInfo("", "", 0, 0))
        self._writer = SessionWriter(self._muted, Ledger(), Shown(), deltas=True)
        self._writer.hide = host.conversation.mask
        self._writer.begin_run(raw_parts)
        self._backlog: list[m.LogEvent] = []
        self._opened = next((event for event in job.backlog if isinstance(event, Opened)), None)
        self._live = self._over = False
        self.stopped = False
        """Whether someone had asked for the run to stop, as of the latest write."""
        self.illegible: set[str] = set()
        """The questions that nobody may answer, because a processor hid too much of them."""

    async def publish(self, batch: list[m.LogEvent]) -> None:
        """The backlog is written whole, before the unit's work, and only that write can fail the unit."""
        try:
            if not self._live:
                self._backlog += batch
                if any(isinstance(event, Live) for event in batch):
                    await to_the_end(self._write(self._backlog))  # A stop must not strand a claim.
                    self._live = True
            elif not self._over:
                await to_the_end(self._write(batch))
        except StoreError as error:
            if not self._live and not isinstance(error, SessionNotFound):
                raise
            self._live = self._over = True
            logger.warning("The unit %r goes on without its viewers: %s", self._job.label, error)

    async def _write(self, events: list[m.LogEvent]) -> None:
        job, now, new = self._job, time.time(), None
        if self._opened and not self._live:  # Otherwise, someone has deleted it.
            new = SessionInfo(job.session_id or "", self._cwd, now, now, user=self._opened.user)
        async with claimed(self._store, job.session_id or "", new) as claim:
            self._claim, self._writer.recorder = claim, claim.recorder
            self.stopped = claim.mark.stop and claim.mark.run_id == job.run_id
            if not self._live:
                await self._catch_up(events)
            elif claim.mark.writers.get(job.id) == self._attempt:
                self._tell(events)
            else:
                self._over = True  # The engine gave this attempt up for lost.

    # The backlog.

    async def _catch_up(self, events: list[m.LogEvent]) -> None:
        job, claim, writer = self._job, self._claim, self._writer
        # The end of a stopped run may come again with each replay, when a later run has the session.
        if claim.mark.run_id != job.run_id and self._opened and not (job.unrecorded and claim.mark.run_id):
            await claim.end_run(writer, Ended("failed"))  # Of an earlier run, if it was terminated.
            claim.mark = Mark(job.run_id)
        mark = claim.mark
        if mark.run_id != job.run_id or mark.requests > job.requests or (mark.stop and not claim.under_way):
            return
        mark.address = job.address
        if mark.requests < job.requests:
            mark.requests, mark.writers, mark.questions, claim.questions = job.requests, {}, {}, {}
            mark.told &= {event.key for event in events if isinstance(event, Cue)}
        for key, section in _sections(events):
            told = key is None or key in mark.told
            writer.recorder = self._muted if told else claim.recorder
            match section:
                case [Ended() as ended, *_]:
                    writer.recorder = claim.recorder
                    await claim.end_run(writer, ended)
                    return
                case [Opened() as opened]:
                    self._open(opened)
                case [Remembered(message)]:
                    writer.remember(message)
                case [Waiting() as waiting]:
                    await self._list(waiting, told)
                case _:
                    self._tell(section)
            mark.told.update([key] if key else ())
        writer.recorder = claim.recorder
        for event in events:
            if isinstance(event, m.PermissionCompleted | m.ResultReceived):
                claim.questions.pop(event.request_id, None)
        if job.id in mark.writers:
            await self._retract()
        mark.writers[job.id] = self._attempt

    async def _list(self, waiting: Waiting, told: bool) -> None:
        """It is listed in the write that shows it, so that whoever sees a question can answer it."""
        claim, question = self._claim, waiting.question
        id, asked = question.request_id, self._writer.shown.questions()[question.request_id]
        if not self._writer.can_be_read(question, asked):
            self.illegible.add(id)
            return
        reminds = (
            self._job.unrecorded and self._job.call and self._job.call.tool_call_id == waiting.tool_call_id
        )
        if claim.mark.stop or id in claim.mark.questions or (told and not reminds):
            return
        if not asked.cursor:
            # It was shown earlier, and was closed if the workflow has been cancelled and resumed since.
            stored = (await claim.shown()).questions().get(id)
            if not (stored or reminds):
                return
            asked = stored or claim.recorder.add(asked.data)
        claim.questions[id] = asked.cursor
        claim.mark.questions[id] = replace(
            waiting,
            question=m.Question(id, question.kind, "", question.tool_name, {}, question.answerer),
            deadline=None if waiting.timeout is None else time.time() + waiting.timeout,
        )

    def _open(self, opened: Opened) -> None:
        writer, recorder = self._writer, self._writer.recorder
        if not recorder.cursor:
            writer.add(
                p.SessionStartData(recorder.info.session_id, datetime.now(UTC), opened.model, self._cwd)
            )
            for message in opened.history:
                writer.remember(message)
        recorder.update(access=access_of(self._host.config), host=None)
        writer.add(p.SessionToolsUpdatedData(opened.model, opened.tools))
        for prompt in opened.prompts:
            recorder.remember(queued := Queued(prompt))
            writer.announce(queued, "idle")

    async def _retract(self) -> None:
        job, mark, add = self._job, self._claim.mark, self._claim.recorder.add
        if job.request and mark.shown:
            add(p.AssistantMessageRetractedData(mark.message_id, mark.reasoning_id, AGAIN))
            mark.message_id, mark.reasoning_id, mark.shown = None, None, False
        elif job.call and job.kind == "tool":
            self._writer.close_loose_ends(await self._claim.shown(), job.call.tool_call_id)
            add(p.AssistantMessageRetractedData(None, None, AGAIN, job.call.tool_call_id))

    def _tell(self, events: list[m.LogEvent]) -> None:
        self._writer.narrate(events)
        reply, mark = self._writer.narrator.reply, self._claim.mark
        if self._writer.recorder is self._muted:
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
