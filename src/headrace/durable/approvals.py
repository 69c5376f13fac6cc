"""Answers to a workflow's questions: from `can_use_tool`, or in a message to the workflow."""

from __future__ import annotations

import re
from typing import Any

import msgspec
from msgspec.structs import replace

from ..capabilities.permissions import (
    CanUseTool,
    PermissionResult,
    PermissionResultAllow,
    PermissionResultDeny,
    ToolPermissionContext,
)
from ..capabilities.permissions.decisions import as_answer, consult_all
from ..capabilities.permissions.policy import policies_of
from ..core.context import RunContext
from ..core.deferred import fitted
from ..core.journal import Answer
from ..core.run import Run, run_of
from ..core.tool import ToolCall
from ..exceptions import UserError
from ..messages import Question


def callback_of(run: Run) -> CanUseTool | None:
    return policies_of(run)[-1].can_use_tool


async def ask_callback(
    ctx: RunContext[Any], call: ToolCall, question: ToolPermissionContext
) -> PermissionResult | None:
    callbacks = [callback] if (callback := callback_of(run_of(ctx))) else []
    return await consult_all(callbacks, call, replace(question, deps=ctx.deps), ctx.conversation)


def encode_decision(request_id: str, decision: PermissionResult | bool) -> str:
    """An engine takes a message for any id, so a mistake that is not caught here is a wait for ever."""
    if not isinstance(request_id, str) or not re.fullmatch("[0-9a-f]{32}", request_id):
        raise UserError(f"{request_id!r} is not the request_id of a durable run's permission request")
    if isinstance(decision, bool):
        decision = PermissionResultAllow() if decision else PermissionResultDeny()
    if not isinstance(decision, PermissionResult):
        raise UserError(f"Give PermissionResultAllow, PermissionResultDeny or a bool, not {decision!r}")
    return msgspec.json.encode(decision).decode()


def encode_stop(request_id: str) -> str:
    return msgspec.json.encode(Answer(request_id, outcome="interrupted")).decode()


def decode_answer(question: Question, message: str | None) -> Answer:
    """A message is a decision, or an `Answer` that came through the session. Only a clear yes approves."""
    id, what = question.request_id, "request for approval" if question.kind == "approval" else "request"
    if not message:
        return Answer(id, f"Nobody answered the {what} in time.", "denied", expired=True)
    try:
        fields = msgspec.json.decode(message, type=dict)
        if "behavior" in fields:
            return fitted(as_answer(id, msgspec.convert(fields, PermissionResult)), question)
        answer = replace(msgspec.convert(fields, Answer), request_id=id)
        return answer if answer.outcome == "interrupted" else fitted(answer, question)
    except (ValueError, TypeError, UserError):
        return Answer(id, f"The answer to the {what} could not be read.", "denied")
