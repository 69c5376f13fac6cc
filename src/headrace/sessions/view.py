"""What left the chain, made regular enough for `query()` and sessions to translate.

A processor may drop or change any content event. Here every part gets a start and an end again, and
the end holds what was shown: text that a processor removed from the deltas does not come back in it.
"""

from __future__ import annotations

from typing import TypeAlias

from msgspec.structs import replace

from ..capabilities.masking import Masker
from ..core.journal import interrupted
from ..core.response_writer import Draft, chunk_of
from ..core.run import Run
from ..core.stream import RawParts
from ..messages import (
    ChainBroken,
    FunctionToolCallEvent,
    FunctionToolResultEvent,
    LogEvent,
    ModelCallEnd,
    ModelCallStart,
    ModelResponsePart,
    PartDeltaEvent,
    PartEndEvent,
    PartStartEvent,
    PrivateEvent,
    Retracted,
    RunEnd,
    SubagentEvent,
    SubagentLifecycle,
    SubagentStart,
    TextPart,
    TextPartDelta,
    ThinkingPart,
    ToolCallPart,
    ToolCallPartDelta,
    ToolsStart,
    TurnEnd,
)


class PartCut(PrivateEvent, frozen=True, tag="part_cut"):
    """In place of `PartEndEvent`, for a part that a failure or a stop cut short."""

    index: int
    part: ModelResponsePart


class Speaker:
    """The main agent, or one sub-agent."""

    def __init__(self, raw_parts: RawParts, start: SubagentStart | None = None) -> None:
        self.start = start
        self.agent_id = start.agent_id if start else None
        self.parent_tool_use_id = start.parent_tool_use_id if start else None
        self.calls: dict[str, ToolCallPart] = {}
        """The calls as they were shown."""
        self._unanswered: dict[str, ToolCallPart] = {}
        self._raw_parts = raw_parts
        self._open: dict[int, Draft] = {}
        self._response_is_whole = self.broken = False

    def take_delta(self, event: PartDeltaEvent, out: list[LogEvent]) -> None:
        delta = event.delta
        if not (chunk := delta.content_delta if type(delta) is TextPartDelta else chunk_of(delta)):
            return
        if draft := self._open.get(event.index):
            draft.buffer.write(chunk)
            out.append(event)
        elif type(delta) is not ToolCallPartDelta:
            kind = TextPart if type(delta) is TextPartDelta else ThinkingPart
            self.take(PartStartEvent(event.index, kind(chunk)), out)

    def take(self, event: LogEvent, out: list[LogEvent]) -> None:
        match event:
            case PrivateEvent():
                pass  # The journal's records are a third of all events, so they are told apart first.
            case PartDeltaEvent():
                self.take_delta(event, out)
                return
            case PartStartEvent(index, part):
                if earlier := self._open.get(index):
                    out.append(PartEndEvent(index, earlier.whole()))
                self._open[index] = Draft(index, part)
            case PartEndEvent():
                self._end_part(event, out)
                return
            case ModelCallStart() | ModelCallEnd():
                self._response_is_whole = type(event) is ModelCallEnd and not event.cut_short
            case ToolsStart() | Retracted():
                self._end_open_parts(out)
            case ChainBroken():
                self.broken = True
            case FunctionToolCallEvent(part):
                self._end_open_parts(out)
                self.calls[part.tool_call_id] = self._unanswered[part.tool_call_id] = part
            case FunctionToolResultEvent(part):
                self._unanswered.pop(part.tool_call_id, None)
            case RunEnd("paused"):
                pass  # Whoever goes on with the run takes back what was cut.
            case TurnEnd() | RunEnd():
                self._end_open_parts(out)
                if self.broken or getattr(event, "outcome", "finished") != "finished":
                    out += [FunctionToolResultEvent(interrupted(call)) for call in self._unanswered.values()]
                    self._unanswered.clear()
        out.append(event)

    def _end_part(self, event: PartEndEvent, out: list[LogEvent]) -> None:
        rewritten = self._raw_parts.is_rewritten(event)
        if draft := self._open.pop(event.index, None):
            out.append(event if rewritten else replace(event, part=draft.whole()))
        elif rewritten:
            out += [PartStartEvent(event.index, event.part), event]

    def _end_open_parts(self, out: list[LogEvent]) -> None:
        ending = PartEndEvent if self._response_is_whole and not self.broken else PartCut
        for index in list(self._open):
            out.append(ending(index, self._open.pop(index).whole()))


Passage: TypeAlias = tuple[Speaker, list[LogEvent]]


class View:
    """Parts one run's log into passages, each from one speaker."""

    def __init__(self, raw_parts: RawParts) -> None:
        self._raw_parts = raw_parts
        self.main = Speaker(raw_parts)
        self._children: dict[str, Speaker] = {}

    def read(self, batch: list[LogEvent]) -> list[Passage]:
        speaker = main = self.main
        out: list[LogEvent] = []
        passages = [(speaker, out)]
        for event in batch:
            if type(event) is PartDeltaEvent and speaker is main:
                main.take_delta(event, out)
                continue
            source = main
            if type(event) is SubagentStart:
                source = self._children[event.agent_id] = Speaker(self._raw_parts, event)
            elif type(event) is SubagentEvent or type(event) is SubagentLifecycle:
                source, event = self._children[event.agent_id], event.event
            source.broken |= main.broken
            if source is not speaker:
                passages.append((speaker := source, out := []))
            speaker.take(event, out)
        return passages


def shown_answer(run: Run, shown: str) -> str:
    """A finished run's text for viewers: what a validator made of it, unless a processor hid some."""
    response = run.last_response()
    if (
        not response
        or shown != response.text
        or shown == run.lifetime.output
        or not isinstance(run.lifetime.output, str)
    ):
        return shown
    return Masker.of(run).text(run.lifetime.output)
