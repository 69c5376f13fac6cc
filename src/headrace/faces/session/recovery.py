"""Closes what a dead process left open in a session's events."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import msgspec

from ...core.history import interrupted
from ...messages import ToolCallPart
from ...messages import payloads as p
from ...messages.record import Record
from .events import SessionEvent
from .narrator import tool_completion


class LooseEnds(msgspec.Struct):
    """One agent's, in the order in which they are to be closed."""

    message_id: str | None = None
    text: list[str] = []
    hooks: dict[str, str] = {}
    permissions: dict[str, str] = {}
    calls: dict[str, str] = {}
    started: set[str] = set()
    turn_id: str | None = None
    subagent: p.SubagentStartedData | None = None

    def follow(self, data: object) -> None:
        match data:
            case p.AssistantMessageStartData(message_id):
                self.message_id, self.text = message_id, []
            case p.AssistantMessageDeltaData(_, chunk):
                self.text.append(chunk)
            case p.AssistantMessageData(tool_requests=requests):
                self.message_id = None
                self.calls |= {request.tool_call_id: request.name for request in requests or ()}
            case p.AssistantMessageRetractedData():
                self.message_id = None
            case p.HookStartData(invocation_id, hook_type):
                self.hooks[invocation_id] = hook_type
            case p.HookEndData(invocation_id):
                self.hooks.pop(invocation_id, None)
            case p.PermissionRequestedData(request_id, request):
                self.permissions[request_id] = request.tool_call_id
            case p.PermissionCompletedData(request_id):
                self.permissions.pop(request_id, None)
            case p.ToolExecutionStartData(tool_call_id, name):
                self.calls[tool_call_id] = name
                self.started.add(tool_call_id)
            case p.ToolExecutionCompleteData(tool_call_id):
                self.calls.pop(tool_call_id, None)
                self.started.discard(tool_call_id)
            case p.AssistantTurnStartData(turn_id):
                self.turn_id = turn_id
            case p.AssistantTurnEndData():
                self.turn_id, self.calls = None, {}
            case p.SubagentStartedData():
                self.subagent = data
            case p.SubagentCompletedData() | p.SubagentFailedData():
                self.subagent = None

    def closing_events(self) -> Iterable[Record]:
        if self.message_id:
            yield p.AssistantMessageData(self.message_id, "".join(self.text), finish_reason="interrupted")
        for invocation_id, hook_type in self.hooks.items():
            yield p.HookEndData(invocation_id, hook_type, False, p.ErrorDetail("It was interrupted."))
        for request_id, tool_call_id in self.permissions.items():
            yield p.PermissionCompletedData(request_id, tool_call_id, p.PermissionResult("cancelled"))
        for tool_call_id, name in self.calls.items():
            if tool_call_id not in self.started:
                yield p.ToolExecutionStartData(tool_call_id, name)
            yield tool_completion(interrupted(ToolCallPart(name, None, tool_call_id)))
        if self.turn_id:
            yield p.AssistantTurnEndData(self.turn_id)
        if child := self.subagent:
            yield p.SubagentFailedData(
                child.tool_call_id, child.agent_name, child.agent_name, "It was interrupted."
            )


def loose_ends(events: Iterable[SessionEvent]) -> tuple[list[tuple[SessionEvent, Record]], list[str]]:
    """Payloads that close what is open, each beside an event of its agent, and prompts with no outcome."""
    agents: defaultdict[str | None, LooseEnds] = defaultdict(LooseEnds)
    latest: dict[str | None, SessionEvent] = {}
    prompts: list[str] = []
    for event in events:
        agents[event.agent_id].follow(event.data)
        latest[event.agent_id] = event
        if isinstance(event.data, p.UserMessageData):
            prompts.append(event.data.message_id)
        elif isinstance(event.data, p.AssistantIdleData):
            prompts = [id for id in prompts if id not in event.data.message_ids]
    children_first = reversed(agents.items())
    return [(latest[id], data) for id, ends in children_first for data in ends.closing_events()], prompts
