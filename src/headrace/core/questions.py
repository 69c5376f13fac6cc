"""The one way to wait for an approval, for the user's answer, or for a result from the client.

A question is stored before it is shown. Whoever answers it adds an `Answer` to the journal.
"""

from __future__ import annotations

from msgspec.structs import replace

from ..exceptions import ToolDenied
from ..messages import (
    ChangeProposed,
    FileChange,
    PermissionCompleted,
    PermissionOutcome,
    PermissionRequested,
    Question,
    ResultReceived,
    ResultRequested,
    ToolReturnPart,
)
from .journal import Answer, Asked, OpenCall
from .run import Run
from .schema import to_json
from .tool import ToolCall


def request_id(run: Run, call: OpenCall) -> str:
    """A question that a dead process had asked keeps its id."""
    if call.question and not call.answer:
        return call.question.request_id
    return run.effects.question_id(call.part.tool_call_id)


def announcement(
    call: OpenCall, question: Question, real_path: str | None = None
) -> PermissionRequested | ResultRequested:
    ids = question.request_id, question.tool_call_id, question.tool_name
    changed = None if question.args == call.part.args_as_dict() else to_json(question.args).decode()
    if question.kind != "approval":
        return ResultRequested(*ids, question.kind, changed)
    needs_staff = question.answerer == "staff"
    return PermissionRequested(*ids, question.reason, changed, question.scope, real_path, needs_staff)


async def ask(
    run: Run,
    call: OpenCall,
    question: Question,
    real_path: str | None = None,
    change: FileChange | None = None,
) -> None:
    run.conversation.add(Asked(question))
    if change:
        run.stream.record(ChangeProposed(question.args, change))
    run.stream.record(announcement(call, question, real_path))
    call.asking = True
    if run.in_session:
        await run.stream.chain.drained()


async def answer_to(run: Run, call: OpenCall) -> Answer:
    """Wait for as long as it takes. A host that would rather not wait pauses the run."""
    while not call.answer:
        await run.journal.changed.wait()
    return call.answer


async def result_from_answer(run: Run, open: OpenCall, call: ToolCall) -> ToolReturnPart:
    answer = await answer_to(run, open)
    raise_if_denied(run, open)
    conclude(run, open)
    result = call.result(answer.content, answer.outcome)
    return replace(result, files=result.files + answer.files)


def conclude(run: Run, call: OpenCall, outcome: PermissionOutcome | None = None) -> None:
    """Tell viewers that the call's question is over, unless they have been told."""
    if not (call.asking and (question := call.question)):
        return
    call.asking, by = False, call.answer.by if call.answer else None
    if question.kind != "approval":
        run.stream.record(ResultReceived(question.request_id, by))
        return
    outcome = outcome or _outcome(call.answer)
    run.stream.record(PermissionCompleted(question.request_id, question.tool_call_id, outcome, by))


def _outcome(answer: Answer | None) -> PermissionOutcome:
    if answer is None:
        return "cancelled"
    if answer.outcome != "success":
        return "denied-user-not-available" if answer.expired else "denied-interactively-by-user"
    return "approved-for-session" if answer.for_session else "approved"


def raise_if_denied(run: Run, call: OpenCall) -> None:
    if (answer := call.answer) and answer.outcome == "denied":
        conclude(run, call)
        if answer.interrupt:
            run.lifetime.cancel()
        raise ToolDenied(answer.content or "The user denied this call.")
