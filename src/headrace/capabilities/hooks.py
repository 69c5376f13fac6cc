"""Your functions, called at the points of a run that matter."""

from __future__ import annotations

import asyncio
import copy
import inspect
import logging
import re
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from types import UnionType
from typing import Any, Generic, Self, TypeAlias, TypeVar, overload

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from ..core.capability import AbstractCapability, DepsT
from ..core.chain import close_stream
from ..core.context import RunContext
from ..core.conversation import Conversation
from ..core.run import run_of
from ..core.signature import takes_context
from ..core.tasks import resolved, without_blocking
from ..core.tool import ToolCall
from ..exceptions import (
    ModelRetry,
    PromptBlocked,
    ToolDenied,
    ToolError,
    UsageLimitExceeded,
    UserError,
    loosely,
)
from ..messages import AgentStreamEvent, HookEnd, HookStart, ToolReturnPart, UserPromptPart
from .hook_types import (
    ErrorInput,
    HookResult,
    PostToolUseInput,
    PreToolUseInput,
    SessionEndInput,
    SessionStartInput,
    StopInput,
    UserPromptInput,
)

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")
InputT = TypeVar("InputT")
OneOrMore: TypeAlias = T | Sequence[T]
Opinion: TypeAlias = HookResult | Awaitable[HookResult | None] | None
SessionHook: TypeAlias = Callable[[InputT], Opinion]
RunHook: TypeAlias = Callable[[InputT], Opinion] | Callable[[RunContext[Any], InputT], Opinion]
Listener = TypeVar("Listener", bound=Callable[[RunContext[Any], Any], object])

logger = logging.getLogger("headrace.hooks")
NO_OPINION = HookResult()


class Point(msgspec.Struct, frozen=True):
    """A place where hooks are called."""

    hook_type: str
    may_set: tuple[str, ...] = ()
    """The fields of `HookResult` that mean something here."""
    guards: bool = False
    """If true, a hook that fails denies."""


SESSION_START = Point("sessionStart", ("context",))
SESSION_END = Point("sessionEnd")
PROMPT = Point("userPromptSubmitted", ("decision", "reason", "prompt", "context"), guards=True)
PRE_TOOL = Point("preToolUse", ("decision", "reason", "args", "context"), guards=True)
POST_TOOL = Point("postToolUse", ("decision", "reason", "result", "context"), guards=True)
ERROR = Point("errorOccurred", ("result",))
STOP = Point("agentStop", ("decision", "reason", "context"))


class HookFailed(Exception):
    pass


