"""Watch or reshape a run's stream with one function."""

from __future__ import annotations

from collections.abc import AsyncIterable, Awaitable, Callable
from functools import partial
from typing import TypeAlias

from ..core.capability import AbstractCapability, DepsT
from ..core.chain import Stage, through
from ..core.context import RunContext
from ..messages import AgentStreamEvent

EventStreamHandler: TypeAlias = Callable[
    [RunContext[DepsT], AsyncIterable[AgentStreamEvent]], Awaitable[None]
]
EventStreamProcessor: TypeAlias = Callable[
    [RunContext[DepsT], AsyncIterable[AgentStreamEvent]], AsyncIterable[AgentStreamEvent]
]


class ProcessEventStream(AbstractCapability[DepsT]):
    """Calls `handler(ctx, events)` once a run.

    A coroutine is an observer: it sees the stream, which passes on unchanged. An async generator is a
    processor: what it yields replaces the stream for everyone further out.
    """

    def __init__(self, handler: EventStreamHandler[DepsT] | EventStreamProcessor[DepsT]) -> None:
        self.handler = handler

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def wrap_run_event_stream(
        self, ctx: RunContext[DepsT], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        return through(partial(self.handler, ctx), stream)

    async def run_stage(self, ctx: RunContext[DepsT], stage: Stage) -> None:
        if type(self).wrap_run_event_stream is ProcessEventStream.wrap_run_event_stream:
            await stage.run(partial(self.handler, ctx))
        else:
            await super().run_stage(ctx, stage)
