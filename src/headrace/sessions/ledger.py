"""A session's facts: the journal, and the prompts that wait, are being answered, or have ended.

Like the journal, it is a fold of records, and does no I/O.
"""

from __future__ import annotations

from typing import TypeAlias

from msgspec.structs import replace

from ..core.deferred import fitted
from ..core.journal import Allowed, Answer, Journal, JournalRecord, RunRecord
from ..exceptions import NotAllowed, NotWaiting
from ..messages import (
    ModelRequest,
    ModelResponse,
    Outcome,
    UserPromptPart,
)
from .refused import LeftOut

# What the model reads, so that it never takes a prompt that has ended for one that is still wanted.
_ONLY_IF_ASKED = "Do not go on with it unless the user asks again.]"
STOPPED = f"[The user stopped the request above before it was done. {_ONLY_IF_ASKED}"
FAILED = f"[The request above failed before it was done. {_ONLY_IF_ASKED}"
RESTORED = "[The user has undone your latest changes to these files: {paths}]"


class Queued(JournalRecord, frozen=True, tag="queued"):
    prompt: UserPromptPart
    carried: bool = False
    """A crash ended it before it reached the model, which is told of it with the next prompt."""
    immediate: bool = False
    client_id: str | None = None
    key: str | None = None
    """A prompt that is sent again with this key is the same prompt."""
    compacts: bool = False
    """It takes its turn like a prompt, but asks for a summary, and the model never reads it."""

    @property
    def id(self) -> str:
        return self.prompt.id or ""


class Began(JournalRecord, frozen=True, tag="began"):
    prompt_id: str


class TakenOver(JournalRecord, frozen=True, tag="taken_over"):
    counts: bool = True
    """False for an orderly hand-over of a run that is getting on, as in a rolling deploy."""


class Settled(JournalRecord, frozen=True, tag="settled"):
    ids: list[str]
    outcome: Outcome = "finished"


class Rewound(JournalRecord, frozen=True, tag="rewound"):
    length: int
    """How many messages stay."""
    prompt_ids: list[str] = []
    mid_run: bool = False


class FilesRestored(JournalRecord, frozen=True, tag="files_restored"):
    prompt_id: str
    paths: list[str]


class OfChild(JournalRecord, frozen=True, tag="child"):
    agent_id: str
    record: RunRecord


SessionRecord: TypeAlias = (
    RunRecord | Queued | Began | TakenOver | Settled | Rewound | FilesRestored | LeftOut | OfChild
)


