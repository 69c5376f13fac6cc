"""What a conversation is made of: requests and responses, each a list of parts."""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

import msgspec

from .questions import Question
from .record import Record, tag_of, to_plain, well_formed
from .usage import RequestUsage

FinishReason: TypeAlias = Literal["stop", "length", "content_filter", "tool_call", "error"]
MessageState: TypeAlias = Literal["complete", "incomplete", "suspended", "interrupted"]
ToolOutcome: TypeAlias = Literal["success", "failed", "denied", "interrupted", "retried", "skipped"]
PartT = TypeVar("PartT", bound="Part")

# Far below the depth at which a decoder gives up, so that what is stored can be read again.
MAX_NESTING = 100


def too_deep(value: object, limit: int = MAX_NESTING) -> bool:
    level = [value]
    for _ in range(limit + 1):
        nests = [each for each in level if isinstance(each, dict | list)]
        if not nests:
            return False
        level = [item for each in nests for item in (each.values() if isinstance(each, dict) else each)]
    return True


def new_tool_call_id() -> str:
    return f"call_{os.urandom(12).hex()}"


class BinaryContent(Record, frozen=True, tag_field="kind", tag="binary"):
    """An image, a PDF or audio, held inline."""

    data: bytes
    media_type: str
    name: str | None = None

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> BinaryContent:
        import mimetypes

        return cls(Path(path).read_bytes(), mimetypes.guess_type(path)[0] or "application/octet-stream")

    def __repr__(self) -> str:
        return f"BinaryContent(<{len(self.data)} bytes>, media_type={self.media_type!r})"


class ImageUrl(Record, frozen=True, tag_field="kind", tag="image-url"):
    """An image that the provider fetches."""

    url: str


class DocumentUrl(Record, frozen=True, tag_field="kind", tag="document-url"):
    """A PDF that the provider fetches."""

    url: str


UserContent: TypeAlias = str | BinaryContent | ImageUrl | DocumentUrl


class Part(Record, frozen=True, tag_field="part_kind"):
    @property
    def part_kind(self) -> str:
        return tag_of(self)


# Parts of a request.


class SystemPromptPart(Part, frozen=True, tag="system-prompt"):
    content: str


class UserPromptPart(Part, frozen=True, tag="user-prompt"):
    content: str | list[UserContent]
    id: str | None = None
    """In a session, the id that `send()` returned."""

    @property
    def text(self) -> str:
        """The prompt without its attachments."""
        if isinstance(self.content, str):
            return self.content
        return "\n".join(item for item in self.content if isinstance(item, str))


def user_prompt_part(prompt: str | Sequence[UserContent], id: str | None = None) -> UserPromptPart:
    """A prompt from a caller, checked so that it cannot spoil the history."""
    if isinstance(prompt, str):
        return UserPromptPart(well_formed(prompt), id)
    if not isinstance(prompt, Sequence) or not all(isinstance(item, UserContent) for item in prompt):
        raise TypeError("A prompt is a str, or a list of str, BinaryContent, ImageUrl and DocumentUrl")
    return UserPromptPart([well_formed(item) if isinstance(item, str) else item for item in prompt], id)


class _ToolResult(Part, frozen=True):
    tool_name: str
    content: Any
    tool_call_id: str = msgspec.field(default_factory=new_tool_call_id)
    outcome: ToolOutcome = "success"

    def model_response_str(self) -> str:
        """The content as the model reads it."""
        content = to_plain(self.content)
        return (
            content
            if isinstance(content, str)
            else ""
            if content is None
            else msgspec.json.encode(content).decode()
        )


class ToolReturnPart(_ToolResult, frozen=True, tag="tool-return"):
    files: tuple[BinaryContent, ...] = ()
    """Images or documents that the tool shows to the model."""


class RetryFeedbackPart(Part, frozen=True, tag="retry-feedback"):
    """Why the last answer was refused. The model reads it as a user message."""

    content: str
    retry: int = 1


class CompactionPart(Part, frozen=True, tag="compaction"):
    """A summary that the model reads in place of what came before. That stays in the history."""

    summary: str
    kept_responses: int = 0
    """How many of the responses before this part, with what follows them, are still sent whole."""


class PendingCallPart(Part, frozen=True, tag="pending-call"):
    """Stands in for the result of a call that a paused run left open. No model ever reads it."""

    tool_call_id: str
    question: Question | None = None
    started: bool = False
    approved_args: dict[str, Any] | None = None
    agent_id: str | None = None
    messages: list[ModelRequest | ModelResponse] = []
    """The history of the sub-agent that the call started."""


# Parts of a response. `provider_details` is opaque data that goes back only to the provider that sent it.


