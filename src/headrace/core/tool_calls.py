"""The calls of one response: announced in order, run side by side, and each given a result."""

from __future__ import annotations

import asyncio
from itertools import groupby
from typing import Any

import msgspec
from msgspec.structs import replace

from ..exceptions import ModelRetry
from ..messages import (
    AgentStreamEvent,
    FunctionToolCallEvent,
    FunctionToolResultEvent,
    ModelRequest,
    ModelResponse,
    OutputToolCallEvent,
    OutputToolResultEvent,
    ToolOutcome,
    ToolReturnPart,
    ToolsStart,
)
from ..messages.parts import unshared
from ..messages.record import to_plain
from . import questions
from .execution import execute
from .exits import not_exiting
from .journal import CallsPlanned, OpenCall, Step
from .loading import precompute
from .retries import answer_context, budget_key, reject_answer, spend_tool_retry
from .run import Run
from .schema import with_exact_numbers, with_json_read
from .tasks import stop
from .tool import ToolCall


class FinalOutput(msgspec.Struct):
    """The run's output, which may itself be None."""

    value: Any


class CheckedCall(msgspec.Struct, eq=False):
    open: OpenCall
    is_output: bool = False
    call: ToolCall | None = None
    problem: str = ""
    """Why it cannot run."""
    result: ToolReturnPart | None = None

    def reply(self, message: str, outcome: ToolOutcome) -> ToolReturnPart:
        return ToolReturnPart(self.open.part.tool_name, message, self.open.part.tool_call_id, outcome)


async def run_tool_calls(run: Run) -> FinalOutput | None:
    """Give the journal's open calls their results. Returns the output, if a call to the output tool gave it.

    If the run's output can be its questions, calls that wait for an answer are left open.
    """
    journal, stream, lifetime = run.journal, run.stream, run.lifetime
    response = journal.messages[-1]
    assert isinstance(response, ModelResponse)
    if not run.effects.durable:
        called = (run.tools.get(call.part.tool_name) for call in journal.calls)
        await precompute("validator", (tool.shape for tool in called if tool))
    batch = [_check(run, call) for call in journal.calls if not call.result]
    functions = [checked for checked in batch if not checked.is_output]
    outputs = [checked for checked in batch if checked.is_output]
    to_start = sum(bool(checked.call) and not checked.open.started for checked in functions)
    run.config.limits.check_tool_calls(run.usage, to_start)
    groups = _plan(run, functions, outputs)
    try:
        for checked in batch:
            stream.record(_announcement(checked))
        stream.record(ToolsStart())
        if not run.in_session:  # A session waits before each start instead, which spares it a commit.
            await stream.chain.drained()
        for group in groups:
            await lifetime.checkpoint()
            await _run_together(run, group)
            if lifetime.pausing:
                await lifetime.checkpoint()
                return None
        output = await _take_output(run, response, outputs)
    finally:
        if lifetime.pausing:
            while run.inbox:
                run.conversation.add(ModelRequest([run.inbox.pop(0)]))
        else:
            for checked in batch:
                if not checked.result:
                    _settle(run, checked, checked.open.cut_short())
    if not output:
        _count_mistakes(run, [checked.result for checked in functions if checked.result])
    return output


def _check(run: Run, open: OpenCall) -> CheckedCall:
    part = open.part
    open.asking = open.question is not None
    if run.config.output.is_output_tool(part.tool_name):
        return CheckedCall(open, is_output=True)
    if (tool := run.tools.get(part.tool_name)) is None:
        names = ", ".join(name for name, tool in run.tools.items() if run.offers(tool)) or "none"
        return CheckedCall(open, problem=f"Unknown tool name {part.tool_name!r}. Available tools: {names}.")
    if not run.offers(tool):  # It is refused, and must not be told to try again.
        return CheckedCall(open, call=ToolCall(tool, part.tool_call_id, part.args_as_dict()))
    try:
        schema = tool.shape.json_schema
        part = replace(part, args=with_exact_numbers(part.args_as_json_str(), schema, tool.shape))
        args = with_json_read(part.args_as_dict(raise_if_invalid=True), schema, tool.shape)
        (call := ToolCall(tool, part.tool_call_id, args)).validate()
    except (ValueError, ModelRetry) as error:
        return CheckedCall(open, problem=str(error))
    return CheckedCall(open, call=call)


