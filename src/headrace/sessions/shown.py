"""What viewers have been shown of the prompts that are under way: a fold of session events.

The writer keeps one as it goes, and whoever takes a session over rebuilds it from the store.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

import msgspec

from ..messages import payloads as p
from .events import SessionEvent, uuid_text

AgentRef: TypeAlias = tuple[str, str | None]
"""A sub-agent's id, and that of the call that started it."""


class Thread(msgspec.Struct, eq=False):
    """What is still open for the main agent, or for one sub-agent."""

    agent: AgentRef | None
    subagent: p.SubagentStartedData | None = None
    turn_id: str | None = None
    request_id: str | None = None
    """While a reply is arriving: the id of its `model.call_start`, which also names its reasoning."""
    message_id: str | None = None
    text: list[str] = []
    last_message: SessionEvent | None = None
    """Of the current turn, unless it was retracted."""
    calls: dict[str, str] = {}
    """The tool's name for each call that has no result yet."""
    started: set[str] = set()
    questions: dict[str, SessionEvent] = {}
    hooks: dict[str, str] = {}

    def follow(self, event: SessionEvent) -> None:
        match data := event.data:
            case p.AssistantMessageDeltaData(_, chunk):
                self.text.append(chunk)
            case p.AssistantTurnStartData(turn_id):
                self.turn_id, self.last_message = turn_id, None
            case p.ModelCallStartData():
                self.request_id = uuid_text(event.number) if event.number else None
            case p.AssistantMessageStartData(message_id):
                self.message_id, self.text = message_id, []
            case p.AssistantMessageData(tool_requests=requests):
                self.request_id, self.message_id, self.last_message = None, None, event
                self.calls |= {request.tool_call_id: request.name for request in requests or ()}
            case p.ToolExecutionStartData(tool_call_id, name):
                self.calls[tool_call_id] = name
                self.started.add(tool_call_id)
            case p.ToolExecutionCompleteData(tool_call_id):
                self.calls.pop(tool_call_id, None)
                self.started.discard(tool_call_id)
            case p.AssistantTurnEndData():
                self.turn_id = self.request_id = None
                self.calls = {}
            case p.AssistantMessageRetractedData(tool_call_id=None):
                self.request_id = self.message_id = self.last_message = None
            case p.HookStartData(invocation_id, hook_type):
                self.hooks[invocation_id] = hook_type
            case p.HookEndData(invocation_id):
                self.hooks.pop(invocation_id, None)
            case p.PermissionRequestedData() | p.UserInputRequestedData() | p.ExternalToolRequestedData():
                self.questions[data.request_id] = event
            case p.PermissionCompletedData() | p.UserInputCompletedData() | p.ExternalToolCompletedData():
                self.questions.pop(data.request_id, None)
            case p.SubagentStartedData():
                self.subagent = data
            case p.SubagentCompletedData() | p.SubagentFailedData():
                self.subagent = None


_NOTHING_TO_FOLLOW = frozenset(
    [p.SessionUsageInfoData, p.AssistantUsageData, p.SessionUsageCheckpointData, p.SessionIdleData]
)


class Shown:
    def __init__(self, events: Iterable[SessionEvent] = ()) -> None:
        self.threads: dict[str | None, Thread] = {None: Thread(None)}
        self.prompts: dict[str, SessionEvent] = {}
        """Those that have been announced, and have no outcome yet."""
        self.queued: dict[str, p.UserMessageQueuedData] = {}
        for event in events:
            self.follow(event)

    @property
    def main(self) -> Thread:
        return self.threads[None]

    def thread(self, agent: AgentRef | None) -> Thread:
        id = agent[0] if agent else None
        return self.threads.get(id) or self.threads.setdefault(id, Thread(agent))

    def questions(self) -> dict[str, SessionEvent]:
        return {id: event for thread in self.threads.values() for id, event in thread.questions.items()}

    def follow(self, event: SessionEvent) -> None:
        kind = type(event.data)
        if kind is p.UserMessageData:
            self.main.last_message = self.main.last_message if self.prompts else None
            self.prompts[event.data.message_id] = event
        elif kind is p.UserMessageQueuedData:
            self.queued[event.data.message_id] = event.data
        elif kind is p.AssistantIdleData:
            for id in event.data.message_ids:
                self.prompts.pop(id, None)
                self.queued.pop(id, None)
            if not self.prompts:
                self.threads = {None: self.main}
        elif kind not in _NOTHING_TO_FOLLOW:
            self.thread((event.agent_id, event.parent_tool_use_id) if event.agent_id else None).follow(event)
