"""The one set of options that every face takes.

They are listed once, as keywords. The three classes differ only in what a signature spells out itself.
"""

from __future__ import annotations

import asyncio
import copy
import os
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Number
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, NoReturn, TypedDict, Unpack

from typing_extensions import TypeVar

from ..exceptions import UserError, suggestion

if TYPE_CHECKING:
    from ..capabilities.mcp.settings import McpServerConfig
    from ..capabilities.permissions import CanUseTool, PermissionMode, Sandbox
    from ..capabilities.subagents import AgentDefinition
    from ..core.capability import AnyCapability, Instructions
    from ..core.context import RunContext
    from ..core.model import Model, ModelSettings
    from ..core.store import Store
    from ..core.tool import Tool
    from ..core.usage import UsageLimits
    from ..messages import ModelMessage
    from ..models.endpoint import ApiKey
    from ..tools.ask_user import UserInputHandler
    from .agent import Agent

T = TypeVar("T")
DepsT = TypeVar("DepsT", default=Any)


class CommonOptions(TypedDict, total=False):
    name: str
    description: str | None
    """What a parent model reads when this agent is its tool."""

    # The model.
    base_url: str | None
    api_key: ApiKey | None
    """Like `base_url`, it applies only to the provider that `model` names."""
    model_settings: ModelSettings | None
    fallback_model: Model | str | Sequence[Model | str] | None
    request_retries: int
    context_window: int | None
    """In tokens, for a model whose window we cannot look up."""
    compaction: bool | None
    """Summarise old turns when the context fills. On by default, except for a bare `Agent`."""

    # What it is told.
    system_prompt: str | Sequence[str] | None
    """Replaces the built-in prompt."""
    instructions: Instructions | Sequence[Instructions] | None
    """Added to the system prompt."""
    skill_directories: Sequence[str | os.PathLike[str]] | None

    # What it can do.
    tools: Sequence[Callable[..., Any] | Tool | Agent[Any, Any] | str] | None
    """Your functions and agents, and names of built-in tools. Naming some, or `[]`, leaves out the others."""
    builtin_tools: bool | None
    """The built-in tools, prompt, skills and `AGENTS.md`. On by default, except for a bare `Agent`."""
    capabilities: Sequence[AnyCapability] | None
    mcp_servers: Mapping[str, McpServerConfig] | None
    agents: Mapping[str, AgentDefinition] | None
    cwd: str | os.PathLike[str] | None
    env: Mapping[str, str] | None
    """Added to the environment of the commands that Bash runs."""
    user: str | None
    """Whom it works for, as `ctx.user`. A stored session belongs to them."""
    tool_timeout: float | None

    # What it may do.
    allowed_tools: Sequence[str]
    """Tools and rules that need no approval. It hides nothing."""
    disallowed_tools: Sequence[str]
    can_use_tool: CanUseTool | None
    permission_mode: PermissionMode | None
    add_dirs: Sequence[str | os.PathLike[str]]
    sandbox: Sandbox | Mapping[str, Any] | bool | None
    """Confine Bash with bubblewrap. Its commands then need no approval."""

    # Who answers its questions.
    on_user_input_request: UserInputHandler | None
    """Gives the model the `AskUser` tool, and answers it."""
    wait_for_answers: bool | None
    """In a stored session, a question that no callback takes waits there, for any process to answer."""

    # Its answer.
    output_format: Mapping[str, Any] | None
    """`{"type": "json_schema", "schema": ...}`: another spelling of `output_type`."""
    output_mode: Literal["tool", "native"] | None
    output_validators: Sequence[Callable[[Any], Any] | Callable[[RunContext[Any], Any], Any]]
    retries: int | None
    """How often in a row the model may get a tool call or the answer wrong."""

    # Its limits, for each prompt.
    usage_limits: UsageLimits | None
    max_turns: int | None
    max_budget_usd: float | None

    # The stored session behind `query()` and `Client`.
    include_partial_messages: bool
    abort_event: asyncio.Event | None
    """Setting it interrupts `query()`, which then gives its result."""
    store: Store | str | os.PathLike[str] | None
    """A store, `"memory"`, a SQLite file or a database's URL. The default is in the user's data folder."""
    session_id: str | None
    """The id for a new session."""
    resume: str | None
    continue_conversation: bool
    """Resume the latest session of `cwd`."""
    fork_session: bool
    """With `resume` or `continue_conversation`: go on in a copy."""
    resume_session_at: str | None
    """With either of those: keep the conversation only as far as this message."""
    continue_pending_work: bool
    """With either of those: go on with the prompts that the session had not finished."""
    message_history: Sequence[ModelMessage] | None
    """What a new session starts from."""
    metadata: Mapping[str, Any] | None
    """Your own plain data, kept with the session."""


