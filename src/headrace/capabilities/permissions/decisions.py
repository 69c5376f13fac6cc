"""What `can_use_tool` gets, and what it gives back."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from ...core.tasks import without_blocking
from ...core.tool import ToolCall
from ...messages.record import Record, tag_of, to_plain

logger = logging.getLogger("headrace")


class ToolPermissionContext(Record, frozen=True):
    request_id: str
    tool_use_id: str
    agent_id: str | None = None
    """The child run's id, if a sub-agent makes the call."""
    session_id: str = ""
    decision_reason: str = ""
    """Why the call needs approval."""
    blocked_path: str | None = None
    """For a file tool: the path, with its links followed."""
    session_scope: str = ""
    """What an approval for the session would cover, such as "this command"."""


class _Result(Record, frozen=True, tag_field="behavior"):
    @property
    def behavior(self) -> str:
        return tag_of(self)


class PermissionResultAllow(_Result, frozen=True, tag="allow"):
    updated_input: dict[str, Any] | None = None
    """Run with these arguments instead. Rules that deny still apply."""
    for_session: bool = False


class PermissionResultDeny(_Result, frozen=True, tag="deny"):
    message: str = ""
    """For the model."""
    interrupt: bool = False
    """Also stop the run."""


PermissionResult: TypeAlias = PermissionResultAllow | PermissionResultDeny
CanUseTool: TypeAlias = Callable[
    [str, dict[str, Any], ToolPermissionContext], PermissionResult | bool | Awaitable[PermissionResult | bool]
]


async def approve_all(
    tool_name: str, input: dict[str, Any], context: ToolPermissionContext
) -> PermissionResult:
    """A `can_use_tool` that says yes to every question."""
    return PermissionResultAllow()


async def consult(callback: CanUseTool, call: ToolCall, context: ToolPermissionContext) -> PermissionResult:
    """Anything but a clear yes is a no."""
    try:
        answer = await without_blocking(callback, call.tool.name, to_plain(call.args), context)
        if isinstance(answer, bool):
            return PermissionResultAllow() if answer else PermissionResultDeny()
        if not isinstance(answer, PermissionResult):
            raise TypeError(f"Return PermissionResultAllow, PermissionResultDeny or a bool, not {answer!r}")
        if isinstance(answer, PermissionResultAllow) and not isinstance(answer.updated_input, dict | None):
            raise TypeError("updated_input must be a dict")
    except Exception:
        logger.exception("can_use_tool failed, so the call to %s is denied", call.tool.name)
        return PermissionResultDeny("The permission check failed.")
    return answer
