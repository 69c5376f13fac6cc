"""All that goes into a session, as records and as events. The driver and the durable engines share it."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Collection
from typing import Literal

from msgspec.structs import replace

from .. import messages as m
from ..capabilities.permissions.legibility import ILLEGIBLE, is_legible
from ..core.journal import Answer, Asked, CallStarted, RunRecord, Step
from ..core.stream import RawParts
from ..core.usage import RunUsage
from ..exceptions import HeadraceError, ModelError
from ..messages import payloads as p
from ..messages.record import Record, well_formed
from .attachments import as_typed
from .events import AgentRef, SessionEvent
from .ledger import Ledger, OfChild, Queued, SessionRecord, Settled
from .loose_ends import ending_of
from .narrator import Narrator
from .recorder import Recorder
from .shown import Shown
from .view import Passage, Speaker, View

TITLE_LENGTH = 80


class SessionWriter:
    def __init__(self, recorder: Recorder, ledger: Ledger, shown: Shown, *, deltas: bool = False) -> None:
        self.recorder = recorder
        self.ledger = ledger
        self.shown = shown
        self.deltas = deltas
        self.hide: Callable[[str], str] = str
        """What the session's capabilities make of a free text."""
        self.mcp_server_of: Callable[[str], str | None] = lambda tool_name: None
        self.usage = RunUsage()
        """Since the session was opened, as is `api_seconds`."""
        self.api_seconds = 0.0
        self._tasks: dict[str, p.BackgroundTask] = {}
        self.begin_run(RawParts())

    def mask(self, text: str) -> str:
        return well_formed(self.hide(text))

    def add(self, data: Record, agent: AgentRef | None = None) -> SessionEvent:
        self.shown.follow(event := self.recorder.add(data, agent))
        return event

    def enter(self, record: SessionRecord) -> None:
        """A record that does not come from the run."""
        self.ledger.apply(record)
        self.recorder.remember(record)

    def remember(self, record: RunRecord, agent: AgentRef | None = None) -> None:
        """A record from the run's log."""
        if isinstance(record, m.ModelRequest) and record.instructions:
            # Instructions belong to the agent of the day, and would be stored again with every prompt.
            record = replace(record, instructions=None)
        if not agent:
            self.ledger.follow(record)
        self.recorder.remember(OfChild(agent[0], record) if agent else record)
        self.recorder.due |= isinstance(record, CallStarted | Asked)  # The run waits until these are safe.

    # Prompts.

    def _describe(self, prompt: m.UserPromptPart) -> tuple[str, list[str] | None]:
        files = (
            [] if isinstance(prompt.content, str) else [i for i in prompt.content if not isinstance(i, str)]
        )
        names = [
            self.mask((f.name or f.media_type) if isinstance(f, m.BinaryContent) else f.url) for f in files
        ]
        return self.mask(prompt.text), names or None

    def announce(self, queued: Queued, delivery: Literal["idle", "steering", "queued"]) -> None:
        """A prompt's `user.message`. The first also gives the session its title."""
        if delivery != "idle":
            self.count_waiting()
        shown = self.shown.queued.get(queued.id)
        text, attachments = (shown.content, shown.attachments) if shown else self._describe(queued.prompt)
        self.add(p.UserMessageData(queued.id, text, delivery, attachments, queued.client_id))
        if not (self.recorder.info.summary or queued.compacts):
            self.set_title(as_typed(text[: 10 * TITLE_LENGTH]) or text)

    def set_title(self, text: str) -> None:
        if title := " ".join(text[: 10 * TITLE_LENGTH].split())[:TITLE_LENGTH]:
            self.recorder.update(summary=title)
            self.add(p.SessionTitleChangedData(title))

    def show_waiting(self, queued: Queued) -> None:
        self.add(p.UserMessageQueuedData(queued.id, *self._describe(queued.prompt), queued.immediate))
        self.count_waiting()

    def count_waiting(self) -> None:
        self.add(p.PendingMessagesModifiedData(len(self.ledger.waiting)))

    def describe(self, error: BaseException) -> p.SessionErrorData:
        name = type(error).__name__
        kind = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.removesuffix("Error") or name).lower()
        message = self.mask(str(error) if isinstance(error, HeadraceError) else f"{name}: {error}")
        if isinstance(error, ModelError):
            return p.SessionErrorData(kind, message, error.status_code, error.request_id)
        return p.SessionErrorData(kind, message)

    def conclude(self, ids: list[str], outcome: m.Outcome) -> None:
        """These prompts' one outcome. If no other is left, the session is idle."""
        self.add(p.AssistantIdleData(ids, outcome, outcome == "aborted"))
        if not self.ledger.pending:
            idle = self.add(p.SessionIdleData(aborted=outcome == "aborted"))
            self.recorder.update(idle_cursor=idle.cursor, status="idle", questions={})

    def abandon(self, outcome: m.Outcome, reason: Record, *, with_the_queue: bool = True) -> None:
        """End the prompts that another process left, without running anything."""
        ledger, cut = self.ledger, self.shown.get(p.AssistantMessageStartData)
        text = cut and "".join(self.shown.texts[cut.data.message_id])
        if text and ledger.entered and isinstance(ledger.journal.messages[-1], m.ModelRequest):
            self.enter(m.ModelResponse([m.TextPart(text)], state="interrupted"))
        self.close_loose_ends()
        unheard = [] if ledger.entered else [*ledger.active.values()]
        unheard += ledger.waiting.values() if with_the_queue else ()
        if ledger.active:
            self.enter(Settled(list(ledger.active), outcome))
        for queued in unheard:
            dropped = queued.compacts or outcome == "aborted"
            self.enter(Settled([queued.id], outcome) if dropped else replace(queued, carried=True))
            if queued.id not in self.shown.prompts:
                self.announce(queued, "queued")
        if self.shown.prompts:
            self.add(p.SessionBackgroundTasksChangedData([]))
            self.add(reason)
            self.conclude(list(self.shown.prompts), outcome)
        self.recorder.update(status="running" if ledger.pending else "idle", questions={})

    # What it waits for.

    def note_status(self, asked: Collection[str]) -> None:
        """Puts what the session is doing where other processes can find it without opening it."""
        if self.ledger.pending:
            cursors = (
                {id: event.cursor for id, event in self.shown.questions().items() if id in asked}
                if asked
                else {}
            )
            waiting = cursors and len(cursors) == len(asked) and self.ledger.journal.next_step() is Step.WAIT
            self.recorder.update(
                modified=time.time(), status="waiting" if waiting else "running", questions=cursors
            )

    def legible_questions(self) -> Collection[str]:
        """The open ones. A processor may have hidden a part of a command, and nobody can approve that."""
        if not (shown := self.shown.questions()):
            return ()
        for id, question in self.ledger.journal.open_questions().items():
            if id in shown and not self.can_be_read(question, shown[id]):
                self.enter(Answer(id, ILLEGIBLE, "denied"))
        return self.ledger.journal.open_questions()

    def can_be_read(self, question: m.Question, asked: SessionEvent) -> bool:
        request = getattr(asked.data, "permission_request", None)
        return not request or is_legible(question, request.arguments or {}, self.mask)

    # Runs.

    def begin_run(self, raw_parts: RawParts, token_limit: int | None = None) -> None:
        self._view = View(raw_parts)
        self.token_limit = token_limit
        self.narrator = Narrator(self, self._view.main)
        self._narrators: dict[Speaker, Narrator] = {self._view.main: self.narrator}

    def narrate(self, batch: list[m.LogEvent]) -> list[Passage]:
        passages = self._view.read(batch)
        for speaker, events in passages:
            if not (narrator := self._narrators.get(speaker)):
                narrator = self._narrators[speaker] = Narrator(self, speaker)
            narrator.tell(events)
        return passages

    def close(self) -> None:
        """Its narrators refer to it, which would keep a closed session in memory until a full collection."""
        self._narrators.clear()
        del self.narrator

    def task_changed(self, task: m.TaskChanged) -> None:
        self._tasks[task.task_id] = p.BackgroundTask(task.task_id, self.mask(task.description), task.status)
        self.add(p.SessionBackgroundTasksChangedData(list(self._tasks.values())))
        if task.status != "running":
            del self._tasks[task.task_id]

    def close_loose_ends(
        self, shown: Shown | None = None, of_call: str | None = None, *, resuming: bool = False
    ) -> None:
        """The latest first. Of the whole run, or only of one call's sub-agents."""
        shown, main = shown or self.shown, self.ledger.journal
        for key, begun in reversed([*shown.open.items()]):
            if key in shown.open and of_call in (None, begun.parent_tool_use_id):
                agent = (begun.agent_id, begun.parent_tool_use_id) if begun.agent_id else None
                for data in ending_of(begun, shown, main.of_agent(agent[0]) if agent else main, resuming):
                    self.add(data, agent)