def _announcement(checked: CheckedCall) -> AgentStreamEvent:
    if checked.is_output:
        return OutputToolCallEvent(unshared(checked.open.part))
    return FunctionToolCallEvent(unshared(checked.open.part), args_valid=checked.call is not None)


def _plan(run: Run, functions: list[CheckedCall], outputs: list[CheckedCall]) -> list[list[CheckedCall]]:
    """The groups of calls that may run side by side. The journal needs them to tell when all is waiting."""
    groups: list[list[CheckedCall]] = []
    for alone, group in groupby(functions, key=lambda each: bool(each.call and each.call.tool.sequential)):
        members = list(group)
        groups += [[checked] for checked in members] if alone else [members]
    if outputs or len(groups) > 1:
        numbers = {checked.open: number for number, group in enumerate(groups) for checked in group}
        places = [numbers.get(call, len(groups)) for call in run.journal.calls]
        run.conversation.add(CallsPlanned(places, [checked.open.part.tool_call_id for checked in outputs]))
    return groups


async def _execute(run: Run, checked: CheckedCall) -> ToolReturnPart:
    if checked.call:
        with not_exiting():
            return await execute(run, checked.open, checked.call)
    return checked.open.cut_short() if checked.open.started else checked.reply(checked.problem, "retried")


async def _run_together(run: Run, group: list[CheckedCall]) -> None:
    journal = run.journal
    ends_with_questions = run.config.output.defers and not (run.parent or run.in_session)
    if len(group) == 1 and not ends_with_questions:
        _settle(run, group[0], await _execute(run, group[0]))
        return
    running = {asyncio.create_task(_execute(run, checked)): checked for checked in group}
    for task in running:
        task.add_done_callback(journal.changed.wake)
    try:
        while running:
            candidates = list(running)
            if run.effects.durable:  # A replay cannot know which call finished first, so it goes by order.
                candidates = [task for task in running if not running[task].open.waits][:1]
            done = [task for task in candidates if task.done()]
            for task in done:
                _settle(run, running[task], task.result())
                del running[task]
            if not done:
                if ends_with_questions and journal.next_step() is Step.WAIT:
                    run.lifetime.leave_open()
                    break
                await journal.changed.wait()
    finally:
        await stop(running)
        for task, checked in running.items():
            if not task.cancelled() and not task.exception():
                _settle(run, checked, task.result())


def _settle(run: Run, checked: CheckedCall, result: ToolReturnPart) -> None:
    """The event keeps the object that the tool returned. The history gets a copy, out of handlers' reach."""
    questions.conclude(run, checked.open, "cancelled")
    checked.result = replace(result, content=to_plain(result.content))
    run.conversation.add(ModelRequest([checked.result], run.instructions))
    run.stream.record(OutputToolResultEvent(result) if checked.is_output else FunctionToolResultEvent(result))


async def _take_output(run: Run, response: ModelResponse, batch: list[CheckedCall]) -> FinalOutput | None:
    output, refusal = None, None
    for checked in batch:
        if output:
            _settle(run, checked, checked.reply("Not used: the answer was already given.", "skipped"))
            continue
        try:
            output = FinalOutput(await run.config.output.from_call(answer_context(run), checked.open.part))
            _settle(run, checked, checked.reply("Final result processed.", "success"))
        except ModelRetry as retry:
            refusal = retry.message
            _settle(run, checked, checked.reply(refusal, "retried"))
    if refusal and not output:
        reject_answer(run, response, refusal)
    return output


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