class TextPart(Part, frozen=True, tag="text"):
    content: str
    provider_details: dict[str, Any] | None = None


class ThinkingPart(Part, frozen=True, tag="thinking"):
    content: str
    signature: str | None = None
    provider_details: dict[str, Any] | None = None


class _ToolCall(Part, frozen=True):
    tool_name: str
    args: str | dict[str, Any] | None = None
    tool_call_id: str = msgspec.field(default_factory=new_tool_call_id)
    provider_details: dict[str, Any] | None = None

    def args_as_json_str(self) -> str:
        if isinstance(self.args, dict):
            return msgspec.json.encode(self.args).decode()
        return self.args if self.args and not self.args.isspace() else "{}"

    def args_as_dict(self, *, raise_if_invalid: bool = False) -> dict[str, Any]:
        """A fresh copy of the arguments. What is no JSON object reads as `{"INVALID_JSON": text}`."""
        text = self.args_as_json_str()
        try:
            arguments = _decode_arguments(text) or {}
            if text.count("[") + text.count("{") > MAX_NESTING and too_deep(arguments):
                raise ValueError(f"they are nested more than {MAX_NESTING} deep")
            return arguments
        except (ValueError, RecursionError) as error:
            if raise_if_invalid:
                raise ValueError(f"The arguments are not a JSON object: {error}") from None
            return {"INVALID_JSON": text}


_decode_arguments = msgspec.json.Decoder(dict[str, Any] | None).decode


class ToolCallPart(_ToolCall, frozen=True, tag="tool-call"):
    """A call that we run."""


class NativeToolCallPart(_ToolCall, frozen=True, tag="builtin-tool-call"):
    """A call that the provider ran itself, such as a web search."""


class NativeToolReturnPart(_ToolResult, frozen=True, tag="builtin-tool-return"):
    provider_details: dict[str, Any] | None = None


class FilePart(Part, frozen=True, tag="file"):
    content: BinaryContent
    provider_details: dict[str, Any] | None = None


class SpeechPart(Part, frozen=True, tag="speech"):
    """A turn of a voice conversation. A text model reads its transcript."""

    speaker: Literal["user", "assistant"]
    transcript: str | None = None
    audio: BinaryContent | None = None
    interrupted_at_ms: int | None = None


ModelRequestPart: TypeAlias = (
    SystemPromptPart
    | UserPromptPart
    | ToolReturnPart
    | RetryFeedbackPart
    | CompactionPart
    | SpeechPart
    | PendingCallPart
)
ModelResponsePart: TypeAlias = (
    TextPart | ThinkingPart | ToolCallPart | NativeToolCallPart | NativeToolReturnPart | FilePart | SpeechPart
)


def unshared(part: PartT) -> PartT:
    """For an event: a part that shares nothing mutable with the history."""
    mutable = getattr(part, "provider_details", None) or isinstance(getattr(part, "args", None), dict)
    return copy.deepcopy(part) if mutable else part


class _Message(Record, frozen=True, tag_field="kind"):
    @property
    def kind(self) -> str:
        return tag_of(self)


class ModelRequest(_Message, frozen=True, tag="request"):
    parts: list[ModelRequestPart]
    instructions: str | None = None
    state: MessageState = "complete"
    timestamp: datetime | None = None
    """When it joined the history."""


class ModelResponse(_Message, frozen=True, tag="response"):
    parts: list[ModelResponsePart]
    usage: RequestUsage = RequestUsage()
    model_name: str | None = None
    finish_reason: FinishReason | None = None
    state: MessageState = "complete"
    """`incomplete` after a failure, `interrupted` after a stop, `suspended` if the provider will go on."""
    provider_name: str | None = None
    provider_response_id: str | None = None
    timestamp: datetime | None = None
    """When it joined the history, which is once it was whole."""

    @property
    def text(self) -> str:
        return "".join(part.content for part in self.parts if isinstance(part, TextPart))

    @property
    def thinking(self) -> str:
        return "".join(part.content for part in self.parts if isinstance(part, ThinkingPart))

    @property
    def tool_calls(self) -> list[ToolCallPart]:
        return [part for part in self.parts if isinstance(part, ToolCallPart)]

    def cost(self) -> float | None:
        return self.usage.cost(self.model_name, self.provider_name)


ModelMessage: TypeAlias = ModelRequest | ModelResponse


def messages_to_json(messages: list[ModelMessage]) -> bytes:
    return msgspec.json.encode(messages)


def messages_from_json(data: str | bytes) -> list[ModelMessage]:
    """Raises `ValueError`, naming the place, if `data` is not a list of messages."""
    return msgspec.json.decode(data, type=list[ModelMessage])
