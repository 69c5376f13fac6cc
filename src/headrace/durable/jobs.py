"""What a workflow tells a unit, and what the engine records of it."""

from __future__ import annotations

import zlib
from typing import Any, Literal, Self, TypeAlias

import msgspec

from .. import exceptions
from ..capabilities.permissions import PermissionMode, PermissionResult, ToolPermissionContext
from ..capabilities.permissions.asking import Concern
from ..core.parameters import ModelRequestParameters, ToolDefinition
from ..exceptions import AgentRunError, HeadraceError, ToolDenied, ToolError
from ..messages import (
    EventOrigin,
    LifecycleEvent,
    ModelMessage,
    ModelResponse,
    Outcome,
    Question,
    QuestionKind,
    RequestUsage,
    ToolReturnPart,
    UserContent,
    UserPromptPart,
)
from ..messages.record import Record, to_plain, well_formed

Kind: TypeAlias = Literal["request", "verdict", "tool", "approval", "open", "audit", "finish"]
PolicyRules: TypeAlias = tuple[list[str], list[str], PermissionMode]
"""What a policy allows, what it denies, and its mode."""
Spent: TypeAlias = tuple[RequestUsage, str | None, str | None]

_ERROR_FIELDS = ("status_code", "request_id", "retry_after", "retryable", "limit")


class UnitFailed(AgentRunError):
    """Your code raised inside a unit. Only the error's type and text outlive it; the worker logs the rest."""


class Failure(Record, frozen=True):
    """An error as data, so that a replay raises what the first run did."""

    kind: str
    message: str
    fields: dict[str, Any] = {}

    @classmethod
    def of(cls, error: BaseException) -> Self:
        message = well_formed(str(error))
        if not isinstance(error, HeadraceError):
            return cls(UnitFailed.__name__, f"{type(error).__name__}: {message}")
        kind = next(each for each in type(error).__mro__ if each.__module__.startswith("headrace."))
        fields = {name: getattr(error, name) for name in _ERROR_FIELDS if hasattr(error, name)}
        return cls(kind.__name__, message, fields)

    def error(self) -> HeadraceError:
        error: HeadraceError = getattr(exceptions, self.kind, UnitFailed)(self.message)
        vars(error).update(self.fields)
        return error


# Events that only a unit's own stream has. As lifecycle events, they keep their place past any processor.


class Cue(LifecycleEvent, frozen=True, tag="cue"):
    """Says whom the events up to the next cue are for."""

    key: str | None = None
    """Viewers get them once for each key. Without one, viewers saw them live."""
    for_handler: bool = False


class Live(LifecycleEvent, frozen=True, tag="live"):
    """The workflow's backlog ends here, and the unit's own events begin."""


class Opened(LifecycleEvent, frozen=True, tag="opened"):
    prompts: list[UserPromptPart]
    history: list[ModelMessage]
    model: str
    tools: list[str]
    user: str | None


class Remembered(LifecycleEvent, frozen=True, tag="remembered"):
    message: ModelMessage


class Waiting(LifecycleEvent, frozen=True, tag="waiting"):
    """The workflow waits for a message that answers the question."""

    question: Question
    builtin: bool = False
    """A server has its own rule for who may approve a built-in tool."""
    timeout: float | None = None
    deadline: float | None = None
    """The timeout as a time, which a unit adds."""

    @property
    def tool_call_id(self) -> str:
        return self.question.tool_call_id


class Ended(LifecycleEvent, frozen=True, tag="ended"):
    outcome: Outcome
    failure: Failure | None = None
    calls_cut: bool = False
    """If the workflow is resumed, the real results of these calls follow."""


class Address(Record, frozen=True):
    """How another process finds the workflow."""

    engine: str
    workflow_id: str
    execution_id: str | None = None
    """For an engine that lets a later workflow have the same id."""