class Hook:
    """One function at one point."""

    def __init__(
        self, point: Point, function: Callable[..., Any], matcher: str | None, timeout: float | None
    ) -> None:
        self.point = point
        self.function = function
        self.timeout = timeout
        self.name = f"The {point.hook_type} hook {getattr(function, '__name__', type(function).__name__)}"
        in_run = point not in (SESSION_START, SESSION_END)
        try:
            self.takes_ctx = in_run and takes_context(function)
            inspect.signature(function).bind(*[None] * (1 + self.takes_ctx))
        except TypeError:
            raise UserError(f"{self.name} must take (input){' or (ctx, input)' * in_run}") from None
        if matcher is not None and point not in (PRE_TOOL, POST_TOOL, ERROR):
            raise UserError(f"{self.name} is about no tool, so it takes no matcher")
        try:
            # Read as a regular expression, `mcp__*` would match no tool, and its guard would never run.
            self.matcher = matcher and re.compile(re.sub(r"(?<![.\])])(?<!\\\w)\*", ".*", matcher))
        except re.error as error:
            raise UserError(f"The matcher {matcher!r} is no regular expression: {error}") from None

    def matches(self, tool_name: str | None) -> bool:
        return not self.matcher or bool(tool_name and self.matcher.fullmatch(tool_name))

    def check_spelling(self, tools: Collection[str]) -> None:
        """A guard whose matcher misspells a tool would never run. One for an absent tool is no mistake."""
        for word in re.findall(r"(?<![^|(])[\w-]+(?![^|)])", self.matcher.pattern) if self.matcher else ():
            meant = [tool for tool in tools if loosely(tool) == loosely(word)]
            if meant and not any(map(self.matches, meant)):
                raise UserError(f"{self.name} is for {word!r}, which is no tool. Did you mean {meant[0]!r}?")

    async def __call__(self, where: RunContext[Any] | Conversation, input: object) -> HookResult:
        ctx = where if isinstance(where, RunContext) else None
        owner = where.conversation if isinstance(where, RunContext) else where
        id, hook_type = owner.clock.new_id(), self.point.hook_type
        owner.record(HookStart(id, hook_type, ctx.tool_call_id if ctx else None))
        problem: str | None = "The run was stopped."
        try:
            answer = await self._answer((ctx, input) if self.takes_ctx else (input,), owner.clock.durable)
            problem = None
            return answer
        except Exception as error:
            # The error's own text could quote what the hook was to remove, so only the log gets it.
            what = str(error) if isinstance(error, HookFailed) else f"raised {type(error).__name__}"
            problem = f"{self.name} {what}."
            owner.log_error(problem, None if isinstance(error, HookFailed) else error)
            return HookResult(decision="deny", reason=problem) if self.point.guards else NO_OPINION
        finally:
            owner.record(HookEnd(id, hook_type, problem))

    async def _answer(self, args: tuple[object, ...], durable: bool) -> HookResult:
        try:
            async with asyncio.timeout(self.timeout) as limit:
                call = resolved(self.function(*args)) if durable else without_blocking(self.function, *args)
                answer = await call
        except (ToolDenied, PromptBlocked) as refusal:
            answer = HookResult(decision="deny", reason=str(refusal))
        except TimeoutError:
            if not limit.expired():
                raise
        if limit.expired():
            raise HookFailed(f"timed out after {self.timeout:g} seconds")
        return NO_OPINION if answer is None else self._checked(answer)

    def _checked(self, answer: object) -> HookResult:
        if not isinstance(answer, HookResult):
            raise HookFailed(f"returned a {type(answer).__name__}, not a HookResult or None")
        for field in answer.__struct_fields__:
            value = getattr(answer, field)
            if value is not getattr(NO_OPINION, field):
                if field not in self.point.may_set:
                    raise HookFailed(f"set `{field}`, which means nothing there")
                if not isinstance(value, {"args": dict, "result": object}.get(field, str)):
                    raise HookFailed(f"set `{field}` to a {type(value).__name__}")
        if answer.decision not in (None, "allow", "deny", "ask" if self.point is PRE_TOOL else None):
            raise HookFailed(f"cannot decide {answer.decision!r}")
        return answer


class HookDecorator(Generic[InputT]):
    """`@hooks.on.<name>`, bare or with options."""

    def __init__(self, point: Point, timeout: float | None) -> None:
        self.point = point
        self.timeout = timeout
        self.hooks: list[Hook] = []

    @overload
    def __call__(
        self, function: RunHook[InputT], /, *, matcher: str | None = ..., timeout: float | None = ...
    ) -> Callable[..., Any]: ...
    @overload
    def __call__(
        self, /, *, matcher: str | None = ..., timeout: float | None = ...
    ) -> Callable[[RunHook[InputT]], Callable[..., Any]]: ...
    def __call__(self, function: Any = None, /, *, matcher: str | None = None, timeout: Any = UNSET) -> Any:
        if function is None:
            return partial(self, matcher=matcher, timeout=timeout)
        self.hooks.append(Hook(self.point, function, matcher, self.timeout if timeout is UNSET else timeout))
        return function

    def matching(self, tool_name: str | None) -> list[Hook]:
        return [hook for hook in self.hooks if hook.matches(tool_name)]


class HookRegistry:
    """What `hooks.on` is."""

    def __init__(self, timeout: float | None) -> None:
        self.session_start = HookDecorator[SessionStartInput](SESSION_START, timeout)
        self.session_end = HookDecorator[SessionEndInput](SESSION_END, timeout)
        self.user_prompt_submitted = HookDecorator[UserPromptInput](PROMPT, timeout)
        self.pre_tool_use = HookDecorator[PreToolUseInput](PRE_TOOL, timeout)
        self.post_tool_use = HookDecorator[PostToolUseInput](POST_TOOL, timeout)
        self.error = HookDecorator[ErrorInput](ERROR, timeout)
        self.stop = HookDecorator[StopInput](STOP, timeout)
        self.listeners: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []
        self.processors: list[Callable[..., Any]] = []

    @overload
    def event(self, *types: type | UnionType) -> Callable[[Listener], Listener]: ...  # type: ignore[overload-overlap]
    @overload
    def event(self, function: Listener, /) -> Listener: ...
    def event(self, *types: Any) -> Any:
        """Add a listener `(ctx, event)`: bare for every content event, or with the types that it wants."""
        if len(types) == 1 and callable(types[0]) and not _is_type(types[0]):
            return self.event()(types[0])
        if not all(map(_is_type, types)):
            raise UserError(f"An event listener is a function, and its filter is event types, not {types!r}")

        def add(function: F) -> F:
            self.listeners.append((function, types or (object,)))
            return function

        return add

    @overload
    def run_event_stream(self, /) -> Callable[[F], F]: ...
    @overload
    def run_event_stream(self, function: F, /) -> F: ...
    def run_event_stream(self, function: Any = None, /) -> Any:
        """Add an async generator `(ctx, *, stream)`, whose yields replace the stream."""
        if function is None:
            return self.run_event_stream
        self.processors.append(function)
        return function


