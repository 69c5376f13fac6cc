"""`Agent`: a model, its tools and its capabilities."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import UnionType
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Literal,
    Self,
    TypeAlias,
    TypedDict,
    TypeGuard,
    Unpack,
    overload,
)

from msgspec.structs import replace
from typing_extensions import ParamSpec, TypeVar

from ...capabilities.hooks import Hooks, Listener
from ...capabilities.process_event_stream import ProcessEventStream
from ...core.capability import AbstractCapability
from ...core.config import RunConfig
from ...core.context import RunContext
from ...core.model import Model, checked_settings
from ...core.output import Output
from ...core.tool import Tool
from ...core.usage import UsageLimits
from ...exceptions import UserError
from ...messages import ModelMessage
from ..assemble import as_tool, assemble, own_capabilities
from ..options import DEFAULTS, AgentOptions, CommonOptions, Options, listed, overlay, refuse_option
from .kept_open import KeptOpen
from .nodes import CallToolsNode, End, ModelRequestNode, UserPromptNode
from .results import OutputT
from .runs import DepsT, RunOptions, Runs, T, Types

if TYPE_CHECKING:
    from typing_extensions import TypeForm

    from ...realtime import Realtime

D = TypeVar("D", default=Any)
P = ParamSpec("P", default=...)
F = TypeVar("F", bound=Callable[..., Any])
Text = TypeVar("Text", bound=str | Awaitable[str | None] | None)
ContextTool: TypeAlias = Callable[Concatenate[RunContext[D], P], T]

BARE: dict[str, Any] = {"builtin_tools": False, "compaction": False, "usage_limits": UsageLimits()}
_RUN_OPTIONS = {"deps", "output_type", *RunOptions.__optional_keys__}

_overrides: ContextVar[Mapping[Agent[Any, Any], Mapping[str, Any]]] = ContextVar("overrides")


class ToolOptions(TypedDict, total=False):
    name: str | None
    description: str | None
    retries: int | None
    sequential: bool
    requires_approval: bool | Literal["staff"]
    idempotent: bool
    timeout: float | None
    rename: Mapping[str, str] | None
    json_schema: dict[str, Any] | None


class _OnlyModel(AbstractCapability[Any]):
    def __init__(self, model: Model | str) -> None:
        self._model = model

    def get_model(self) -> Model | str:
        return self._model


class Agent(Runs[DepsT, OutputT]):
    """It holds no state of a run, so one agent can serve any number at once."""

    @overload
    def __init__(
        self,
        model: Model | str | None = None,
        *,
        output_type: TypeForm[OutputT] = ...,
        deps_type: TypeForm[DepsT] = ...,
        **options: Unpack[CommonOptions],
    ) -> None: ...
    @overload
    def __init__(
        self,
        model: Model | str | None = None,
        *,
        output_type: Sequence[Types[OutputT]],
        deps_type: TypeForm[DepsT] = ...,
        **options: Unpack[CommonOptions],
    ) -> None: ...
    @overload
    def __init__(
        self,
        model: Model | str | None = None,
        *,
        output_type: Callable[..., Coroutine[Any, Any, OutputT]],
        deps_type: TypeForm[DepsT] = ...,
        **options: Unpack[CommonOptions],
    ) -> None: ...
    @overload
    def __init__(
        self,
        model: Model | str | None = None,
        *,
        output_type: Callable[..., OutputT],
        deps_type: TypeForm[DepsT] = ...,
        **options: Unpack[CommonOptions],
    ) -> None: ...
    # With deps of its own, a run needs none.
    @overload
    def __init__(
        self: Agent[D | Any, str],
        model: Model | str | None = None,
        *,
        deps: D,
        deps_type: TypeForm[D] = ...,
        **options: Unpack[CommonOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: Agent[D | Any, T],
        model: Model | str | None = None,
        *,
        deps: D,
        output_type: TypeForm[T],
        deps_type: TypeForm[D] = ...,
        **options: Unpack[CommonOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: Agent[Any, Any],
        model: Model | str | None = None,
        *,
        deps: object = ...,
        output_type: object,
        deps_type: object = ...,
        **options: Unpack[CommonOptions],
    ) -> None: ...
    def __init__(self, model: Model | str | None = None, *, deps_type: Any = None, **options: Any) -> None:
        self._options = AgentOptions(model, **BARE | options)
        self.deps_type = deps_type
        self._config: tuple[list[object], RunConfig] | None = None
        self._kept_open = KeptOpen()

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **options: Any) -> Agent[Any, Any]:
        """An agent from a YAML or JSON spec. Name your own capabilities in `custom_capability_types`."""
        from .spec import read_spec_file

        return cls(**read_spec_file(path, options.pop("custom_capability_types", ())) | options)

    @classmethod
    def from_spec(cls, spec: Mapping[str, Any], **options: Any) -> Agent[Any, Any]:
        from .spec import read_spec

        return cls(**read_spec(spec, options.pop("custom_capability_types", ())) | options)

    # Its options.

    @property
    def options(self) -> AgentOptions:
        """Give these to `query()` to run this agent there. A change to them applies from the next run."""
        if not (overrides := _overrides.get({}).get(self)):
            return self._options
        options = overlay(self._options, overrides)
        if model := overrides.get("model"):
            # A test's stand-in must give way neither to a fallback nor to a capability's choice.
            options.fallback_model = overrides.get("fallback_model")
            options.capabilities = [_OnlyModel(model), *listed(options.capabilities)]
        return options

    @options.setter
    def options(self, options: AgentOptions) -> None:
        self._options = options

    @property
    def name(self) -> str:
        return str(self.options.name)

    @property
    def model(self) -> Model | str | None:
        model: Model | str | None = self.options.model
        return model

    @model.setter
    def model(self, model: Model | str | None) -> None:
        self._options.model = model

    if not TYPE_CHECKING:  # A checker would take any name for right.

        def __setattr__(self, name: str, value: object) -> None:
            (partial(setattr, self._options) if name in DEFAULTS else super().__setattr__)(name, value)

    @contextmanager
    def override(self, **options: Unpack[Options[DepsT]]) -> Iterator[None]:
        """Within the block, and only for the current task, these replace the agent's options and a run's."""
        overlay(self._options, options)  # A wrong name is refused here, and not at the first run.
        earlier = _overrides.get({})
        token = _overrides.set({**earlier, self: {**earlier.get(self, {}), **options}})
        try:
            yield
        finally:
            _overrides.reset(token)

    @property
    def config(self) -> RunConfig:
        options = self.options
        state, known = [self.deps_type, *_contents(options)], self._config
        if not (known and list(map(id, state)) == list(map(id, known[0]))):
            known = self._config = state, replace(assemble(options), agent=self, deps_type=self.deps_type)
        return self._kept_open.used_in(known[1], options)

    def config_for(self, options: Mapping[str, Any]) -> RunConfig:
        config = self.config
        if not options:
            return config
        if unknown := options.keys() - _RUN_OPTIONS:
            refuse_option(min(unknown), _RUN_OPTIONS, "A run takes no argument")
        if overridden := _overrides.get({}).get(self):
            options = {name: value for name, value in options.items() if name not in overridden}
        capabilities = list(config.capabilities)
        own = len(own_capabilities(self.options.capabilities))
        added = listed(options.get("capabilities"))
        if own_capabilities(added) != added:
            raise UserError("Give Permissions to the agent, not to one run")
        capabilities[own:own] = added
        if handler := options.get("event_stream_handler"):
            capabilities.insert(0, ProcessEventStream(handler))
        output_type, output = options.get("output_type"), config.output
        changes = {
            "model": options.get("model") or config.model,
            "model_settings": config.model_settings | checked_settings(options.get("model_settings")),
            "output": output if output_type is None else Output(output_type, output.validators, output.mode),
            "capabilities": capabilities,
            "tools": [*config.tools, *map(as_tool, listed(options.get("tools")))],
            "limits": options.get("usage_limits") or config.limits,
        }
        as_given = {
            name: value for name, value in options.items() if name in ("deps", "user", "instructions")
        }
        return overlay(config, changes | as_given, adding=["instructions"])

    def history_for(self, options: Mapping[str, Any]) -> Sequence[ModelMessage]:
        if (own := self.options).resume or own.continue_conversation:
            raise UserError(
                "An Agent that is run directly has no stored session to resume. "
                "Pass message_history, or give agent.options to query()."
            )
        given = options.get("message_history")
        return (own.message_history or ()) if given is None else given

    async def __aenter__(self) -> Self:
        """Its MCP servers stay up until the block ends, and its runs share them."""
        await self._kept_open.enter(self.config, self.options)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._kept_open.leave()

    # Other ways to use it.

    def realtime(self, model: Any = None, **options: Any) -> Realtime:
        """This agent on a voice model. Open it with `async with ....session() as session`."""
        from ...realtime import Realtime

        config = self.config_for(options)
        return Realtime(config, model, self.history_for(options), options.get("usage"))

    def as_tool(self, name: str | None = None, description: str | None = None) -> Tool:
        """This agent as another's tool. Its events appear in the parent's stream as `SubagentEvent`s."""
        from ...core.subagent import run_subagent

        async def delegate(ctx: RunContext[Any], prompt: str) -> Any:
            config = self.config if self.config.deps is not None else replace(self.config, deps=ctx.deps)
            return await run_subagent(ctx, config, prompt, self.options.description or "")

        description = description or self.options.description or f"Give a task to the {self.name} agent."
        tool = Tool(delegate, name=name or self.name, description=description, idempotent=True)
        tool.agent = self
        return tool

    # Decorators.

    def _add(self, field: str, value: object) -> None:
        self._options = overlay(self._options, {field: [value]}, adding=[field])

    @overload
    def tool(self, function: ContextTool[DepsT, P, T], /) -> ContextTool[DepsT, P, T]: ...
    @overload
    def tool(
        self, /, **options: Unpack[ToolOptions]
    ) -> Callable[[ContextTool[DepsT, P, T]], ContextTool[DepsT, P, T]]: ...
    def tool(self, function: Any = None, /, **options: Any) -> Any:
        """Add a tool whose first parameter is the `RunContext`. It takes the options of `Tool`."""
        return self._add_tool(function, {"takes_ctx": True} | options)

    @overload
    def tool_plain(self, function: F, /) -> F: ...
    @overload
    def tool_plain(self, /, **options: Unpack[ToolOptions]) -> Callable[[F], F]: ...
    def tool_plain(self, function: Any = None, /, **options: Any) -> Any:
        """Add a tool that takes no `RunContext`."""
        return self._add_tool(function, {"takes_ctx": False} | options)

    def _add_tool(self, function: Any, options: dict[str, Any]) -> Any:
        if function is None:
            return partial(self._add_tool, options=options)
        self._add("tools", Tool(function, **options))
        return function

    @overload
    def instructions(
        self, function: Callable[[RunContext[DepsT]], Text], /
    ) -> Callable[[RunContext[DepsT]], Text]: ...
    @overload
    def instructions(self, function: Callable[[], Text], /) -> Callable[[], Text]: ...
    @overload
    def instructions(self, /, *, dynamic: bool = ...) -> Callable[[F], F]: ...
    def instructions(self, function: Any = None, /, *, dynamic: bool = True) -> Any:
        """Add instructions, which are always worked out for each run. The function may take the context."""
        if function is None:
            return self.instructions
        self._add("instructions", function)
        return function

    system_prompt = instructions

    @overload
    def output_validator(
        self, function: Callable[[RunContext[DepsT], OutputT], OutputT | Awaitable[OutputT]], /
    ) -> Callable[..., Any]: ...
    @overload
    def output_validator(
        self, function: Callable[[OutputT], OutputT | Awaitable[OutputT]], /
    ) -> Callable[..., Any]: ...
    def output_validator(self, function: Any, /) -> Any:
        """Check or change the answer. Raising `ModelRetry` has the model try again."""
        self._add("output_validators", function)
        return function

    @overload
    def on_event(self, *types: type | UnionType) -> Callable[[Listener], Listener]: ...  # type: ignore[overload-overlap]
    @overload
    def on_event(self, function: Listener, /) -> Listener: ...
    def on_event(self, *types: Any) -> Any:
        """Add a listener `(ctx, event)` for these event types, or for all."""
        hooks: Hooks[Any] = Hooks()
        self._add("capabilities", hooks)
        return hooks.on.event(*types)

    # For narrowing the nodes of `iter`.

    @staticmethod
    def is_user_prompt_node(node: object) -> TypeGuard[UserPromptNode]:
        return isinstance(node, UserPromptNode)

    @staticmethod
    def is_model_request_node(node: object) -> TypeGuard[ModelRequestNode]:
        return isinstance(node, ModelRequestNode)

    @staticmethod
    def is_call_tools_node(node: object) -> TypeGuard[CallToolsNode]:
        return isinstance(node, CallToolsNode)

    @staticmethod
    def is_end_node(node: object) -> TypeGuard[End[Any]]:
        return isinstance(node, End)


def _contents(options: AgentOptions) -> Iterator[object]:
    """Each value, and what is in each list and dict, since those can be changed in place."""
    for value in vars(options).values():
        yield value
        if isinstance(value, list | dict):
            yield from value.values() if isinstance(value, dict) else value
