"""The capability chain: the stream handlers between the loop and the log.

Each handler is a stage with a task of its own, reading one channel and writing the next:

    loop -> head -> innermost stage -> ... -> outermost stage -> the run's log

A stage hands only content events to its handler. Lifecycle events go straight on, in their place.

A stage holds its batch until the handler has taken the last event of it, and only then releases its inbox.
So `drained` means that every handler has taken everything, and not merely that the queues are empty.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeAlias

from msgspec.structs import replace

from ..exceptions import UserError
from ..messages import (
    AgentStreamEvent,
    ChainBroken,
    FunctionToolResultEvent,
    LifecycleEvent,
    LogEvent,
    SubagentEvent,
)
from .channel import Channel
from .exits import not_exiting
from .tasks import join, stop

Handler: TypeAlias = Callable[
    [AsyncIterator[AgentStreamEvent]], AsyncIterable[AgentStreamEvent] | Awaitable[object]
]
StageBody: TypeAlias = Callable[["Stage"], Awaitable[None]]

# A processor that makes many events out of few waits for its reader after this many.
MAX_BURST = 4096


class Stage:
    """One handler's place in the chain, and the stream of content events that the handler reads."""

    __slots__ = ("_detached", "_observing", "_pending", "_relay", "inbox", "outbox")

    def __init__(self, inbox: Channel[LogEvent], outbox: Channel[LogEvent]) -> None:
        self.inbox = inbox
        self.outbox = outbox
        self._pending: list[LogEvent] = []  # Newest first, so that taking one is a pop.
        self._observing = False
        self._detached = False
        self._relay: asyncio.Task[None] | None = None

    async def run(self, handler: Handler) -> None:
        """Call the handler once. What it returns tells a processor from an observer."""
        result = handler(self)
        try:
            if isinstance(result, AsyncIterable):
                await self._process(result)
            elif not isinstance(result, Awaitable):
                raise UserError("A stream handler must be an `async def` function of (ctx, events)")
            else:
                self._observing = True
                await result
            await (self._relay or self._pass_the_rest())
        finally:
            if self._relay:
                await stop([self._relay])

    async def run_batches(
        self, change: Callable[[list[LogEvent]], list[LogEvent] | Awaitable[list[LogEvent]]]
    ) -> None:
        """In place of `run`, for a stage that sees lifecycle events too. None is lost if `change` raises."""
        while batch := await self.inbox.read(hold=True):
            try:
                changed = change(batch)
                batch = changed if isinstance(changed, list) else await changed
            except BaseException:
                self._pending = batch[::-1]
                raise
            await self.outbox.write(batch)
            self.inbox.release()

    async def _process(self, replacement: AsyncIterable[AgentStreamEvent]) -> None:
        outbox = self.outbox
        try:
            async for event in replacement:
                outbox.append(event)
                if len(outbox.unread) > MAX_BURST:
                    await outbox.drained()
        finally:
            if replacement is not self:
                await close_stream(replacement)

    def __aiter__(self) -> Stage:
        return self

    async def __anext__(self) -> AgentStreamEvent:
        while not self._detached and (self._pending or await self._refill()):
            pending = self._pending
            event = pending.pop()
            if isinstance(event, LifecycleEvent):
                self._pass(event)
                continue
            if self._observing:
                # An event moves on once the observer has taken it, and so does the frame behind it.
                self.outbox.append(event)
                while pending and isinstance(pending[-1], LifecycleEvent):
                    self.outbox.append(pending.pop())
            if not pending:
                self.inbox.release()
            return event
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """The handler wants no more events. The run goes on without it."""
        if not self._detached:
            self._detached = True
            self._relay = asyncio.create_task(self._pass_the_rest())

    async def _refill(self) -> bool:
        await self.outbox.drained()
        self._pending = await self.inbox.read(hold=True)
        self._pending.reverse()
        return bool(self._pending)

    def _pass(self, event: LogEvent) -> None:
        if self._observing or isinstance(event, LifecycleEvent):
            self.outbox.append(event)
        if not self._pending:
            self.inbox.release()

    async def _pass_the_rest(self) -> None:
        self._detached = True
        while self._pending or await self._refill():
            self._pass(self._pending.pop())

    def salvage(self) -> None:
        """After a stop: pass on what the handler never reached, without its content."""
        if rest := [*reversed(self._pending), *self.inbox.unread]:
            self.outbox.unread += [ChainBroken(), *filter(None, map(_without_content, rest))]


