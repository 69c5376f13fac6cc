"""The events that end what a run left open, when it was stopped or its process died."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec.structs import replace

from .. import messages as m
from ..core.journal import Journal, interrupted
from ..messages import payloads as p
from ..messages.record import Record
from .events import SessionEvent
from .narrator import question_end, tool_completion
from .shown import Shown

INTERRUPTED = "It was interrupted."
CUT = "The process that was writing this reply stopped."


def ending_of(begun: SessionEvent, shown: Shown, journal: Journal | None, resuming: bool) -> Iterator[Record]:
    """When `resuming`, a reply that was cut is taken back, and what the agent's journal has open stays."""
    going_on = journal if resuming else None
    match data := begun.data:
        case p.AssistantMessageStartData() | p.ModelCallStartData() if resuming:
            message_id = getattr(data, "message_id", None)
            yield p.AssistantMessageRetractedData(message_id, shown.request_id(begun.agent_id), CUT)
        case p.AssistantMessageStartData(id):
            yield p.AssistantMessageData(id, "".join(shown.texts[id]), finish_reason="interrupted")
        case p.HookStartData(id, hook_type):
            yield p.HookEndData(id, hook_type, False, p.ErrorDetail(INTERRUPTED))
        case p.AssistantTurnStartData(id) if not (going_on and going_on.calls):
            yield p.AssistantTurnEndData(id)
        case p.SubagentStartedData(id, name) if not going_on:
            yield p.SubagentFailedData(id, name, name, INTERRUPTED)
        case _ if going_on and going_on.call(getattr(data, "tool_call_id", None)):
            pass
        case p.PermissionRequestedData() | p.UserInputRequestedData() | p.ExternalToolRequestedData():
            yield question_end(begun)
        case p.ToolRequest(id, name) | p.ToolExecutionStartData(id, name):
            if isinstance(data, p.ToolRequest):
                yield p.ToolExecutionStartData(id, name)
            yield tool_completion(_unshown_result(journal, m.ToolCallPart(name, None, id)))


def _unshown_result(journal: Journal | None, call: m.ToolCallPart) -> m.ToolReturnPart:
    """How the call ended, without content that has not passed the processors."""
    if journal and (open := journal.call(call.tool_call_id)):
        return open.cut_short()
    for message in reversed(journal.history() if journal else ()):
        for part in message.parts:
            if isinstance(part, m.ToolReturnPart) and part.tool_call_id == call.tool_call_id:
                hidden = "[Not shown: the run was stopped.]"
                return part if part.outcome == "interrupted" else replace(part, content=hidden)
        if isinstance(message, m.ModelResponse):
            break
    return interrupted(call)
