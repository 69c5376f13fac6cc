"""Turns the chunks that a model sends into ordered part events and one response."""

from __future__ import annotations

import io
from collections.abc import Awaitable, Callable, Container, Hashable
from typing import Any

from msgspec.structs import replace

from ..exceptions import ReplyTooLong
from ..messages import (
    AgentStreamEvent,
    EventOrigin,
    FinalResultEvent,
    FinishReason,
    MessageState,
    ModelResponse,
    ModelResponsePart,
    ModelResponsePartDelta,
    NativeToolCallPart,
    PartDeltaEvent,
    PartEndEvent,
    PartStartEvent,
    RequestUsage,
    TextPart,
    TextPartDelta,
    ThinkingPart,
    ThinkingPartDelta,
    ToolCallPart,
    ToolCallPartDelta,
)
from ..messages.parts import new_tool_call_id, too_deep, unshared
from .parameters import ModelRequestParameters

# Characters. The longest replies that models can give are a tenth of this.
MAX_REPLY = 8_000_000
# What a part costs beyond its text, so that endless empty parts meet the limit too.
PART_SIZE = 200


def text_buffer(text: str = "") -> io.StringIO:
    """Collects chunks in linear time, without keeping an object for each."""
    buffer = io.StringIO(text, newline="")
    buffer.seek(0, io.SEEK_END)
    return buffer


def text_of(part: ModelResponsePart) -> str:
    """The field of a part that deltas add to."""
    text = part.content if isinstance(part, TextPart | ThinkingPart) else getattr(part, "args", None)
    return text if isinstance(text, str) else ""


def chunk_of(delta: ModelResponsePartDelta) -> str:
    if type(delta) is TextPartDelta or type(delta) is ThinkingPartDelta:
        return delta.content_delta or ""
    return (delta.args_delta or "") if type(delta) is ToolCallPartDelta else ""


class Draft:
    """A part that may still grow."""

    __slots__ = ("buffer", "index", "open", "part", "sealed")

    def __init__(self, index: int, part: ModelResponsePart) -> None:
        self.index = index
        self.part = part
        self.open = True
        self.sealed = False
        self.buffer = text_buffer(text_of(part))

    def whole(self) -> ModelResponsePart:
        part, text = self.part, self.buffer.getvalue()
        if isinstance(part, TextPart | ThinkingPart):
            return replace(part, content=text)
        if isinstance(part, ToolCallPart | NativeToolCallPart) and text:
            return replace(part, args=text)
        return part

    def awaits_arguments(self) -> bool:
        """Whether this is a call whose arguments are not yet a whole JSON object."""
        if not isinstance(self.part, ToolCallPart) or isinstance(self.part.args, dict):
            return False
        text = self.buffer.getvalue()
        if not text.rstrip().endswith("}"):
            return True
        try:
            replace(self.part, args=text).args_as_dict(raise_if_invalid=True)
        except ValueError:
            return True
        return False


