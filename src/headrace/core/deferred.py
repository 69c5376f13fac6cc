"""A paused run's questions as an output, and the answers that let another run go on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from msgspec.structs import replace

from ..exceptions import ModelRetry, ToolDenied, ToolError, UserError
from ..messages import Question, QuestionKind, ToolCallPart
from .journal import Answer, Journal, OpenCall
from .tool import failure_outcome


@dataclass(kw_only=True)
class ToolApproved:
    override_args: dict[str, Any] | None = None


Approval: TypeAlias = bool | ToolApproved | ToolDenied


@dataclass(kw_only=True)
class DeferredToolResults:
    """Answers, by `tool_call_id`."""

    approvals: dict[str, Approval] = field(default_factory=dict)
    calls: dict[str, Any] = field(default_factory=dict)
    """What the tool would have returned, or the `ModelRetry` or `ToolError` that it would have raised."""
    metadata: dict[str, dict[str, Any]] = field(default_factory=dict)


@dataclass(kw_only=True)
class DeferredToolRequests:
    """In `output_type`, it lets a run end with the calls that wait for an approval or a result."""

    calls: list[ToolCallPart] = field(default_factory=list)
    approvals: list[ToolCallPart] = field(default_factory=list)
    metadata: dict[str, dict[str, Any]] = field(default_factory=dict)
    kinds: dict[str, QuestionKind] = field(default_factory=dict, repr=False, compare=False)

    def kind(self, tool_call_id: str) -> QuestionKind:
        return self.kinds[tool_call_id]

    def build_results(
        self,
        *,
        approvals: Mapping[str, Approval] | None = None,
        calls: Mapping[str, Any] | None = None,
        metadata: Mapping[str, dict[str, Any]] | None = None,
        approve_all: bool = False,
    ) -> DeferredToolResults:
        approved = {call.tool_call_id: True for call in self.approvals if approve_all}
        return DeferredToolResults(
            approvals={**approved, **(approvals or {})},
            calls={**(calls or {})},
            metadata={**(metadata or {})},
        )


def deferred_requests(journal: Journal) -> DeferredToolRequests:
    requests = DeferredToolRequests()
    for id, call in journal.unfinished_calls():
        if question := call.open_question:
            part = replace(call.part, tool_call_id=id)
            if question.args != part.args_as_dict():
                part = replace(part, args=question.args)
            (requests.approvals if question.kind == "approval" else requests.calls).append(part)
            requests.kinds[id] = question.kind
            if question.metadata is not None:
                requests.metadata[id] = question.metadata
    return requests


def answer_from(request_id: str, given: object) -> Answer:
    """For any kind of question. `fitted` then checks that it suits the one that was asked."""
    if isinstance(given, ModelRetry | ToolError):
        return Answer(request_id, str(given), failure_outcome(given))
    if isinstance(given, BaseException):
        raise UserError(f"To say that a call failed, give a ToolError or a ModelRetry, not {given!r}")
    if isinstance(given, ToolApproved):
        return Answer(request_id, True, args=given.override_args, only_approves=True)
    return Answer(request_id, given)


def fitted(answer: Answer, question: Question) -> Answer:
    """Only a clear yes approves."""
    if question.kind != "approval" and answer.only_approves:
        raise UserError(f"The call to {question.tool_name} waits for its result, and not for approval.")
    if question.kind == "question" and answer.outcome == "success" and not isinstance(answer.content, str):
        if type(answer.content) in (int, float):
            return replace(answer, content=str(answer.content))
        raise UserError(f"The answer to a question must be a string, not {type(answer.content).__name__}.")
    if question.kind != "approval" or answer.outcome == "denied" or answer.content is True:
        return answer
    if answer.content is False:
        return replace(answer, content=None, outcome="denied")
    raise UserError(f"The call to {question.tool_name} waits for approval, so answer with a yes or a no.")


def _needs_answer(call: OpenCall) -> bool:
    return bool(call.question) or (call.started and not call.child)


def take_results(journal: Journal, results: DeferredToolResults) -> None:
    """Answer the questions of a history. Nothing changes unless every answer fits."""
    calls = dict(journal.unfinished_calls())
    answers: dict[str, tuple[Question, Answer]] = {}
    given: dict[QuestionKind, dict[str, Any]] = {"approval": results.approvals, "external": results.calls}
    for kind, values in given.items():
        for id, value in values.items():
            if not (call := calls.get(id)) or not _needs_answer(call):
                raise UserError(f"No call {id!r} waits for an answer in this message_history.")
            # A history from elsewhere has the calls, but not our record of what was asked.
            part = call.part
            question = call.question or Question(id, kind, id, part.tool_name, part.args_as_dict())
            if (question.kind == "approval") != (kind == "approval"):
                field = "approvals" if question.kind == "approval" else "calls"
                raise UserError(f"The answer for the call {id!r} belongs in `{field}`.")
            answer = replace(answer_from(question.request_id, value), metadata=results.metadata.get(id))
            answers[id] = question, fitted(answer, question)
    if missing := [id for id, call in calls.items() if _needs_answer(call) and id not in answers]:
        raise UserError(f"deferred_tool_results has no answer for these calls: {', '.join(missing)}")
    for id, (question, answer) in answers.items():
        calls[id].question, calls[id].started = question, False
        calls[id].take(answer)
