"""What viewers have been shown that has not ended: a fold of session events.

The writer keeps one as it goes, and whoever takes a session over rebuilds it from the store.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import get_args

from msgspec.structs import astuple, replace

from ..messages import payloads as p
from .events import SessionEvent, uuid_text

_REPLY = p.ModelCallStartData, p.AssistantMessageStartData
_CALL = p.ToolRequest, p.ToolExecutionStartData
_QUESTION = get_args(p.QuestionData)

# For each type of event, the types whose latest event it ends.
_ENDS: dict[type, tuple[type, ...]] = {
    p.AssistantTurnStartData: (p.AssistantMessageData,),
    p.AssistantTurnEndData: (p.AssistantTurnStartData, p.ModelCallStartData),
    p.AssistantMessageData: _REPLY,
    p.AssistantMessageRetractedData: (*_REPLY, p.AssistantMessageData),
    p.ToolExecutionStartData: (p.ToolRequest,),
    p.ToolExecutionCompleteData: _CALL,
    p.HookEndData: (p.HookStartData,),
    **dict.fromkeys(get_args(p.QuestionEndData), _QUESTION),
    **dict.fromkeys([p.SubagentCompletedData, p.SubagentFailedData], (p.SubagentStartedData,)),
}
_BEGINNINGS = frozenset(kind for kinds in _ENDS.values() for kind in kinds)
# An agent can have several of these at once. The first field of the beginning and of the end is the id.
_SEVERAL = frozenset([*_CALL, *_QUESTION, p.HookStartData])


class Shown:
    def __init__(self, events: Iterable[SessionEvent] = ()) -> None:
        self.open: dict[tuple[type, str | None, str | None], SessionEvent] = {}
        """The events that began something, oldest first, each by its type, agent and id."""
        self.texts: defaultdict[str, list[str]] = defaultdict(list)
        """The deltas of each unfinished message. A live writer has no need of them, and passes none on."""
        self.prompts: dict[str, SessionEvent] = {}
        """Those that have been announced, and have no outcome yet."""
        self.queued: dict[str, p.UserMessageQueuedData] = {}
        for event in events:
            self.follow(event)

    def get(self, kind: type, agent_id: str | None = None, id: str | None = None) -> SessionEvent | None:
        return self.open.get((kind, agent_id, id))

    def questions(self) -> dict[str, SessionEvent]:
        return {event.data.request_id: event for key, event in self.open.items() if key[0] in _QUESTION}

    def request_id(self, agent_id: str | None) -> str | None:
        """While a reply is arriving: the id of its `model.call_start`, which also names its reasoning."""
        start = self.get(p.ModelCallStartData, agent_id)
        return uuid_text(start.number) if start and start.number else None

    def follow(self, event: SessionEvent) -> None:
        kind, data, agent_id = type(event.data), event.data, event.agent_id
        if kind is p.AssistantMessageRetractedData and data.tool_call_id:
            return  # It takes back a tool's output, and no reply.
        for ended in _ENDS.get(kind, ()):
            self.open.pop((ended, agent_id, astuple(data)[0] if ended in _SEVERAL else None), None)
        if kind in _BEGINNINGS:
            self.open[kind, agent_id, astuple(data)[0] if kind in _SEVERAL else None] = event
        if kind is p.AssistantMessageDeltaData:
            self.texts[data.message_id].append(data.delta_content)
        elif kind is p.AssistantMessageData:
            self.texts.pop(data.message_id, None)
            for request in reversed(data.tool_requests or ()):
                self.open[p.ToolRequest, agent_id, request.tool_call_id] = replace(event, data=request)
        elif kind is p.AssistantTurnEndData:  # A processor may have dropped a call's result.
            self.open = {key: e for key, e in self.open.items() if key[0] not in _CALL or key[1] != agent_id}
        elif kind is p.UserMessageData:
            self.prompts[data.message_id] = event
        elif kind is p.UserMessageQueuedData:
            self.queued[data.message_id] = data
        elif kind is p.AssistantIdleData:
            for id in data.message_ids:
                self.prompts.pop(id, None)
                self.queued.pop(id, None)
            if not self.prompts:
                self.open.clear()
                self.texts.clear()
