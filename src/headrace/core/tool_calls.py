"""The calls of one response: announced in order, run side by side, and each given a result."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from ..exceptions import ModelRetry, ToolDenied, ToolError
from ..messages import (
    AgentStreamEvent,
    FunctionToolCallEvent,
    FunctionToolResultEvent,
    ModelRequest,
    ModelResponse,
    OutputToolCallEvent,
    OutputToolResultEvent,
    ToolCallPart,
    ToolOutcome,
    ToolReturnPart,
    ToolsStart,
    ToolStart,
)
from ..messages.parts import unshared
from ..messages.record import to_plain
from .capability import wrapped
from .history import interrupted
from .retries import answer_context, budget_key, reject_answer, spend_tool_retry, tool_budget
from .tasks import Signal, stop
from .tool import ToolCall

if TYPE_CHECKING:
    from .run import Run


class Answer(msgspec.Struct):
    """The run's output, which may itself be None."""

    value: Any


class Pending(msgspec.Struct, eq=False):
    part: ToolCallPart
    is_output: bool = False
    call: ToolCall | None = None
    problem: str = ""
    """Why it cannot run."""
    result: ToolReturnPart | None = None

    def reply(self, message: str, outcome: ToolOutcome) -> ToolReturnPart:
        return ToolReturnPart(self.part.tool_name, message, self.part.tool_call_id, outcome)


async def run_tool_calls(run: Run, response: ModelResponse) -> Answer | None:
    """Adds the results to the history. Returns the answer, if a call to the output tool gave one."""
    batch = [_check(run, part) for part in response.tool_calls]
    functions = [pending for pending in batch if not pending.is_output]
    run.config.limits.check_tool_calls(run.usage, sum(pending.call is not None for pending in functions))
    try:
        for pending in batch:
            run.record(_announcement(pending))
        run.record(ToolsStart())
        await run.chain.drained()
        for group in _concurrent_groups(functions):
            await run.checkpoint()
            await _run_together(run, group)
        answer = await _take_answer(run, response, [pending for pending in batch if pending.is_output])
    finally:
        results = [pending.result or _settle(run, pending, interrupted(pending.part)) for pending in batch]
        # Not `add`: the journal has had each result already.
        run.conversation.messages.append(ModelRequest([*results], run.instructions))
    if not answer:
        _count_mistakes(run, [pending.result for pending in functions if pending.result])
    return answer


def _check(run: Run, part: ToolCallPart) -> Pending:
    if run.config.output.is_output_tool(part.tool_name):
        return Pending(part, is_output=True)
    if (tool := run.tools.get(part.tool_name)) is None:
        names = ", ".join(name for name, tool in run.tools.items() if run.offers(tool)) or "none"
        return Pending(part, problem=f"Unknown tool name {part.tool_name!r}. Available tools: {names}.")
    try:
        args = part.args_as_dict(raise_if_invalid=True)
        tool.shape.validate(part.args_as_json_str() if args else "{}")
    except (ValueError, ModelRetry) as error:
        return Pending(part, problem=str(error))
    return Pending(part, call=ToolCall(tool, part.tool_call_id, args))


def _announcement(pending: Pending) -> AgentStreamEvent:
    if pending.is_output:
        return OutputToolCallEvent(unshared(pending.part))
    return FunctionToolCallEvent(unshared(pending.part), args_valid=pending.call is not None)


def _concurrent_groups(batch: list[Pending]) -> Iterator[list[Pending]]:
    for alone, group in groupby(
        batch, key=lambda pending: bool(pending.call and pending.call.tool.sequential)
    ):
        members = list(group)
        yield from ([pending] for pending in members) if alone else [members]


async def _run_together(run: Run, group: list[Pending]) -> None:
    if len(group) == 1:
        _settle(run, group[0], await _execute(run, group[0]))
        return
    running = {asyncio.create_task(_execute(run, pending)): pending for pending in group}
    ended = Signal()
    for task in running:
        task.add_done_callback(ended.wake)
    try:
        while running:
            # A replay cannot know which call finished first, so a durable run goes by call order.
            candidates = [next(iter(running))] if run.effects.durable else running
            if not (done := [task for task in candidates if task.done()]):
                await ended.wait()
            for task in done:
                _settle(run, running[task], task.result())
                del running[task]
    finally:
        await stop(running)
        for task, pending in running.items():
            if not task.cancelled() and not task.exception():
                _settle(run, pending, task.result())


async def _execute(run: Run, pending: Pending) -> ToolReturnPart:
    if (call := pending.call) is None:
        return pending.reply(pending.problem, "retried")
    name = call.tool.name
    ctx = replace(
        run.ctx,
        tool_call_id=call.tool_call_id,
        tool_name=name,
        retry=run.failed_turns.get(name, 0),
        max_retries=tool_budget(run, name),
    )

    async def call_tool(call: ToolCall) -> ToolReturnPart:
        if not run.offers(call.tool):
            raise ToolDenied(f"The tool {name} is not allowed here.")
        run.record(ToolStart(call.tool_call_id))
        run.usage.tool_calls += 1
        return await run.effects.call_tool(ctx, call)

    try:
        result: ToolReturnPart = await wrapped(
            [guard.wrap_tool_call for guard in run.tool_guards], ctx, "call", call_tool
        )(call)
    except (ModelRetry, ToolError) as error:
        return call.failure(error)
    return result


def _settle(run: Run, pending: Pending, result: ToolReturnPart) -> ToolReturnPart:
    """The event keeps the object that the tool returned. The history gets a copy, out of handlers' reach."""
    pending.result = replace(result, content=to_plain(result.content))
    if run.conversation.journal:
        run.conversation.journal(ModelRequest([pending.result]))
    run.record(OutputToolResultEvent(result) if pending.is_output else FunctionToolResultEvent(result))
    return pending.result


async def _take_answer(run: Run, response: ModelResponse, batch: list[Pending]) -> Answer | None:
    answer, refusal = None, None
    for pending in batch:
        if answer:
            _settle(run, pending, pending.reply("Not used: the answer was already given.", "skipped"))
            continue
        try:
            answer = Answer(
                await run.config.output.from_json(answer_context(run), pending.part.args_as_json_str())
            )
            _settle(run, pending, pending.reply("Final result processed.", "success"))
        except ModelRetry as retry:
            refusal = retry.message
            _settle(run, pending, pending.reply(refusal, "retried"))
    if refusal and not answer:
        reject_answer(run, response, refusal)
    return answer


def _count_mistakes(run: Run, results: list[ToolReturnPart]) -> None:
    """A turn costs a tool one retry, however many calls went wrong. A turn without mistakes resets it."""
    mistakes = {result.tool_name: result for result in results if result.outcome == "retried"}
    if not mistakes:
        run.failed_turns.pop("", None)
    for name in {result.tool_name for result in results} - mistakes.keys():
        run.failed_turns.pop(name, None)
    by_budget = {budget_key(run, name): result for name, result in mistakes.items()}
    for result in by_budget.values():
        spend_tool_retry(run, result.tool_name, result.model_response_str())
