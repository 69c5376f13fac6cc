"""The contract for a capability: anything that watches, reshapes or extends a run."""

from __future__ import annotations

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import Any, ClassVar, Generic, Self, TypeAlias

import msgspec
from typing_extensions import TypeVar

from ..messages import (
    AgentStreamEvent,
    ModelMessage,
    ModelResponse,
    SkillInfo,
    ToolReturnPart,
    UserPromptPart,
)
from .chain import Stage
from .context import RunContext
from .conversation import Conversation
from .effects import Effects
from .model import Model, ModelRequestContext
from .tasks import resolved
from .tool import Tool, ToolCall

DepsT = TypeVar("DepsT", default=Any)
F = TypeVar("F", bound=Callable[..., Any])

_Text: TypeAlias = str | Awaitable[str | None] | None
Instructions: TypeAlias = str | Callable[[], _Text] | Callable[[RunContext[Any]], _Text]


class ModelSelectionContext(msgspec.Struct):
    """What a callable from `get_model()` is given before each request."""

    run_context: RunContext[Any]
    model: Model | None
    messages: Sequence[ModelMessage]

    @property
    def deps(self) -> Any:
        return self.run_context.deps

    @property
    def run_step(self) -> int:
        return self.run_context.run_step


def on_event(*types: type) -> Callable[[F], F]:
    """Marks a capability's method `(self, ctx, event)` as a listener for these event types, or for all."""

    def mark(method: F) -> F:
        vars(method)["listens_to"] = types or (object,)
        return method

    return mark


class AbstractCapability(Generic[DepsT]):
    """Override what you need. In a list of capabilities, earlier is further out."""

    inherited: ClassVar[bool] = False
    """Whether all of it applies to sub-agents too, and not only `wrap_tool_call` and `offers`."""
    only_watches: ClassVar[bool] = False
    """Whether its `wrap_tool_call` never refuses or changes a call."""
    reopens_freely: ClassVar[bool] = False
    """Whether closing `for_conversation` loses nothing, so that a waiting session can be put away."""
    _listeners: ClassVar[dict[str, tuple[type, ...]]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        marked = {name: value.listens_to for name, value in vars(cls).items() if hasattr(value, "listens_to")}
        cls._listeners = cls._listeners | marked

    @classmethod
    def get_serialization_name(cls) -> str | None:
        """Its name in an agent spec. None for one that holds a callable, and so cannot be declared."""
        return cls.__name__

    @classmethod
    def from_spec(cls, *args: Any, **kwargs: Any) -> Self:
        return cls(*args, **kwargs)

    def overrides(self, method: str) -> bool:
        """A run pays only for the methods that are in use."""
        if method == "on_event" and self._listeners:
            return True
        return getattr(type(self), method) is not getattr(AbstractCapability, method)

    # Lifetime. Both give the instance to use, so one capability can serve many runs at once.

    def for_conversation(
        self, conversation: Conversation
    ) -> AbstractAsyncContextManager[AbstractCapability[DepsT]]:
        """Open for as long as a session, a `query()` or a bare agent's run. It may close in another task."""
        return nullcontext(self)

    async def for_run(self, ctx: RunContext[DepsT]) -> AbstractCapability[DepsT]:
        return self

    # What it adds.

    def get_tools(self) -> Sequence[Tool]:
        return ()

    def offers(self, tool: Tool) -> bool:
        """False hides a tool from the model, and refuses a call to it."""
        return True

    def get_instructions(self) -> Instructions | None:
        return None

    def get_skills(self) -> Sequence[SkillInfo]:
        return ()

    def get_model(self) -> Model | str | Callable[[ModelSelectionContext], Any] | None:
        """A model to use in place of the agent's, or a callable that picks one for each request."""
        return None

    def get_effects(self) -> Effects | None:
        return None

    # The steps.

    async def wrap_run(self, ctx: RunContext[DepsT], *, handler: Callable[[], Awaitable[Any]]) -> Any:
        return await handler()

    async def before_prompt(self, ctx: RunContext[DepsT], *, prompt: UserPromptPart) -> UserPromptPart:
        """The prompt as it is to enter the history. Raise `PromptBlocked` to refuse it."""
        return prompt

    async def wrap_model_request(
        self,
        ctx: RunContext[DepsT],
        *,
        request_context: ModelRequestContext,
        handler: Callable[[ModelRequestContext], Awaitable[ModelResponse]],
    ) -> ModelResponse:
        return await handler(request_context)

    async def wrap_tool_call(
        self,
        ctx: RunContext[DepsT],
        *,
        call: ToolCall,
        handler: Callable[[ToolCall], Awaitable[ToolReturnPart]],
    ) -> ToolReturnPart:
        """Raise `ToolDenied` to refuse the call. A sub-agent's calls come through here too."""
        return await handler(call)

    async def before_stop(self, ctx: RunContext[DepsT], *, output: Any) -> None:
        """The run has its answer. `ctx.enqueue(...)` makes it go on."""

    async def after_run(self, ctx: RunContext[DepsT]) -> None:
        """The run is over, however it ended: see `ctx.run.outcome` and `ctx.run.error`."""

    # The stream.

    async def on_event(self, ctx: RunContext[DepsT], *, event: AgentStreamEvent) -> None:
        """Sees each content event before any processor does."""
        for name, types in self._listeners.items():
            if isinstance(event, types):
                await resolved(getattr(self, name)(ctx, event))

    async def wrap_run_event_stream(
        self, ctx: RunContext[DepsT], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        """Called once a run. What it yields replaces the stream for everyone further out."""
        async for event in stream:
            yield event

    async def run_stage(self, ctx: RunContext[DepsT], stage: Stage) -> None:
        """The level below `wrap_run_event_stream`: override it to see batches and lifecycle events."""
        await stage.run(lambda events: self.wrap_run_event_stream(ctx, stream=events))

    def mask(self, text: str) -> str:
        """Applied to free text that a face shows outside the content stream: prompts, titles and errors."""
        return text


AnyCapability: TypeAlias = AbstractCapability[Any]


def using(capabilities: Iterable[AnyCapability], method: str) -> list[AnyCapability]:
    return [capability for capability in capabilities if capability.overrides(method)]


async def open_capabilities(
    capabilities: Iterable[AnyCapability], conversation: Conversation
) -> list[AnyCapability]:
    """Close the conversation even if this fails."""
    opened = [
        await conversation.exits.enter_async_context(each.for_conversation(conversation))
        if each.overrides("for_conversation")
        else each
        for each in capabilities
    ]
    conversation.masks = masks_of(opened)
    return opened


def masks_of(capabilities: Iterable[AnyCapability]) -> list[Callable[[str], str]]:
    return [each.mask for each in reversed(using(capabilities, "mask"))]


def tool_guards(capabilities: Iterable[AnyCapability]) -> list[AnyCapability]:
    return [each for each in capabilities if each.overrides("wrap_tool_call") or each.overrides("offers")]


def wrapped(
    methods: Sequence[Callable[..., Awaitable[Any]]],
    ctx: RunContext[Any],
    keyword: str,
    innermost: Callable[[Any], Awaitable[Any]],
) -> Callable[[Any], Awaitable[Any]]:
    """`innermost` inside `wrap_*` methods, of which the first is furthest out."""

    def layer(method: Callable[..., Awaitable[Any]], handler: object, value: object) -> Awaitable[Any]:
        return method(ctx, handler=handler, **{keyword: value})

    for method in reversed(methods):
        innermost = partial(layer, method, innermost)
    return innermost
