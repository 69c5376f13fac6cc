"""`SessionEvent`, its types, and its two JSON spellings."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from enum import Enum
from functools import lru_cache
from typing import Any, Generic, Literal, TypeAlias
from uuid import UUID

import msgspec
from typing_extensions import TypeVar

from ..messages import payloads
from ..messages.record import Record

Phase: TypeAlias = Literal[
    "setup", "user_turn", "assistant_turn", "streaming", "completion", "idle", "shutdown"
]

AgentRef: TypeAlias = tuple[str, str | None]
"""A sub-agent's id, and that of the call that started it."""

EPHEMERAL = True


class SessionEventType(Enum):
    """The value is the name on the wire. The payload's class is that name in PascalCase, plus `Data`."""

    _value_: str
    phase: Phase | None
    ephemeral: bool
    """Left out of `get_events()`."""

    def __new__(cls, value: str, phase: Phase | None = None, ephemeral: bool = False) -> SessionEventType:
        member = object.__new__(cls)
        member._value_, member.phase, member.ephemeral = value, phase, ephemeral
        return member

    SESSION_START = "session.start", "setup"
    SESSION_RESUME = "session.resume", "setup"
    PENDING_MESSAGES_MODIFIED = "pending_messages.modified", "setup", EPHEMERAL
    SESSION_SKILLS_LOADED = "session.skills_loaded", "setup", EPHEMERAL
    SESSION_MCP_SERVERS_LOADED = "session.mcp_servers_loaded", "setup", EPHEMERAL
    SYSTEM_MESSAGE = "system.message", "setup"
    SESSION_TOOLS_UPDATED = "session.tools_updated", "setup", EPHEMERAL
    SESSION_MODEL_CHANGE = "session.model_change", "setup"

    USER_MESSAGE = "user.message", "user_turn"
    USER_MESSAGE_QUEUED = "user.message_queued", "user_turn", EPHEMERAL
    USER_MESSAGE_WITHDRAWN = "user.message_withdrawn", "user_turn", EPHEMERAL
    SESSION_SNAPSHOT_REWIND = "session.snapshot_rewind", "user_turn"
    SESSION_FILES_RESTORED = "session.files_restored", "user_turn"
    SESSION_TITLE_CHANGED = "session.title_changed", "user_turn", EPHEMERAL

    ASSISTANT_TURN_START = "assistant.turn_start", "assistant_turn"
    SESSION_USAGE_INFO = "session.usage_info", "assistant_turn", EPHEMERAL
    MODEL_CALL_START = "model.call_start", "assistant_turn"
    MODEL_CALL_RETRY = "model.call_retry", "assistant_turn"
    SESSION_COMPACTION_START = "session.compaction_start", "assistant_turn"
    SESSION_COMPACTION_COMPLETE = "session.compaction_complete", "assistant_turn"

    ASSISTANT_STREAMING_DELTA = "assistant.streaming_delta", "streaming", EPHEMERAL
    ASSISTANT_REASONING_DELTA = "assistant.reasoning_delta", "streaming", EPHEMERAL
    ASSISTANT_MESSAGE_START = "assistant.message_start", "streaming", EPHEMERAL
    ASSISTANT_MESSAGE_DELTA = "assistant.message_delta", "streaming", EPHEMERAL
    ASSISTANT_TOOL_CALL_DELTA = "assistant.tool_call_delta", "streaming", EPHEMERAL

    ASSISTANT_USAGE = "assistant.usage", "completion", EPHEMERAL
    ASSISTANT_MESSAGE = "assistant.message", "completion"
    ASSISTANT_MESSAGE_RETRACTED = "assistant.message_retracted", "completion"
    ASSISTANT_REASONING = "assistant.reasoning", "completion"
    PERMISSION_REQUESTED = "permission.requested", "completion"
    PERMISSION_COMPLETED = "permission.completed", "completion"
    USER_INPUT_REQUESTED = "user_input.requested", "completion"
    USER_INPUT_COMPLETED = "user_input.completed", "completion"
    EXTERNAL_TOOL_REQUESTED = "external_tool.requested", "completion"
    EXTERNAL_TOOL_COMPLETED = "external_tool.completed", "completion"
    TOOL_EXECUTION_START = "tool.execution_start", "completion"
    TOOL_EXECUTION_PARTIAL_RESULT = "tool.execution_partial_result", "completion", EPHEMERAL
    TOOL_EXECUTION_PROGRESS = "tool.execution_progress", "completion", EPHEMERAL
    TOOL_EXECUTION_COMPLETE = "tool.execution_complete", "completion"
    SKILL_INVOKED = "skill.invoked", "completion"
    SUBAGENT_STARTED = "subagent.started", "completion"
    SUBAGENT_COMPLETED = "subagent.completed", "completion"
    SUBAGENT_FAILED = "subagent.failed", "completion"
    ASSISTANT_TURN_END = "assistant.turn_end", "completion"

    SESSION_ERROR = "session.error", "idle"
    ABORT = "abort", "idle"
    SESSION_USAGE_CHECKPOINT = "session.usage_checkpoint", "idle"
    ASSISTANT_IDLE = "assistant.idle", "idle", EPHEMERAL
    SESSION_IDLE = "session.idle", "idle", EPHEMERAL

    SESSION_SHUTDOWN = "session.shutdown", "shutdown"
    SESSION_BACKGROUND_TASKS_CHANGED = "session.background_tasks_changed", "shutdown", EPHEMERAL

    # These can come in any phase.
    HOOK_START = "hook.start"
    HOOK_END = "hook.end"
    SESSION_MCP_SERVER_STATUS_CHANGED = "session.mcp_server_status_changed", None, EPHEMERAL
    SESSION_CUSTOM = "session.custom"
    UNKNOWN = "unknown"

    @classmethod
    def _missing_(cls, value: object) -> SessionEventType:
        return cls.UNKNOWN


