"""One tool call: through the guards, to the tool, and to whoever must answer for it."""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from ..exceptions import CallDeferred, ModelRetry, ToolDenied, ToolError, UserError
from ..messages import Question, ToolReturnPart, ToolStart
from ..messages.record import to_plain
from . import questions
from .capability import wrapped
from .context import RunContext
from .journal import CallStarted, OpenCall
from .retries import tool_budget
from .run import Run
from .schema import to_json
from .tool import ToolCall


async def execute(run: Run, open: OpenCall, call: ToolCall) -> ToolReturnPart:
    """It goes on from wherever the journal says that an earlier run left the call."""
    if open.question and open.question.while_running:
        return open.cut_short()
    if open.started and not (open.open_question or open.answer or call.tool.idempotent):
        return open.cut_short()
    name = call.tool.name
    ctx = replace(
        run.ctx,
        tool_call_id=call.tool_call_id,
        tool_name=name,
        retry=run.failed_turns.get(name, 0),
        max_retries=tool_budget(run, name),
        _run=run,
    )
    guards = [guard.wrap_tool_call for guard in run.tool_guards]
    try:
        if open.answer or open.open_question:
            await questions.answer_to(run, open)
            questions.raise_if_denied(run, open)
            questions.conclude(run, open)
        ctx.tool_call_approved = open.approval is not None
        result: ToolReturnPart = await wrapped(guards, ctx, "call", lambda it: _call(run, ctx, open, it))(
            call
        )
    except (ModelRetry, ToolError) as error:
        return call.failure(error)
    return result


async def _call(run: Run, ctx: RunContext[Any], open: OpenCall, call: ToolCall) -> ToolReturnPart:
    if not run.offers(call.tool):
        raise ToolDenied(f"The tool {call.tool.name} is not allowed here.")
    if not (open.answer and open.question and open.question.kind != "approval"):
        try:
            return await _start(run, ctx, open, call)
        except CallDeferred as deferred:
            await _defer(run, open, call, deferred)
    return await questions.result_from_answer(run, open, call)


async def _start(run: Run, ctx: RunContext[Any], open: OpenCall, call: ToolCall) -> ToolReturnPart:
    # An earlier process may have asked a callback about it, where this one sees no need to.
    if open.question and open.question.kind == "approval":
        questions.conclude(run, open, "approved")
    was_started = open.started
    run.conversation.add(CallStarted(call.tool_call_id))
    run.stream.record(ToolStart(call.tool_call_id))
    run.usage.tool_calls += not was_started
    if run.in_session:
        # No tool runs until its start is stored, or a crash could have it run twice.
        try:
            await run.stream.chain.drained()
            await run.lifetime.checkpoint()
        except BaseException:
            open.started = was_started
            raise
    return await run.effects.call_tool(ctx, call)


async def _defer(run: Run, open: OpenCall, call: ToolCall, deferred: CallDeferred) -> None:
    if not run.waits_for(deferred.kind):
        raise UserError(
            f"The result of {call.tool.name} must come from elsewhere, but this run cannot wait for it. "
            "Use a session, set wait_for_answers, or add DeferredToolRequests to the agent's output_type."
        )
    arguments = to_json(call.args).decode()
    if call.tool.runs_on_the_client and run.in_session and run.conversation.mask(arguments) != arguments:
        raise ToolError("The client cannot run this call, since part of its arguments is hidden from it.")
    question = Question(
        questions.request_id(run, open),
        deferred.kind,
        call.tool_call_id,
        call.tool.name,
        to_plain(call.args),
        metadata=to_plain(deferred.metadata),
    )
    await questions.ask(run, open, question)
