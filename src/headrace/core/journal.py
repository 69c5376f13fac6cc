"""A run's position, as data: the history, and how far each open call has come.

Records are the only way to change it, and it does no I/O. So any process that has the records can rebuild
it, and `next_step` tells it what to do. This is also the one place that repairs a history: whatever order
the records come in, each response is followed by its results, in call order.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import Any, TypeAlias

import msgspec
from msgspec.structs import replace

from ..exceptions import UserError
from ..messages import (
    BinaryContent,
    CompactionPart,
    ModelMessage,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    PendingCallPart,
    Question,
    ToolCallPart,
    ToolOutcome,
    ToolReturnPart,
    UserContent,
    UserPromptPart,
)
from ..messages.record import Record
from .tasks import Signal


class JournalRecord(Record, frozen=True, tag_field="kind"):
    pass


class CallsPlanned(JournalRecord, frozen=True, tag="calls_planned"):
    """Only for a response whose calls do not all run side by side."""

    groups: list[int]
    """For each call, its group. A group starts once those with lower numbers are done."""
    outputs: list[str] = []
    """The calls that hand in the structured answer."""


class CallStarted(JournalRecord, frozen=True, tag="call_started"):
    tool_call_id: str


class Asked(JournalRecord, frozen=True, tag="asked"):
    question: Question


class Answer(JournalRecord, frozen=True, tag="answer"):
    """The first one to a question stands. For an approval, `success` means yes."""

    request_id: str
    content: Any = None
    outcome: ToolOutcome = "success"
    files: tuple[BinaryContent, ...] = ()
    args: dict[str, Any] | None = None
    """Run the approved call with these arguments instead."""
    for_session: bool = False
    only_approves: bool = False
    """It is a yes, and so no answer to a question of another kind."""
    interrupt: bool = False
    metadata: dict[str, Any] | None = None
    by: str | None = None
    expired: bool = False
    """Nobody gave it. The time for one ran out."""


class Allowed(JournalRecord, frozen=True, tag="allowed"):
    """These kinds of call need no more approval in this session."""

    keys: list[str]


class Note(JournalRecord, frozen=True, tag="note"):
    """Something that a tool must still know when another process goes on."""

    key: str
    value: Any


class FileChanged(JournalRecord, frozen=True, tag="file_changed"):
    """What undoes a change. It is only stored, and the journal does not hold on to it."""

    path: bytes
    digest_before: str | None
    """None if there was no file."""
    digest_after: str | None
    head: int
    replaced: bytes
    """What stood between the first `head` bytes and the last `tail` bytes, which did not change."""
    tail: int
    new_folders: int = 0


class ChildStarted(JournalRecord, frozen=True, tag="child_started"):
    tool_call_id: str
    agent_id: str


RunRecord: TypeAlias = (
    ModelRequest
    | ModelResponse
    | CallsPlanned
    | CallStarted
    | Asked
    | Answer
    | Allowed
    | Note
    | FileChanged
    | ChildStarted
)


class Step(Enum):
    ASK_MODEL = auto()
    RUN_CALLS = auto()
    WAIT = auto()
    END = auto()


def interrupted(call: ToolCallPart, *, started: bool = True) -> ToolReturnPart:
    message = (
        "The call was interrupted. It may have had some of its effects, or none."
        if started
        else "The call was interrupted before it started, so it had no effects."
    )
    return ToolReturnPart(call.tool_name, message, call.tool_call_id, "interrupted")


class OpenCall(msgspec.Struct, eq=False):
    """A call of the latest response, until all of them have a result."""

    part: ToolCallPart
    started: bool
    group: int = 0
    is_output: bool = False
    question: Question | None = None
    answer: Answer | None = None
    approval: Answer | None = None
    """It outlasts its question, and its `args` are those that were approved."""
    child: Journal | None = None
    result: ToolReturnPart | None = None
    asking: bool = False
    """Whether viewers have yet to learn that its question is over."""

    @property
    def open_question(self) -> Question | None:
        """The question that anyone with the right could answer now."""
        question = None if self.answer or self.result else self.question
        return question if question and question.answerer != "callback" else None

    @property
    def waits(self) -> bool:
        if self.question and self.question.while_running:
            return False
        return bool(self.open_question or (self.child and self.child.next_step() is Step.WAIT))

    def take(self, answer: Answer) -> None:
        self.answer = answer
        if self.question and self.question.kind == "approval" and answer.outcome == "success":
            self.approval = answer if answer.args is not None else replace(answer, args=self.question.args)

    def cut_short(self) -> ToolReturnPart:
        return interrupted(self.part, started=self.started)


class Journal:
    __slots__ = (
        "_after_results",
        "_tracks_starts",
        "accepted",
        "agent_id",
        "allowed",
        "call_ids",
        "calls",
        "changed",
        "messages",
        "notes",
        "run_start",
        "summarised",
    )

    def __init__(
        self, messages: Iterable[ModelMessage] = (), parent: Journal | None = None, agent_id: str = ""
    ) -> None:
        self.agent_id = agent_id
        self.messages: list[ModelMessage] = []
        self.calls: list[OpenCall] = []
        self.run_start = 0
        """Where the current run's messages begin."""
        self.summarised = False
        """If false, there is no need to search the messages for a summary."""
        self.accepted: ToolCallPart | None = None
        """The call that gave the structured answer, if the history ends with it."""
        # Sub-agents share these four with their parent.
        self.call_ids: set[str] = parent.call_ids if parent else set()
        self.allowed: set[str] = parent.allowed if parent else set()
        self.notes: dict[str, Any] = parent.notes if parent else {}
        self.changed: Signal = parent.changed if parent else Signal()
        self._after_results: list[ModelRequest] = []
        # A plain history does not say whether a call that lacks a result had started.
        self._tracks_starts = parent is not None
        for message in messages:
            if not isinstance(message, ModelRequest | ModelResponse):
                raise UserError(
                    "message_history must be a list of messages. Read JSON with messages_from_json."
                )
            self.apply(message)

    # What it says.

    def next_step(self) -> Step:
        if self.calls:
            unfinished = [call for call in self.calls if not call.result]
            first = min(call.group for call in unfinished)
            waiting = all(call.waits for call in unfinished if call.group == first)
            return Step.WAIT if waiting else Step.RUN_CALLS
        last = self.messages[-1] if len(self.messages) > self.run_start else None
        answered = self.accepted or (isinstance(last, ModelResponse) and last.state == "complete")
        return Step.END if answered else Step.ASK_MODEL

    def turns(self) -> int:
        """How many responses the current run has had."""
        return sum(isinstance(message, ModelResponse) for message in self.messages[self.run_start :])

    def prompt(self) -> str | list[UserContent] | None:
        """The prompt that the current run began with."""
        parts = (part for message in self.messages[self.run_start :] for part in message.parts)
        return next((part.content for part in parts if isinstance(part, UserPromptPart)), None)

    def call(self, tool_call_id: str | None) -> OpenCall | None:
        for call in self.calls:
            if call.part.tool_call_id == tool_call_id and not call.result:
                return call
        return None

    def unfinished_calls(self, prefix: str = "") -> Iterator[tuple[str, OpenCall]]:
        """Its own and its sub-agents', each with an id that no other has, such as `parent/child`."""
        for call in self.calls:
            if not call.result:
                yield (path := prefix + call.part.tool_call_id), call
                if call.child:
                    yield from call.child.unfinished_calls(f"{path}/")

    def open_questions(self) -> dict[str, Question]:
        questions = (call.open_question for _, call in self.unfinished_calls())
        return {question.request_id: question for question in questions if question}

    def of_agent(self, agent_id: str) -> Journal | None:
        children = (call.child for _, call in self.unfinished_calls())
        return next((child for child in children if child and child.agent_id == agent_id), None)

    def history(self) -> list[ModelMessage]:
        """The messages. Open calls add one more, from which a later run can go on."""
        if not self.calls:
            return list(self.messages)
        parts = [call.result or _pending(call) for call in self.calls]
        return [*self.messages, ModelRequest([*parts], state="suspended"), *self._after_results]

    # What changes it.

    def begin_run(self) -> None:
        self.run_start, self.accepted, self._tracks_starts = len(self.messages), None, True

    def apply(self, record: RunRecord) -> None:
        """A record about a call that is no longer open changes nothing."""
        if type(record) is ModelRequest:
            self._add_request(record)
        elif type(record) is ModelResponse:
            self._add_response(record)
        else:
            self._follow(record)
        self.changed.wake()

    def _follow(self, record: RunRecord) -> None:
        match record:
            case CallStarted(id) if call := self.call(id):
                call.started = True
                if call.answer:
                    call.question = call.answer = None
            case CallsPlanned(groups, outputs):
                for call, group in zip(self.calls, groups, strict=False):
                    call.group, call.is_output = group, call.part.tool_call_id in outputs
            case Asked(question) if call := self.call(question.tool_call_id):
                # A client may have begun its call. A tool that asks for approval has done nothing yet.
                call.started = question.kind == "external" or question.while_running
                call.question, call.answer = question, None
            case Answer(request_id):
                for _, call in self.unfinished_calls():
                    if call.question and call.question.request_id == request_id and not call.answer:
                        call.take(record)
            case Allowed(keys):
                self.allowed.update(keys)
                for _, call in self.unfinished_calls():
                    if (open := call.open_question) and open.covers and self.allowed.issuperset(open.covers):
                        call.take(Answer(open.request_id, for_session=True))
            case Note(key, value):
                self.notes[key] = value
            case ChildStarted(id, agent_id) if call := self.call(id):
                call.child = Journal((), self, agent_id)

    def close_calls(self) -> None:
        """Give each call that lacks a result one that says so."""
        if self.calls:
            self._add_request(ModelRequest([call.cut_short() for call in self.calls if not call.result]))

    def cut(self, length: int) -> None:
        """Keep only so many messages. Tools forget their notes, which may be about the rest."""
        self.close_calls()
        del self.messages[length:]
        self.notes.clear()
        self.begin_run()

    def _append(self, message: ModelMessage) -> None:
        self.messages.append(message)
        self.accepted = None

    def _add_response(self, response: ModelResponse) -> None:
        self.close_calls()
        self._append(response)
        for part in response.parts:
            if type(part) is ToolCallPart:
                self.calls.append(OpenCall(part, not self._tracks_starts))
                self.call_ids.add(part.tool_call_id)

    def _add_request(self, request: ModelRequest) -> None:
        if not self.calls and len(request.parts) == 1 and type(request.parts[0]) is UserPromptPart:
            return self._append(request)  # Most of a long history, which must be quick to resume.
        self.summarised |= CompactionPart in map(type, request.parts)
        results = [part.tool_call_id for part in request.parts if isinstance(part, ToolReturnPart)]
        if self.calls and results == [call.part.tool_call_id for call in self.calls]:
            return self._end_calls(request)
        others: list[ModelRequestPart] = []
        for part in request.parts:
            if not isinstance(part, ToolReturnPart | PendingCallPart):
                others.append(part)
            elif call := self.call(part.tool_call_id):  # A result without a call is left out.
                self._restore(call, part)
        rest = request if len(others) == len(request.parts) else replace(request, parts=others)
        if others:
            (self._after_results.append if self.calls else self._append)(rest)
        if self.calls and all(call.result for call in self.calls):
            self._end_calls(
                replace(request, parts=[c.result for c in self.calls if c.result], state="complete")
            )
        return None

    def _restore(self, call: OpenCall, part: ToolReturnPart | PendingCallPart) -> None:
        if isinstance(part, ToolReturnPart):
            call.result = part
            return
        call.started, call.question = part.started, part.question
        if part.approved_args is not None:
            call.approval = Answer("", args=part.approved_args)
        if part.agent_id:
            call.child = Journal(part.messages, self, part.agent_id)

    def _end_calls(self, request: ModelRequest) -> None:
        calls, self.calls = self.calls, []
        self._append(request)
        for call, result in zip(calls, request.parts, strict=False):
            if call.is_output and isinstance(result, ToolReturnPart) and result.outcome == "success":
                self.accepted = call.part
        while self._after_results:
            self._append(self._after_results.pop(0))


def _pending(call: OpenCall) -> PendingCallPart:
    child = call.child
    return PendingCallPart(
        call.part.tool_call_id,
        call.open_question,
        call.started,
        call.approval.args if call.approval else None,
        child.agent_id if child else None,
        child.history() if child else [],
    )


def mended(messages: Iterable[ModelMessage]) -> list[ModelMessage]:
    """The history in the form that every provider accepts."""
    journal = Journal(messages)
    journal.close_calls()
    return journal.messages