PAYLOAD_OF: dict[SessionEventType, type[Record]] = {
    kind: getattr(payloads, kind.name.title().replace("_", "") + "Data")
    for kind in SessionEventType
    if kind is not SessionEventType.UNKNOWN
}
TYPE_OF = {payload: kind for kind, payload in PAYLOAD_OF.items()}

_DURATIONS = {"duration", "time_to_first_token", "delay", "total_api_duration"}
_encode = msgspec.json.Encoder().encode
_USER_DATA = {"arguments", "payload"}


TypeT = TypeVar("TypeT", bound=SessionEventType, default=Any, covariant=True)
DataT = TypeVar("DataT", default=Any, covariant=True)


class SessionEvent(Record, Generic[TypeT, DataT], frozen=True, gc=False):
    """`id`, `parent_id` and `timestamp` are built when read, since most deltas are never asked for them."""

    type: TypeT
    data: DataT
    """An instance of the type's payload class."""
    cursor: int
    """Its place in the session. It only grows, and is never used twice."""
    time: float
    number: int
    parent_number: int | None
    agent_id: str | None = None
    parent_tool_use_id: str | None = None
    raw_type: str | None = None
    """The name of a type that reads as `UNKNOWN`."""

    @property
    def id(self) -> UUID:
        return UUID(int=self.number)

    @property
    def parent_id(self) -> UUID | None:
        """The event before this one."""
        return None if self.parent_number is None else UUID(int=self.parent_number)

    @property
    def timestamp(self) -> datetime:
        return datetime.fromtimestamp(self.time, UTC)

    @property
    def ephemeral(self) -> bool:
        return self.type.ephemeral

    def __repr__(self) -> str:
        agent = f", agent_id={self.agent_id!r}" if self.agent_id else ""
        return f"SessionEvent({self.cursor}, {self.raw_type or self.type.value}, {self.data!r}{agent})"

    def to_json(self) -> bytes:
        """With snake_case keys, as the server sends it. Durations are milliseconds."""
        return _encode(self._fields(self.data if type(self.data) in payloads.STREAMED else self._data(str)))

    def to_dict(self) -> dict[str, Any]:
        """The same with camelCase keys."""
        fields = self._fields(self._data(_camel_case)) | {"timestamp": self.timestamp.isoformat()}
        return {_camel_case(name): value for name, value in fields.items()}

    def _data(self, spell: Callable[[str], str]) -> Any:
        return (
            self.data.raw if isinstance(self.data, payloads.RawSessionEventData) else _plain(self.data, spell)
        )

    def _fields(self, data: object) -> dict[str, Any]:
        return {
            "id": uuid_text(self.number),
            "type": self.raw_type or self.type._value_,
            "cursor": self.cursor,
            "timestamp": datetime.fromtimestamp(self.time, UTC),
            "parent_id": None if self.parent_number is None else uuid_text(self.parent_number),
            "agent_id": self.agent_id,
            "parent_tool_use_id": self.parent_tool_use_id,
            "ephemeral": self.type.ephemeral,
            "data": data,
        }

    @classmethod
    def from_dict(cls, source: Mapping[str, Any]) -> SessionEvent:
        """Reads either spelling."""
        fields = {_snake_case(key): value for key, value in source.items()}
        kind = SessionEventType(fields["type"])
        payload = PAYLOAD_OF.get(kind)
        data, parent = fields.get("data"), fields.get("parent_id")
        return SessionEvent(
            kind,
            msgspec.convert(_typed(data), payload) if payload else payloads.RawSessionEventData(data),
            fields.get("cursor", 0),
            datetime.fromisoformat(fields["timestamp"]).timestamp(),
            UUID(fields["id"]).int,
            UUID(parent).int if parent else None,
            fields.get("agent_id"),
            fields.get("parent_tool_use_id"),
            None if payload else fields["type"],
        )


@lru_cache(maxsize=8192)
def uuid_text(number: int) -> str:
    """Cached, because each id is asked for again as the next event's parent."""
    digits = number.to_bytes(16).hex()
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def _camel_case(name: str) -> str:
    return re.sub(r"_(.)", lambda match: match[1].upper(), name)


def _snake_case(name: str) -> str:
    return re.sub(r"[A-Z]", lambda match: "_" + match[0].lower(), name)


def _plain(value: Any, spell: Callable[[str], str]) -> Any:
    if type(value) is str:
        return value
    if isinstance(value, Record):
        names = value.__struct_fields__ + (("cost",) if type(value) is payloads.AssistantUsageData else ())
        return {spell(name): _plain(getattr(value, name), spell) for name in names}
    if isinstance(value, list):
        return [_plain(item, spell) for item in value]
    if isinstance(value, timedelta):
        return value / timedelta(milliseconds=1)
    return value.isoformat() if isinstance(value, datetime) else value


def _typed(value: Any, key: str = "") -> Any:
    if key in _USER_DATA or value is None:
        return value
    if key in _DURATIONS:
        return timedelta(milliseconds=value)
    if isinstance(value, dict):
        return {(name := _snake_case(key)): _typed(item, name) for key, item in value.items()}
    return [_typed(item) for item in value] if isinstance(value, list) else value
