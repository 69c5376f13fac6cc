"""What `query()` yields, and each one's line of `stream-json`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypeAlias

import msgspec

from ...messages.record import Record, to_plain

StopReason: TypeAlias = Literal["end_turn", "max_tokens", "refusal", "tool_use", "interrupted"]
ResultSubtype: TypeAlias = Literal[
    "success",
    "paused",
    "error_during_execution",
    "error_max_turns",
    "error_max_budget_usd",
    "error_max_structured_output_retries",
]


class _Block(Record, frozen=True):
    type: ClassVar[str]

    def to_wire(self) -> dict[str, Any]:
        return {"type": self.type, **msgspec.structs.asdict(self)}


class TextBlock(_Block, frozen=True):
    type: ClassVar[Literal["text"]] = "text"
    text: str


class ThinkingBlock(_Block, frozen=True):
    type: ClassVar[Literal["thinking"]] = "thinking"
    thinking: str
    signature: str = ""


class ToolUseBlock(_Block, frozen=True):
    type: ClassVar[Literal["tool_use"]] = "tool_use"
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(_Block, frozen=True):
    type: ClassVar[Literal["tool_result"]] = "tool_result"
    tool_use_id: str
    content: str | None = None
    is_error: bool | None = None


ContentBlock: TypeAlias = TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock


def _line(message: AssistantMessage | UserMessage | StreamEvent, /, **fields: Any) -> dict[str, Any]:
    line = {
        "type": message.type,
        **fields,
        "parent_tool_use_id": message.parent_tool_use_id,
        "uuid": message.uuid,
        "session_id": message.session_id,
    }
    return line | {"agent_id": message.agent_id} if message.agent_id else line


class SystemMessage(Record, frozen=True):
    type: ClassVar[Literal["system"]] = "system"
    subtype: str
    data: dict[str, Any]
    """The whole wire line. Its keys can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self.data["permissionMode" if name == "permission_mode" else name]
        except KeyError:
            raise AttributeError(f"A {self.subtype!r} SystemMessage has no {name!r}") from None

    def to_wire(self) -> dict[str, Any]:
        return self.data


class InitSystemMessage(SystemMessage, frozen=True):
    pass


class TaskStartedMessage(SystemMessage, frozen=True):
    pass


class TaskProgressMessage(SystemMessage, frozen=True):
    pass


class TaskNotificationMessage(SystemMessage, frozen=True):
    pass


class StreamEvent(Record, frozen=True, gc=False):
    type: ClassVar[Literal["stream_event"]] = "stream_event"
    uuid: str
    session_id: str
    event: dict[str, Any]
    parent_tool_use_id: str | None = None
    agent_id: str | None = None

    def to_wire(self) -> dict[str, Any]:
        return _line(self, event=self.event)


class AssistantMessage(Record, frozen=True):
    """One whole block. The last of a response also has its `usage` and `stop_reason`."""

    type: ClassVar[Literal["assistant"]] = "assistant"
    content: list[ContentBlock]
    model: str
    message_id: str | None = None
    parent_tool_use_id: str | None = None
    error: str | None = None
    usage: dict[str, int] | None = None
    stop_reason: StopReason | None = None
    session_id: str | None = None
    uuid: str | None = None
    agent_id: str | None = None

    def to_wire(self) -> dict[str, Any]:
        content = [block.to_wire() for block in self.content]
        message = {"id": self.message_id, "role": "assistant", "model": self.model, "content": content}
        return _line(self, message=message | {"usage": self.usage, "stop_reason": self.stop_reason})


class UserMessage(Record, frozen=True):
    """One tool result."""

    type: ClassVar[Literal["user"]] = "user"
    content: str | list[ContentBlock]
    uuid: str | None = None
    parent_tool_use_id: str | None = None
    tool_use_result: Any = None
    """The object that the tool returned."""
    session_id: str | None = None
    agent_id: str | None = None

    def to_wire(self) -> dict[str, Any]:
        content = (
            self.content if isinstance(self.content, str) else [block.to_wire() for block in self.content]
        )
        return _line(self, message={"role": "user", "content": content})


class _WorkedOutOnRead:
    """The price table takes longer to load than a short query takes to run."""

    def __get__(self, message: ResultMessage | None, _: object = None) -> float | None:
        cost = vars(message)["_cost"] if message else None
        return cost() if callable(cost) else cost

    def __set__(self, message: ResultMessage, cost: float | Callable[[], float | None] | None) -> None:
        vars(message)["_cost"] = cost


@dataclasses.dataclass
class ResultMessage:
    """The one outcome of a prompt. `stop_reason` is `max_tokens` if the token limit cut the answer short."""

    type: ClassVar[Literal["result"]] = "result"
    subtype: ResultSubtype
    duration_ms: int
    duration_api_ms: int
    is_error: bool
    num_turns: int
    session_id: str
    stop_reason: StopReason | None = None
    total_cost_usd: _WorkedOutOnRead = _WorkedOutOnRead()
    usage: dict[str, int] | None = None
    result: str | None = None
    structured_output: Any = None
    errors: list[str] | None = None
    permission_denials: list[dict[str, Any]] | None = None
    uuid: str | None = None

    def __post_init__(self) -> None:
        self.shown_output: Any = None
        """What redaction has left of `structured_output`."""

    def to_wire(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        output = to_plain(self.shown_output or self.structured_output)
        return {"type": self.type, **fields, "structured_output": output}


Message: TypeAlias = SystemMessage | StreamEvent | AssistantMessage | UserMessage | ResultMessage