def _is_type(value: Any) -> bool:
    return isinstance(value, type) or hasattr(value, "__args__")


def _joined(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


class Hooks(AbstractCapability[DepsT]):
    """Give each keyword a function or a list, or decorate with `@hooks.on.<name>`.

    A hook takes `(input)` or `(ctx, input)`, and returns a `HookResult` or None. Hooks of one kind are
    called in order, each on what the last one left, until one denies.
    """

    def __init__(
        self,
        *,
        event: OneOrMore[Callable[[RunContext[DepsT], AgentStreamEvent], object]] = (),
        run_event_stream: OneOrMore[Callable[..., AsyncIterable[AgentStreamEvent]]] = (),
        session_start: OneOrMore[SessionHook[SessionStartInput]] = (),
        session_end: OneOrMore[SessionHook[SessionEndInput]] = (),
        user_prompt_submitted: OneOrMore[RunHook[UserPromptInput]] = (),
        pre_tool_use: OneOrMore[RunHook[PreToolUseInput]] = (),
        post_tool_use: OneOrMore[RunHook[PostToolUseInput]] = (),
        error: OneOrMore[RunHook[ErrorInput]] = (),
        stop: OneOrMore[RunHook[StopInput]] = (),
        matcher: str | None = None,
        timeout: float | None = 60,
    ) -> None:
        """`matcher` is for the two tool hooks given here. `timeout` is each hook's, unless it has its own."""
        self.on = on = HookRegistry(timeout)
        self._session_context = ""
        self._forced_turns = 0
        given: list[tuple[Callable[[Any], object], Any]] = [
            (on.event, event),
            (on.run_event_stream, run_event_stream),
            (on.session_start, session_start),
            (on.session_end, session_end),
            (on.user_prompt_submitted, user_prompt_submitted),
            (on.pre_tool_use(matcher=matcher), pre_tool_use),
            (on.post_tool_use(matcher=matcher), post_tool_use),
            (on.error, error),
            (on.stop, stop),
        ]
        for add, functions in given:
            for function in [functions] if callable(functions) else functions or ():
                add(function)

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def overrides(self, method: str) -> bool:
        on = self.on
        if getattr(type(self), method) is not getattr(Hooks, method):
            return True
        match method:
            case "on_event":
                return bool(on.listeners or self._listeners)
            case "wrap_run_event_stream":
                return bool(on.processors)
            case "for_conversation":
                return bool(on.session_start.hooks or on.session_end.hooks)
            case "wrap_tool_call":
                return bool(on.pre_tool_use.hooks or on.post_tool_use.hooks or on.error.hooks)
            case "wrap_run":
                return any(hook.matcher for hook in on.pre_tool_use.hooks + on.post_tool_use.hooks)
            case "before_prompt":
                return bool(on.user_prompt_submitted.hooks)
        return super().overrides(method)

    @asynccontextmanager
    async def for_conversation(self, conversation: Conversation) -> AsyncIterator[Self]:
        opened = copy.copy(self)
        start = SessionStartInput(conversation.id, conversation.cwd, conversation.resumed)
        answers = [await hook(conversation, start) for hook in self.on.session_start.hooks]
        opened._session_context = _joined(*(answer.context for answer in answers))
        try:
            yield opened
        finally:
            end = SessionEndInput(conversation.id, conversation.cwd, list(conversation.messages))
            for hook in self.on.session_end.hooks:
                await hook(conversation, end)

    async def for_run(self, ctx: RunContext[DepsT]) -> Self:
        return copy.copy(self) if self.on.stop.hooks else self  # Each run counts its own forced turns.

    async def wrap_run(self, ctx: RunContext[DepsT], *, handler: Callable[[], Awaitable[Any]]) -> Any:
        for hook in self.on.pre_tool_use.hooks + self.on.post_tool_use.hooks:
            hook.check_spelling(run_of(ctx).tools)
        return await handler()

    def get_instructions(self) -> str | None:
        return self._session_context or None

    async def before_prompt(self, ctx: RunContext[DepsT], *, prompt: UserPromptPart) -> UserPromptPart:
        for hook in self.on.user_prompt_submitted.hooks:
            answer = await hook(ctx, UserPromptInput(prompt.text))
            if answer.decision == "deny":
                raise PromptBlocked(answer.reason or "A hook refused the prompt.")
            if answer.prompt is not None or answer.context:
                text = _joined(prompt.text if answer.prompt is None else answer.prompt, answer.context)
                attachments = [item for item in prompt.content if not isinstance(item, str)]
                prompt = replace(prompt, content=[text, *attachments] if attachments else text)
        return prompt

    async def wrap_tool_call(
        self,
        ctx: RunContext[DepsT],
        *,
        call: ToolCall,
        handler: Callable[[ToolCall], Awaitable[ToolReturnPart]],
    ) -> ToolReturnPart:
        name, id, context = call.tool.name, call.tool_call_id, ""
        for hook in self.on.pre_tool_use.matching(name):
            before = copy.deepcopy(call.args) if call.approved else None
            answer = await hook(ctx, PreToolUseInput(name, call.args, id))
            context = _joined(context, answer.context)
            if answer.decision == "deny":
                raise ToolDenied(_joined(answer.reason or "A hook refused the call.", context))
            if answer.args is not None:
                call.args = answer.args
            if call.approved and call.args != before:
                call.approved = None  # What was allowed is no longer what would run.
            if answer.decision and call.approved is not False:
                call.approved = answer.decision == "allow"

        part = await self._call_tool(ctx, call, handler)

        for hook in self.on.post_tool_use.matching(name):
            answer = await hook(
                ctx, PostToolUseInput(name, call.args, id, part.content, part.outcome, part.files)
            )
            context = _joined(context, answer.context)
            if answer.decision == "deny":
                raise ToolDenied(_joined("The tool ran, but its result is withheld.", answer.reason, context))
            if answer.result is not UNSET:
                part = replace(part, content=answer.result)
        return replace(part, content=_joined(part.model_response_str(), context)) if context else part

    async def _call_tool(
        self, ctx: RunContext[DepsT], call: ToolCall, handler: Callable[[ToolCall], Awaitable[ToolReturnPart]]
    ) -> ToolReturnPart:
        try:
            return await handler(call)
        except (ToolDenied, UsageLimitExceeded):
            raise
        except (ModelRetry, ToolError) as error:
            return call.failure(error)
        except Exception as error:
            for hook in self.on.error.matching(call.tool.name):
                answer = await hook(ctx, ErrorInput(error, call.tool.name, call.args, call.tool_call_id))
                if answer.result is not UNSET:
                    return call.result(answer.result, "failed")
            raise

    async def after_run(self, ctx: RunContext[DepsT]) -> None:
        if error := ctx.run.error:
            for hook in self.on.error.matching(None):
                await hook(ctx, ErrorInput(error))

    async def before_stop(self, ctx: RunContext[DepsT], *, output: Any) -> None:
        for hook in self.on.stop.hooks:
            answer = await hook(ctx, StopInput(output, self._forced_turns))
            if answer.decision == "deny" or answer.context:
                self._forced_turns += 1
                ctx.enqueue(_joined(answer.reason, answer.context) or "You are not done yet. Go on.")
                return

    async def on_event(self, ctx: RunContext[DepsT], *, event: AgentStreamEvent) -> None:
        for listener, types in self.on.listeners:
            if isinstance(event, types) and (result := listener(ctx, event)) is not None:
                await resolved(result)
        if self._listeners:
            await super().on_event(ctx, event=event)

    async def wrap_run_event_stream(
        self, ctx: RunContext[DepsT], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        async with AsyncExitStack() as exits:
            for processor in reversed(self.on.processors):
                by_name = "stream" in inspect.signature(processor).parameters
                stream = processor(ctx, stream=stream) if by_name else processor(ctx, stream)
                if inspect.iscoroutine(stream):
                    stream.close()
                    raise UserError("A run_event_stream hook must yield events. To watch them, use `event`.")
                exits.push_async_callback(close_stream, stream)
            async for event in stream:
                yield event
