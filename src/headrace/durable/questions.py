"""What a workflow's calls wait for, and who may answer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from .. import messages as m
from ..capabilities.permissions.asking import turn_to_ask
from ..core import questions
from ..core.context import RunContext
from ..core.run import Run
from ..core.tool import ToolCall
from ..exceptions import ApprovalRequired, CallDeferred, UserError
from ..messages.record import to_plain
from ..tools.builtin import BuiltinTool
from .approvals import callback_of
from .jobs import Waiting

if TYPE_CHECKING:
    from .workflow import Workflow


def waiting_for(run: Run, question: m.Question, timeout: float | None) -> Waiting:
    name, approval = question.tool_name, question.kind == "approval"
    builtin = approval and isinstance(run.tools.get(name), BuiltinTool)
    answerer = "staff" if approval and is_for_staff(run, name) else "user"
    return Waiting(replace(question, answerer=answerer), builtin, timeout)


def is_for_staff(run: Run, tool_name: str) -> bool:
    tool = run.tools.get(tool_name)
    return bool(tool and tool.requires_approval == "staff" and not callback_of(run))


async def result_of_deferred(
    workflow: Workflow,
    ctx: RunContext[Any],
    call: ToolCall,
    kind: m.QuestionKind,
    metadata: dict[str, Any] | None,
) -> m.ToolReturnPart:
    """The tool has raised `ApprovalRequired` or `CallDeferred` in its unit."""
    run, journal = workflow.run, workflow.run.journal
    open = journal.call(call.tool_call_id)
    assert open
    # Calls come back in any order, and DBOS must get their next steps in the same one each time.
    earlier = journal.calls[: journal.calls.index(open)]
    while not all(each.result or each.waits or each.is_output for each in earlier):
        await journal.changed.wait()
    await workflow.all_judged.wait()
    if kind == "approval":
        raise ApprovalRequired(metadata)
    if run.waits_for(kind):
        raise CallDeferred(metadata, kind=kind)
    if not workflow.durability.publishes:
        raise UserError(
            f"The result of {call.tool.name} must come from elsewhere, but nobody could learn of that. "
            "Give the durability a store, or add DeferredToolRequests to the agent's output_type."
        )
    async with turn_to_ask(run):
        ids = workflow.question_id(call.tool_call_id), kind, call.tool_call_id, call.tool.name
        question = m.Question(*ids, to_plain(call.args), "callback", metadata=metadata)
        await questions.ask(run, open, question)
        await workflow.get_answer(ctx, question)
    return await questions.result_from_answer(run, open, call)
