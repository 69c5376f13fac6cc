"""The five ways to run an agent. Their overloads check `deps`, and follow a run's own `output_type`."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager as Opens
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypedDict, Unpack, overload

from typing_extensions import TypeVar

from ...capabilities.process_event_stream import EventStreamHandler
from ...core.capability import AnyCapability, Instructions
from ...core.channel import Channel
from ...core.config import RunConfig
from ...core.deferred import DeferredToolResults, take_results
from ...core.journal import Journal
from ...core.model import Model, ModelSettings
from ...core.run import Run
from ...core.runner import Runner
from ...core.stream import Streaming
from ...core.tasks import running_loop
from ...core.tool import Tool
from ...core.usage import RunUsage, UsageLimits
from ...exceptions import UserError
from ...messages import ModelMessage, UserContent
from ...messages.parts import user_prompt_part
from .nodes import AgentRun
from .results import AgentRunEvents, AgentRunResult, OutputT
from .streamed import Reader, StreamedRunResult

if TYPE_CHECKING:
    from typing_extensions import TypeForm

DepsT = TypeVar("DepsT", default=Any, contravariant=True)
T = TypeVar("T", default=Any)
Prompt: TypeAlias = str | Sequence[UserContent] | None
Types: TypeAlias = "type[T] | Sequence[Types[T]]"
"""Being recursive is what lets mypy read a list of different classes."""


class RunOptions(TypedDict, total=False):
    """For one run. Instructions, settings, tools and capabilities add to the agent's. The rest replace."""

    message_history: Sequence[ModelMessage] | None
    deferred_tool_results: DeferredToolResults | None
    user: str | None
    model: Model | str | None
    model_settings: ModelSettings | None
    instructions: Instructions | Sequence[Instructions] | None
    tools: Sequence[Callable[..., Any] | Tool] | None
    capabilities: Sequence[AnyCapability] | None
    event_stream_handler: EventStreamHandler[Any] | None
    usage: RunUsage | None
    usage_limits: UsageLimits | None