class OptionsAfterModel(CommonOptions, Generic[DepsT], total=False):
    deps: DepsT
    output_type: Any
    """A type or a function, a union or list of those, or a JSON schema."""


class Options(OptionsAfterModel[DepsT], total=False):
    model: Model | str | None
    """`provider:name`. Without it, `HEADRACE_MODEL` decides, then the embedded model."""


NAMES = list(Options.__annotations__)
DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(NAMES),
    **dict.fromkeys(["allowed_tools", "disallowed_tools", "add_dirs", "output_validators"], ()),
    **dict.fromkeys(["continue_conversation", "fork_session", "continue_pending_work"], False),
    "include_partial_messages": False,
    "name": "agent",
    "output_type": str,
    "request_retries": 2,
    "retries": 1,
}
_NOT_SHOWN = {"base_url", "api_key", "mcp_servers", "env", "deps", "store", "message_history"}

# What the SDKs that people come from call things.
_OURS = {
    "hooks": "capabilities=[Hooks(...)]",
    "toolsets": "`tools` or `mcp_servers`",
    "on_permission_request": "`can_use_tool`",
    "working_directory": "`cwd`",
    "system_message": "`instructions` or `system_prompt`",
    "append_system_prompt": "`instructions`",
    "available_tools": "`tools`",
    "excluded_tools": "`disallowed_tools`",
    "custom_agents": "`agents`",
    "infinite_sessions": "`compaction`",
    "provider": "model='provider:name', with `base_url` and `api_key`",
    "history_processors": "a capability's `wrap_model_request`",
    "event_stream_handler": "capabilities=[ProcessEventStream(handler)]",
    "instrument": "capabilities=[Tracing()]",
    "streaming": "`include_partial_messages`",
    **dict.fromkeys(["output_retries", "tool_retries"], "`retries`"),
    **dict.fromkeys(["result_type", "response_model"], "`output_type`"),
    **dict.fromkeys(["effort", "reasoning_effort"], "model_settings={'reasoning_effort': ...}"),
    **{name: f"model_settings={{{name!r}: ...}}" for name in ("temperature", "max_tokens", "timeout")},
}


# The options whose misuse would otherwise pass unnoticed, or show only late in a run.
_KINDS: dict[str, Any] = {"bool": int, "int": Number, "float": Number, "Mapping[str, str]": Mapping}
_WANTED = {
    name: kind
    for name, annotation in Options.__annotations__.items()
    if (kind := annotation.__forward_arg__.removesuffix(" | None")) in _KINDS
}


def refuse_option(name: str, known: Iterable[str], problem: str = "There is no option") -> NoReturn:
    advice = f" Use {_OURS[name]}." if name in _OURS else suggestion(name, known)
    raise TypeError(f"{problem} {name!r}.{advice}")


def _with_a_field_for_each_option(cls: type[T]) -> type[T]:
    cls.__annotations__ = dict.fromkeys(NAMES, Any)
    for name, default in DEFAULTS.items():
        setattr(cls, name, field(default=default, repr=name not in _NOT_SHOWN))
    return dataclass(cls, init=False, eq=False)


@_with_a_field_for_each_option
class AgentOptions:
    """`query()` takes one of these. `Agent(...)` and `create_session(...)` take its fields as keywords."""

    def __init__(self, model: Model | str | None = None, **options: Unpack[OptionsAfterModel]) -> None:
        for name, value in {"model": model, **options}.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in DEFAULTS:
            refuse_option(name, NAMES)
        if name in _WANTED and value is not None and not isinstance(value, _KINDS[_WANTED[name]]):
            advice = " A provider's own tools go in model_settings, as `provider_tools`." * (
                name == "builtin_tools"
            )
            raise TypeError(f"{name} takes {_WANTED[name]}, not {type(value).__name__}.{advice}")
        if name == "user" and value is not None and not (isinstance(value, str) and value):
            raise UserError(f"user must be a str that is not empty, not {value!r}")
        vars(self)[name] = value

    if TYPE_CHECKING:
        __dataclass_fields__: ClassVar[dict[str, Any]]

        def __getattr__(self, name: str) -> Any: ...


def listed(value: object) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def overlay(base: T, changes: Mapping[str, Any], adding: Container[str] = ()) -> T:
    """A copy of options with these changes. Those that are named in `adding` extend the base's lists."""
    merged = copy.copy(base)
    for name, value in changes.items():
        setattr(merged, name, [*listed(getattr(base, name)), *listed(value)] if name in adding else value)
    return merged