class Ledger:
    def __init__(self) -> None:
        self.journal = Journal()
        self.waiting: dict[str, Queued] = {}
        self.active: dict[str, Queued] = {}
        """The prompt that is being answered, and those that have joined it."""
        self.carried: dict[str, Queued] = {}
        self.entered = False
        """Whether the active prompt is in the history."""
        self.progress: list[SessionRecord] = []
        """What has been applied since the active prompt began, for a process that takes it over."""
        self._restorations: list[tuple[int, FilesRestored]] = []
        self.id_by_key: dict[str, str] = {}

    @property
    def pending(self) -> bool:
        return bool(self.active or self.waiting)

    @property
    def compacting(self) -> bool:
        return any(queued.compacts for queued in self.active.values())

    def next_prompt(self) -> Queued:
        """One that came too late to steer a run goes first."""
        return min(self.waiting.values(), key=lambda queued: not queued.immediate)

    def unheard_prompts(self) -> list[UserPromptPart]:
        """What the run for the active prompt has yet to add to the history."""
        if self.entered or self.compacting:
            return []
        return [*map(_as_failed, self.carried.values()), *(each.prompt for each in self.active.values())]

    def records_for(self, answer: Answer, *, staff: bool) -> list[RunRecord]:
        """What an answer adds, once it is known to fit."""
        if not (question := self.journal.open_questions().get(answer.request_id)):
            raise not_waiting(answer.request_id)
        answer = fitted(answer, question)
        if question.answerer == "staff" and not staff:
            raise NotAllowed(f"Only staff can answer for this call to {question.tool_name}.")
        widens = answer.for_session and answer.outcome == "success" and answer.args is None
        return [answer, Allowed(question.covers)] if widens else [answer]

    def apply(self, record: SessionRecord) -> None:
        """The records of an ordinary prompt are told apart by type, which is far quicker than `match`."""
        if self.active:
            self.progress.append(record)
        if type(record) is ModelResponse or type(record) is ModelRequest:
            self.journal.apply(record)
            self.follow(record)
        elif type(record) is Queued:
            self._queue(record)
        elif type(record) is Began:
            self.active, self.entered = {record.prompt_id: self.waiting.pop(record.prompt_id)}, False
            self.journal.begin_run()
        elif type(record) is Settled:
            self._settle(record)
        else:
            self._apply_other(record)

    def _queue(self, queued: Queued) -> None:
        (self.carried if queued.carried else self.waiting)[queued.id] = queued
        if queued.carried:
            self.waiting.pop(queued.id, None)
        if queued.key:
            self.id_by_key[queued.key] = queued.id

    def _apply_other(self, record: SessionRecord) -> None:
        match record:
            case Rewound(length, ids, mid_run):
                self.journal.cut(length)
                self.carried = {id: queued for id, queued in self.carried.items() if id not in ids}
                if mid_run:
                    self._mark(STOPPED)
                self._repeat_restorations(length, ids)
            case FilesRestored(_, paths):
                if paths:
                    self._restorations.append((len(self.journal.messages), record))
                    self._mark(RESTORED.format(paths=", ".join(paths)))
            case LeftOut():
                self.journal.messages[:] = record.applied_to(self.journal)
            case OfChild(agent_id, inner):
                if child := self.journal.of_agent(agent_id):
                    child.apply(inner)
            case _ if isinstance(record, RunRecord):
                self.journal.apply(record)

    def follow(self, record: RunRecord) -> None:
        """For a record that the live run has applied to the journal itself."""
        if type(record) is ModelRequest:
            for part in record.parts:
                if isinstance(part, UserPromptPart) and part.id and not self.carried.pop(part.id, None):
                    if part.id in self.waiting:
                        self.active[part.id] = self.waiting.pop(part.id)
                    self.entered |= part.id in self.active

    def _settle(self, settled: Settled) -> None:
        for id in settled.ids:
            self.waiting.pop(id, None)
            self.carried.pop(id, None)
        if self.active.keys().isdisjoint(settled.ids):
            return
        self.journal.close_calls()
        last = self.journal.messages[-1] if self.entered else None
        # Format 1 kept no outcome, but a history that ends with the prompt shows that it had no answer.
        if last and (
            settled.outcome != "finished" or (type(last) is ModelRequest and _is_prompt(last.parts[-1]))
        ):
            self._mark(STOPPED if settled.outcome == "aborted" else FAILED)
        self.active, self.entered, self.progress = {}, False, []

    def _repeat_restorations(self, length: int, gone: list[str]) -> None:
        """If the changes stay in the history, so must the word that they were undone."""
        cut = [record for place, record in self._restorations if place >= length]
        del self._restorations[len(self._restorations) - len(cut) :]
        for record in cut:
            if record.prompt_id not in gone:
                self.apply(record)

    def _mark(self, text: str) -> None:
        self.journal.apply(ModelRequest([UserPromptPart(text)], state="interrupted"))


def not_waiting(request_id: str) -> NotWaiting:
    return NotWaiting(f"The request {request_id[:64]!r} is not waiting for an answer.")


def _is_prompt(part: object) -> bool:
    return isinstance(part, UserPromptPart) and bool(part.id)


def _as_failed(queued: Queued) -> UserPromptPart:
    content = queued.prompt.content
    return replace(
        queued.prompt, content=f"{content}\n\n{FAILED}" if isinstance(content, str) else [*content, FAILED]
    )