class Runs(ABC, Generic[DepsT, OutputT]):
    @abstractmethod
    def config_for(self, options: Mapping[str, Any]) -> RunConfig: ...

    @abstractmethod
    def history_for(self, options: Mapping[str, Any]) -> Sequence[ModelMessage]: ...

    @overload
    async def run(
        self: Runs[None, OutputT],
        user_prompt: Prompt = None,
        *,
        deps: DepsT = ...,
        **options: Unpack[RunOptions],
    ) -> AgentRunResult[OutputT]: ...
    @overload
    async def run(
        self, user_prompt: Prompt = None, *, deps: DepsT, **options: Unpack[RunOptions]
    ) -> AgentRunResult[OutputT]: ...
    @overload
    async def run(
        self,
        user_prompt: Prompt = None,
        *,
        output_type: TypeForm[T],
        deps: DepsT = ...,
        **options: Unpack[RunOptions],
    ) -> AgentRunResult[T]: ...
    @overload
    async def run(
        self,
        user_prompt: Prompt = None,
        *,
        output_type: Sequence[Types[T]],
        deps: DepsT = ...,
        **options: Unpack[RunOptions],
    ) -> AgentRunResult[T]: ...
    @overload
    async def run(
        self,
        user_prompt: Prompt = None,
        *,
        output_type: object,
        deps: DepsT = ...,
        **options: Unpack[RunOptions],
    ) -> AgentRunResult[Any]: ...
    async def run(self, user_prompt: Prompt = None, **options: Any) -> AgentRunResult[Any]:
        runner = self._new_run(user_prompt, options)
        runner.start()
        await runner.result()
        return AgentRunResult(runner.run)

    @overload
    def run_sync(
        self: Runs[None, OutputT],
        user_prompt: Prompt = None,
        *,
        deps: DepsT = ...,
        **options: Unpack[RunOptions],
    ) -> AgentRunResult[OutputT]: ...
    @overload
    def run_sync(
        self, user_prompt: Prompt = None, *, deps: DepsT, **options: Unpack[RunOptions]
    ) -> AgentRunResult[OutputT]: ...
    @overload
    def run_sync(
        self,
        user_prompt: Prompt = None,
        *,
        output_type: TypeForm[T],
        deps: DepsT = ...,
        **options: Unpack[RunOptions],
    ) -> AgentRunResult[T]: ...
    @overload
    def run_sync(
        self,
        user_prompt: Prompt = None,
        *,
        output_type: Sequence[Types[T]],
        deps: DepsT = ...,
        **options: Unpack[RunOptions],
    ) -> AgentRunResult[T]: ...
    @overload
    def run_sync(
        self,
        user_prompt: Prompt = None,
        *,
        output_type: object,
        deps: DepsT = ...,
        **options: Unpack[RunOptions],
    ) -> AgentRunResult[Any]: ...
    def run_sync(self, user_prompt: Prompt = None, **options: Any) -> AgentRunResult[Any]:
        if running_loop():
            raise UserError("run_sync() cannot be used inside an event loop. Use `await agent.run(...)`.")
        return asyncio.run(self.run(user_prompt, **options))

    @overload
    def run_stream_events(
        self: Runs[None, OutputT],
        user_prompt: Prompt = None,
        *,
        deps: DepsT = ...,
        **options: Unpack[RunOptions],
    ) -> Opens[AgentRunEvents[OutputT]]: ...
    @overload
    def run_stream_events(
        self, user_prompt: Prompt = None, *, deps: DepsT, **options: Unpack[RunOptions]
    ) -> Opens[AgentRunEvents[OutputT]]: ...
    @overload
    def run_stream_events(
        self,
        user_prompt: Prompt = None,
        *,
        output_type: TypeForm[T],
        deps: DepsT = ...,
        **options: Unpack[RunOptions],
    ) -> Opens[AgentRunEvents[T]]: ...
    @overload
    def run_stream_events(
        self,
        user_prompt: Prompt = None,
        *,
        output_type: Sequence[Types[T]],
        deps: DepsT = ...,
        **options: Unpack[RunOptions],
    ) -> Opens[AgentRunEvents[T]]: ...
    @overload
    def run_stream_events(
        self,
        user_prompt: Prompt = None,
        *,
        output_type: object,
        deps: DepsT = ...,
        **options: Unpack[RunOptions],
    ) -> Opens[AgentRunEvents[Any]]: ...
    @asynccontextmanager
    async def run_stream_events(
        self, user_prompt: Prompt = None, **options: Any
    ) -> AsyncIterator[AgentRunEvents[Any]]:
        """Every content event, then the result. Leaving the block stops the run."""
        async with self._new_run(user_prompt, options, Channel(), "on") as runner:
            yield AgentRunEvents(runner)

    @overload
    def run_stream(
        self: Runs[None, OutputT],
        user_prompt: Prompt = None,
        *,
        deps: DepsT = ...,
        **options: Unpack[RunOptions],
    ) -> Opens[StreamedRunResult[OutputT]]: ...
    @overload
    def run_stream(
        self, user_prompt: Prompt = None, *, deps: DepsT, **options: Unpack[RunOptions]
    ) -> Opens[StreamedRunResult[OutputT]]: ...
    @overload
    def run_stream(
        self,
        user_prompt: Prompt = None,
        *,
        output_type: TypeForm[T],
        deps: DepsT = ...,
        **options: Unpack[RunOptions],
    ) -> Opens[StreamedRunResult[T]]: ...
    @overload
    def run_stream(
        self,
        user_prompt: Prompt = None,
        *,
        output_type: Sequence[Types[T]],
        deps: DepsT = ...,
        **options: Unpack[RunOptions],
    ) -> Opens[StreamedRunResult[T]]: ...
    @overload
    def run_stream(
        self,
        user_prompt: Prompt = None,
        *,
        output_type: object,
        deps: DepsT = ...,
        **options: Unpack[RunOptions],
    ) -> Opens[StreamedRunResult[Any]]: ...
    @asynccontextmanager
    async def run_stream(
        self, user_prompt: Prompt = None, **options: Any
    ) -> AsyncIterator[StreamedRunResult[Any]]:
        """The answer as it grows. Leaving the block stops the run."""
        runner = self._new_run(user_prompt, options, Channel())
        result: StreamedRunResult[Any] = StreamedRunResult(Reader(runner))
        async with runner:
            await result.wait_for_answer()
            yield result
        result._warn_if_truncated()

    @overload
    def iter(
        self: Runs[None, OutputT],
        user_prompt: Prompt = None,
        *,
        deps: DepsT = ...,
        **options: Unpack[RunOptions],
    ) -> Opens[AgentRun[OutputT]]: ...
    @overload
    def iter(
        self, user_prompt: Prompt = None, *, deps: DepsT, **options: Unpack[RunOptions]
    ) -> Opens[AgentRun[OutputT]]: ...
    @overload
    def iter(
        self,
        user_prompt: Prompt = None,
        *,
        output_type: TypeForm[T],
        deps: DepsT = ...,
        **options: Unpack[RunOptions],
    ) -> Opens[AgentRun[T]]: ...
    @overload
    def iter(
        self,
        user_prompt: Prompt = None,
        *,
        output_type: Sequence[Types[T]],
        deps: DepsT = ...,
        **options: Unpack[RunOptions],
    ) -> Opens[AgentRun[T]]: ...
    @overload
    def iter(
        self,
        user_prompt: Prompt = None,
        *,
        output_type: object,
        deps: DepsT = ...,
        **options: Unpack[RunOptions],
    ) -> Opens[AgentRun[Any]]: ...
    @asynccontextmanager
    async def iter(self, user_prompt: Prompt = None, **options: Any) -> AsyncIterator[AgentRun[Any]]:
        """The run one step at a time. Leaving the block stops it."""
        runner = self._new_run(user_prompt, options, Channel())
        steps: AgentRun[Any] = AgentRun(runner)
        async with runner:
            await steps.read_to_pause()
            yield steps

    def _new_run(
        self,
        prompt: Prompt,
        options: Mapping[str, Any],
        log: Channel[Any] | None = None,
        streaming: Streaming = "off",
    ) -> Runner:
        history, results = self.history_for(options), options.get("deferred_tool_results")
        if prompt is None and not history:
            raise UserError("A run needs a prompt or a message_history")
        config, journal = self.config_for(options), Journal(history)
        if results:
            take_results(journal, results)
        elif prompt is not None or not (config.output.defers and journal.open_questions()):
            journal.close_calls()
        journal.begin_run()
        prompts = [] if prompt is None else [user_prompt_part(prompt)]
        return Runner(Run(config, prompts, journal, log=log, streaming=streaming, usage=options.get("usage")))
