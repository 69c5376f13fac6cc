"""A durable run's session, which is claimed for one write at a time.

Units run in any process, overlap and repeat, and a server may write between them. So each write carries a
`Mark` that says what has been told, who may go on, and what the run waits for.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

import msgspec

from ..core.store import SessionInfo, Store
from ..exceptions import SessionBusy, SessionNotFound
from ..messages import payloads as p
from ..sessions.events import SessionEvent
from ..sessions.ledger import Settled
from ..sessions.recorder import Recorder
from ..sessions.shown import Shown
from ..sessions.stored import read_events
from ..sessions.writer import SessionWriter
from .jobs import Address, Ended, Waiting

CLAIM_SECONDS = 10
GONE = p.SessionErrorData("interrupted", "The run that was answering this prompt is gone.")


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
    # For whoever answers or stops the run.
    address: Address | None = None
    questions: dict[str, Waiting] = {}
    """Those of this turn, answered or not. They lack their arguments, since a mark is not redacted."""
    stop: bool = False

    @classmethod
    def of(cls, info: SessionInfo) -> Self:
        return msgspec.json.decode(info.mark or "{}", type=cls)


class Claim:
    def __init__(self, store: Store, info: SessionInfo) -> None:
        self.recorder = Recorder(store, info)
        # If it were open, a reader would take the gaps between claims for a dead owner.
        self.recorder.update(closed=True, modified=time.time())
        self.mark = Mark.of(info)
        self.questions = dict(info.questions)
        """For `SessionInfo.questions`."""
        self._added: list[SessionEvent] = []

    @property
    def under_way(self) -> bool:
        return self.recorder.info.idle_cursor < self.recorder.cursor

    async def shown(self) -> Shown:
        """All that viewers have seen of the run, from this unit or another."""
        store, info = self.recorder.store, self.recorder.info
        stored = [event async for event in read_events(store, info, info.idle_cursor)]
        self._added += self.recorder.publish()
        return Shown([*stored, *self._added])

    async def end_run(self, writer: SessionWriter, ended: Ended) -> None:
        if not self.under_way:
            return
        shown, outcome = await self.shown(), ended.outcome
        prompts = list(shown.prompts)
        writer.close_loose_ends(shown)
        if ended.failure:
            writer.add(writer.describe(ended.failure.error()))
        elif outcome != "finished":
            writer.add(GONE if outcome == "failed" else p.AbortData("user_initiated"))
        if not (outcome == "aborted" and ended.calls_cut):
            self.recorder.remember(Settled(prompts, outcome))
        writer.conclude(prompts, outcome)
        self.mark.writers = dict.fromkeys(self.mark.writers, 0)
        self.mark.questions, self.questions = {}, {}

    async def save(self) -> None:
        if not self.mark.run_id:
            return  # It has been resumed as an ordinary session.
        status = "waiting" if self.questions else "running" if self.under_way else "idle"
        mark, recorder = msgspec.json.encode(self.mark).decode(), self.recorder
        recorder.due |= (mark, self.questions) != (recorder.found.mark, recorder.found.questions)
        recorder.update(mark=mark, status=status, questions=self.questions)
        await recorder.save()


@asynccontextmanager
async def claimed(store: Store, session_id: str, new: SessionInfo | None = None) -> AsyncIterator[Claim]:
    """It is saved unless the block raises. `new` is the session to make, if there is none."""
    claim = Claim(store, await _claim(store, session_id, new))
    try:
        yield claim
        await claim.save()
    finally:
        await claim.recorder.close()


async def _claim(store: Store, session_id: str, new: SessionInfo | None) -> SessionInfo:
    deadline = time.monotonic() + CLAIM_SECONDS
    while True:
        try:
            return await store.claim(session_id)
        except SessionNotFound:
            if not new:
                raise
            await store.create(new)
            return new
        except SessionBusy:
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(0.005)