class Request(Record, frozen=True):
    messages: list[ModelMessage] | None
    """None if they are the job's own."""
    settings: dict[str, Any]
    parameters: ModelRequestParameters
    origin: EventOrigin | None
    """None if it is not to be streamed."""
    rules: list[PolicyRules] = []
    """To judge the response's calls by."""


class Terms(Record, frozen=True):
    """What a call is judged by. Workflow code may have changed it, so a worker cannot use its agent's own."""

    rules: list[PolicyRules]
    approved: bool | None
    """What a hook said."""
    requires_approval: bool | Literal["staff"]


class Verdict(Record, frozen=True):
    concerns: list[Concern | None]
    """One for each policy."""
    error: str | None = None
    denied: bool = False

    def checked(self) -> list[Concern | None]:
        if self.error is not None:
            raise (ToolDenied if self.denied else ToolError)(self.error)
        return self.concerns


class Call(Record, frozen=True):
    tool_name: str
    tool_call_id: str
    args: dict[str, Any]
    question: ToolPermissionContext | None = None
    """For `can_use_tool`, in an approval."""
    approved: bool = False
    found: bool = False
    """The tool is a stand-in's, so it may be gone by now."""
    request_id: str | None = None
    """In an approval: that of its question."""
    terms: Terms | None = None
    verdict: Verdict | None = None
    """What the workflow went by when it let the call run."""


class FoundTool(Record, frozen=True):
    definition: ToolDefinition
    requires_approval: bool | Literal["staff"] = False
    sequential: bool = False
    retries: int | None = None


class Found(Record, frozen=True):
    """What the capabilities behind the run's stand-ins offer. Each list has an item for each of them."""

    tools: list[list[FoundTool]] | None = None
    """None if they have not changed."""
    instructions: list[str | None] = []
    """Only as the run opens."""
    events: list[Any] = []


class Job(Record, frozen=True, kw_only=True):
    kind: Kind
    label: str
    """What the engine shows, such as `2.1 look_up`. It is the same on every replay."""
    id: str
    requests: int
    """How many the run has begun. A unit from before the latest one is out of date."""
    session_id: str | None
    address: Address | None = None
    unrecorded: bool = False
    """It runs outside the engine, and so may run again with each replay."""
    backlog: list[Any]
    """The workflow's events of this turn and the last, each after a `Cue`."""
    request: Request | None = None
    call: Call | None = None
    known_tools: str | None = None
    """The digest of the latest `Found.tools`."""

    # For the `RunContext`.
    run_id: str
    conversation_id: str
    user: str | None = None
    run_step: int
    prompt: str | list[UserContent] | None
    messages: list[ModelMessage]
    usage: dict[str, int]
    retry: int
    max_retries: int

    @property
    def for_handler(self) -> bool:
        """Opening and judging have no events, and a question that is only shown again is no news."""
        return self.kind not in ("open", "verdict") and not (self.unrecorded and self.kind == "approval")


class Result(msgspec.Struct, omit_defaults=True):
    """All that the engine keeps of a unit."""

    events: list[Any] = []
    """See `packing`."""
    response: ModelResponse | None = None
    """After a failure, as far as it came."""
    returned: ToolReturnPart | None = None
    verdicts: dict[str, Verdict] = {}
    """By the id of the call."""
    decision: PermissionResult | None = None
    deferred: tuple[QuestionKind, dict[str, Any] | None] | None = None
    """The tool raised `ApprovalRequired` or `CallDeferred`, with this metadata."""
    failure: Failure | None = None
    found: Found | None = None
    audited: list[str] = []
    """The ids of the `AuditLog` lines that were written since another unit ended."""
    duration: float = 0
    first_output: float = 0
    # What a tool did to its run.
    spent: list[Spent] = []
    tool_calls: int = 0
    inbox: list[UserPromptPart] = []
    cancelled: bool = False
    stopped: bool = False
    """Someone stopped the run through its session, so the unit left its work undone."""

    def encode(self) -> bytes:
        return zlib.compress(msgspec.json.encode(self, enc_hook=to_plain))

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return msgspec.json.decode(zlib.decompress(data), type=cls)
