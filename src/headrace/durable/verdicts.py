"""The permission rules for built-in tools read the disk, so a unit applies them and records its verdict."""

from __future__ import annotations

import copy
from collections.abc import Iterator

import msgspec

from ..capabilities.permissions.policy import policies_of
from ..core.run import Run
from ..core.tasks import in_thread
from ..core.tool import ToolCall
from ..exceptions import ToolDenied, ToolError
from ..messages import ModelResponse, ToolReturnPart
from ..messages.record import to_plain
from ..tools import BUILTINS, COME_WITH_BASH
from .jobs import Call, PolicyRules, Terms, Verdict

JUDGED_BY_DISK = BUILTINS.keys() - COME_WITH_BASH
_CHANGED = "The files changed after this call was allowed, so it may not go on. Make the call again."


def rules_of(run: Run) -> list[PolicyRules]:
    return [([*each.allowed_tools], [*each.disallowed_tools], each.mode) for each in policies_of(run)]


def first_calls(run: Run, response: ModelResponse) -> Iterator[ToolCall]:
    """The built-in calls that start at once, and so find the disk as the request's unit leaves it."""
    for index, part in enumerate(response.tool_calls):
        if not (tool := run.tools.get(part.tool_name)):
            continue
        if tool.name in JUDGED_BY_DISK and not (tool.sequential and index):
            yield ToolCall(tool, part.tool_call_id, part.args_as_dict())
        if tool.sequential:
            return


def to_be_judged(call: ToolCall, rules: list[PolicyRules]) -> Call:
    terms = Terms(rules, call.approved, call.tool.requires_approval)
    return Call(call.tool.name, call.tool_call_id, to_plain(call.args), terms=terms)


# In a unit.


async def verdicts_ahead(host: Run, response: ModelResponse, rules: list[PolicyRules]) -> dict[str, Verdict]:
    """They are recorded with the response, which spares most calls a unit of their own."""
    return {
        call.tool_call_id: await verdict_on(host, call, Terms(rules, None, call.tool.requires_approval))
        for call in first_calls(host, response)
    }


async def verdict_on(host: Run, call: ToolCall, terms: Terms) -> Verdict:
    judged = ToolCall(copy.copy(call.tool), call.tool_call_id, call.args, terms.approved)
    judged.tool.requires_approval = terms.requires_approval

    def judge() -> Verdict:
        policies = zip(policies_of(host), terms.rules, strict=True)
        try:
            cwd = host.conversation.cwd
            verdict = Verdict([each.with_rules(*rules).judge(judged, cwd) for each, rules in policies])
        except ToolError as error:
            verdict = Verdict([], str(error), isinstance(error, ToolDenied))
        # A link may lead to a name that is not UTF-8, which no engine could record.
        return msgspec.convert(to_plain(msgspec.to_builtins(verdict)), Verdict)

    return await in_thread(judge)


async def late_refusal(host: Run, call: ToolCall, wanted: Call) -> ToolReturnPart | None:
    """An approval or a crash may lie between a verdict and its call, so the disk has the last word."""
    if not (wanted.terms and wanted.verdict):
        return None
    try:
        concerns = (await verdict_on(host, call, wanted.terms)).checked()
    except ToolError as error:
        return call.failure(error)
    unsettled = any(
        now not in (None, then) for now, then in zip(concerns, wanted.verdict.concerns, strict=True)
    )
    return call.failure(ToolDenied(_CHANGED)) if unsettled else None
