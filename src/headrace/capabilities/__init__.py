"""Things that watch, reshape or extend a run. Every face takes them as `capabilities=[...]`."""

from ..core.capability import AbstractCapability, on_event
from ..core.tool import ToolCall
from .hook_types import (
    ErrorInput,
    HookResult,
    PostToolUseInput,
    PreToolUseInput,
    SessionEndInput,
    SessionStartInput,
    StopInput,
    UserPromptInput,
)
from .hooks import Hooks
from .process_event_stream import EventStreamHandler, EventStreamProcessor, ProcessEventStream

__all__ = [
    "AbstractCapability",
    "ErrorInput",
    "EventStreamHandler",
    "EventStreamProcessor",
    "HookResult",
    "Hooks",
    "PostToolUseInput",
    "PreToolUseInput",
    "ProcessEventStream",
    "SessionEndInput",
    "SessionStartInput",
    "StopInput",
    "ToolCall",
    "UserPromptInput",
    "on_event",
]
