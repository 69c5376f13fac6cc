"""What a hook is given, and what it may answer."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

from msgspec import UNSET

from ..messages import BinaryContent, ModelMessage, ToolOutcome
from ..messages.record import Record


class SessionStartInput(Record, frozen=True):
    session_id: str
    cwd: Path
    resumed: bool


class SessionEndInput(Record, frozen=True):
    session_id: str
    cwd: Path
    messages: list[ModelMessage]


class UserPromptInput(Record, frozen=True):
    prompt: str
    """Its text, without attachments."""


class PreToolUseInput(Record, frozen=True):
    tool_name: str
    args: dict[str, Any]
    tool_call_id: str


class PostToolUseInput(Record, frozen=True):
    tool_name: str
    args: dict[str, Any]
    tool_call_id: str
    result: Any
    outcome: ToolOutcome
    files: tuple[BinaryContent, ...] = ()


class ErrorInput(Record, frozen=True):
    """A tool's exception or, if `tool_name` is None, the error that ended the run."""

    error: BaseException
    tool_name: str | None = None
    args: dict[str, Any] | None = None
    tool_call_id: str | None = None


class StopInput(Record, frozen=True):
    output: Any
    forced_turns: int
    """How often these hooks have already made this run go on."""


class HookResult(Record, frozen=True, kw_only=True):
    """A hook's opinion. To have none, return None."""

    decision: Literal["allow", "deny", "ask"] | None = None
    """`deny` refuses a prompt, a call, a result or a stop. `allow` and `ask` settle a call's approval."""
    reason: str | None = None
    """Why it is denied. The model reads it; for a prompt, the caller does."""
    prompt: str | None = None
    args: dict[str, Any] | None = None
    result: Any = UNSET
    context: str | None = None
    """More for the model to read."""