class ResponseWriter:
    """A dialect calls its plain methods while parsing; only `flush` and `finish` wait.

    A `key` is the dialect's own name for a part, such as a block index. Text and thinking end when
    the next part starts. A tool call stays open until its arguments are whole, as calls may interleave.
    """

    def __init__(
        self,
        model_name: str,
        provider_name: str,
        send: Callable[[list[AgentStreamEvent]], Awaitable[None]] | None = None,
        parameters: ModelRequestParameters | None = None,
        origin: EventOrigin | None = None,
        send_nowait: Callable[[list[AgentStreamEvent]], bool] | None = None,
    ) -> None:
        """Without `send`, no events are built for the deltas. `send_nowait` refuses where that would wait."""
        self.model_name = model_name
        self.provider_name = provider_name
        self.response_id: str | None = None
        self.usage = RequestUsage()
        self.finish_reason: FinishReason | None = None
        self.state: MessageState = "complete"
        self.send = send
        self.send_nowait = send_nowait
        self.origin = origin
        self.events: list[AgentStreamEvent] = []
        self._parameters = parameters  # Cleared once a part that could be the answer has begun.
        self._size = 0
        self._drafts: list[Draft] = []
        self._by_key: dict[Hashable, Draft] = {}
        self._call_ids: set[str] = set()
        self.earlier_call_ids: Container[str] = ()
        """Some models number their calls afresh in each turn, but viewers tell calls apart by id."""

    def text(self, chunk: str, key: Hashable = "text") -> None:
        self._write(chunk, key, TextPart, TextPartDelta)

    def thinking(self, chunk: str, key: Hashable = "thinking") -> None:
        self._write(chunk, key, ThinkingPart, ThinkingPartDelta)

    def _write(
        self,
        chunk: str,
        key: Hashable,
        part: type[TextPart | ThinkingPart],
        delta: type[TextPartDelta | ThinkingPartDelta],
    ) -> None:
        draft = self._by_key.get(key)
        if draft is None or not draft.open:
            if chunk:
                self.start(part(chunk), key)
        elif chunk:
            self._size += draft.buffer.write(chunk)
            if self.send:
                self.events.append(PartDeltaEvent(draft.index, delta(chunk), self.origin))

    def arguments(self, chunk: str, key: Hashable) -> None:
        """More JSON for the call that was started under `key`."""
        if chunk:
            draft = self._by_key[key]
            self._size += draft.buffer.write(chunk)
            if self.send and draft.open:
                self.events.append(PartDeltaEvent(draft.index, ToolCallPartDelta(None, chunk), self.origin))

    def start(self, part: ModelResponsePart, key: Hashable = None) -> None:
        """Begin a part, with its first chunk or whole."""
        if isinstance(part, ToolCallPart):
            if not (id := part.tool_call_id) or id in self._call_ids or id in self.earlier_call_ids:
                part = replace(part, tool_call_id=new_tool_call_id())
            self._call_ids.add(part.tool_call_id)
            if isinstance(part.args, dict) and too_deep(part.args):  # As text, it can at least be stored.
                part = replace(part, args=part.args_as_json_str())
        previous = self._drafts[-1] if self._drafts else None
        if previous and (previous.sealed or not previous.awaits_arguments()):
            self._end(previous, part.part_kind)
        draft = self._by_key[key] = Draft(len(self._drafts), part)
        self._drafts.append(draft)
        self._size += PART_SIZE + draft.buffer.tell()
        if self.send:
            previous_kind = previous.part.part_kind if previous else None
            self.events.append(PartStartEvent(draft.index, unshared(part), previous_kind, self.origin))
            self._announce_answer(part)

    def has(self, key: Hashable) -> bool:
        return key in self._by_key

    def part(self, key: Hashable) -> ModelResponsePart:
        """The part under `key`, as far as it has come."""
        return self._by_key[key].whole()

    def update(self, key: Hashable, **fields: Any) -> None:
        """Set what does not stream, such as a signature, or correct a call's `args`."""
        draft = self._by_key[key]
        draft.part = replace(draft.part, **fields)
        if "args" in fields:
            draft.buffer = text_buffer(text_of(draft.part))

    def seal(self, key: Hashable) -> None:
        """The provider says that the part is over, so a call's empty arguments are not still to come."""
        if draft := self._by_key.get(key):
            draft.sealed = True

    def _announce_answer(self, part: ModelResponsePart) -> None:
        if not (parameters := self._parameters):
            return
        if isinstance(part, TextPart) and parameters.allow_text_output:
            self.events.append(FinalResultEvent(None, None, self.origin))
        elif isinstance(part, ToolCallPart) and any(
            t.name == part.tool_name for t in parameters.output_tools
        ):
            self.events.append(FinalResultEvent(part.tool_name, part.tool_call_id, self.origin))
        else:
            return
        self._parameters = None

    def _end(self, draft: Draft, next_kind: str | None) -> None:
        draft.open = False
        if self.send:
            self.events.append(PartEndEvent(draft.index, unshared(draft.whole()), next_kind, self.origin))

    async def flush(self) -> None:
        """Send what one read brought, as one batch. It waits while the readers are behind."""
        if self._size > MAX_REPLY:
            raise ReplyTooLong(f"The reply was cut off after {MAX_REPLY:,} characters, with no end in sight.")
        if self.events and self.send:
            events, self.events = self.events, []
            await self.send(events)

    def flush_nowait(self) -> bool:
        """`flush`, for a callback. False if that would have had to wait, and is still to be done."""
        if self._size > MAX_REPLY:
            return False
        if self.events:
            if not (self.send_nowait and self.send_nowait(self.events)):
                return False
            self.events = []
        return True

    async def finish(self) -> ModelResponse:
        """The model is done. A call that the token limit or a filter cut off is no call."""
        if self.finish_reason in ("length", "content_filter"):
            self._drafts = [d for d in self._drafts if not (d.open and d.awaits_arguments())]
        for draft in self._drafts:
            if draft.open:
                self._end(draft, None)
        await self.flush()
        return self._response([draft.whole() for draft in self._drafts], self.state)

    def unfinished(self, state: MessageState) -> ModelResponse:
        """What can stay in the history after a failure or a stop. Calls cannot, as they never ran."""
        parts = [d.whole() for d in self._drafts if isinstance(d.part, TextPart | ThinkingPart)]
        return self._response(parts, state)

    def _response(self, parts: list[ModelResponsePart], state: MessageState) -> ModelResponse:
        return ModelResponse(
            parts,
            self.usage,
            self.model_name,
            self.finish_reason,
            state,
            self.provider_name,
            self.response_id,
        )