def _without_content(event: LogEvent) -> LogEvent | None:
    """Viewers must still learn that a tool did its work, or someone may have it done again."""
    if isinstance(event, FunctionToolResultEvent):
        return FunctionToolResultEvent(
            replace(event.part, content="[Not shown: the run was stopped.]", files=())
        )
    if isinstance(event, SubagentEvent) and (inner := _without_content(event.event)):
        return replace(event, event=inner)
    return event if isinstance(event, LifecycleEvent) else None


class Chain:
    """The stages of one run. With none, `head` is the log itself."""

    __slots__ = ("_log", "_stages", "_tasks", "head")

    def __init__(self, log: Channel[LogEvent]) -> None:
        self.head = self._log = log
        self._stages: list[Stage] = []
        self._tasks: list[asyncio.Task[None]] = []

    def start(self, bodies: Sequence[StageBody], fail: Callable[[BaseException], None]) -> None:
        """`bodies` are outermost first. `fail` gets the error of a handler that raises."""
        for body in bodies:
            stage = Stage(inbox=Channel(), outbox=self.head)
            self.head = stage.inbox
            self._stages.insert(0, stage)
            self._tasks.insert(0, asyncio.create_task(self._run_stage(body, stage, fail)))

    def __bool__(self) -> bool:
        return bool(self._stages)

    async def _run_stage(self, body: StageBody, stage: Stage, fail: Callable[[BaseException], None]) -> None:
        try:
            with not_exiting():
                await body(stage)
        except BaseException as error:
            fail(error)
            raise
        if stage.outbox is not self._log:
            stage.outbox.close()

    async def drained(self) -> None:
        """Wait until every handler, and then the log's reader, has taken everything so far."""
        await self._through_stages()
        await self._log.drained()

    async def _through_stages(self) -> None:
        for stage in self._stages:
            await stage.inbox.drained()

    async def finish(self) -> None:
        """End the stream, and wait for each handler to return."""
        if self._stages:
            await self._through_stages()
            self.head.close()
            for task in self._tasks:
                await task

    async def abandon(self, grace: float) -> None:
        """Give the handlers `grace` seconds for what is on its way, then cancel them."""
        try:
            if self._stages and not any(task.done() for task in self._tasks):
                self._log.stop_waiting()
                with suppress(TimeoutError):
                    async with asyncio.timeout(grace):
                        for stage in self._stages:
                            await stage.inbox.handled()
        finally:
            self._log.ending = False
            await stop(self._tasks)
            for stage in self._stages:
                stage.salvage()
                stage.inbox.close()


async def close_stream(stream: object) -> None:
    if aclose := getattr(stream, "aclose", None):
        await aclose()


async def through(
    handler: Handler, source: AsyncIterable[AgentStreamEvent]
) -> AsyncGenerator[AgentStreamEvent]:
    """Put any stream through one handler, outside a run."""
    stage = Stage(inbox=Channel(), outbox=Channel())

    async def feed() -> None:
        try:
            async for event in source:
                stage.inbox.append(event)
                await stage.inbox.drained()
                await stage.outbox.drained()
            stage.inbox.close()
        finally:
            await close_stream(source)

    def on_end(task: asyncio.Task[None]) -> None:
        if task is handling or task.cancelled() or task.exception():
            stage.outbox.close()

    tasks = _, handling = asyncio.create_task(feed()), asyncio.create_task(stage.run(handler))
    for task in tasks:
        task.add_done_callback(on_end)
    try:
        while batch := await stage.outbox.read(hold=True):
            for event in batch:
                assert not isinstance(event, LifecycleEvent)
                yield event
            stage.outbox.release()
        if handling.done() and not handling.exception():
            await join(tasks)
        for task in tasks:
            if task.done():
                task.result()
    finally:
        await stop(tasks)
