"""The inside of an activity, a step or a task: a small run of its own, with one thing to do."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import nullcontext, suppress
from datetime import UTC, datetime
from typing import Any, cast

from msgspec.structs import replace

from .. import messages as m
from ..capabilities.masking import Masker
from ..capabilities.permissions import PermissionResultDeny
from ..capabilities.permissions.legibility import ILLEGIBLE
from ..core.capability import AbstractCapability
from ..core.chain import Stage
from ..core.clock import Clock
from ..core.context import RunContext
from ..core.conversation import Conversation
from ..core.journal import Journal, interrupted
from ..core.model import Model, ModelSettings
from ..core.model_call import MAX_RETRY_AFTER
from ..core.output import Output
from ..core.response_writer import ResponseWriter
from ..core.run import Run
from ..core.runner import Runner
from ..core.stream import RawParts
from ..core.tasks import stop
from ..core.tool import Tool, ToolCall
from ..core.usage import RunUsage
from ..exceptions import (
    ApprovalRequired,
    CallDeferred,
    HeadraceError,
    ModelConnectionError,
    ModelError,
    RunCancelled,
    StoreError,
    ToolError,
    UserError,
)
from ..messages.record import to_plain
from .approvals import ask_callback
from .claims import Mark
from .durability import Durability
from .jobs import Call, Cue, Ended, Failure, Job, Live, Opened, Remembered, Request, Result, Spent, UnitFailed
from .live import LiveEvent, LiveEvents, redactions
from .packing import pack
from .publisher import Publisher
from .stand_ins import report, with_real_capabilities
from .verdicts import late_refusal, verdict_on, verdicts_ahead

STOP_POLL_SECONDS = 1.0

logger = logging.getLogger("headrace.durable")


class Unit:
    def __init__(self, durability: Durability, job: Job, host: Run, model: Model, deps: Any) -> None:
        """`host` is the workflow's run, or a stand-in for it that has the same tools and capabilities."""
        self.durability = durability
        self.job = job
        self.host = host
        self.model = model
        self.deps = deps

    async def attempt(self, number: int, tries: int) -> Result:
        """Raises only if the engine should try again. Any other error is part of the result."""
        attempt = _Attempt(self, number)
        if error := await attempt.run():
            wait = getattr(error, "retry_after", None) or 0
            if tries < self.durability.max_attempts and self._may_pass(error) and wait <= MAX_RETRY_AFTER:
                await asyncio.sleep(wait - self.durability.retry_delay)
                raise error
            if not isinstance(error, HeadraceError):
                logger.error("The unit %r failed", self.job.label, exc_info=error)
            attempt.result.failure = Failure.of(error)
            if self.job.kind == "finish" and self.job.session_id and not isinstance(error, _NotBegun):
                await self._end_session(attempt.result.failure)
        return attempt.result

    async def _end_session(self, failure: Failure) -> None:
        """A handler or a processor raised. Viewers must still learn that the run is over."""
        *earlier, ended = (e for e in self.job.backlog if isinstance(e, Cue | Opened | Remembered | Ended))
        publisher = Publisher(self.durability.store, self.job, 1, self.host, RawParts())
        async with self.durability.store:
            await publisher.publish(
                [*earlier, Ended("failed", getattr(ended, "failure", None) or failure), Live()]
            )

    def _may_pass(self, error: Exception) -> bool:
        # A tool may have had effects before it raised, so by default its errors are not retried.
        if isinstance(error, ModelError) and self.job.request:
            return error.retryable
        return isinstance(error, (_NotBegun, _TimedOut, *self.durability.retry_on))


async def _gone(**_: Any) -> None:
    raise ToolError("This tool is no longer on offer, so the call was not made.")


class _NotBegun(StoreError):
    """The backlog could not be published, so the unit did nothing."""


class _TimedOut(UnitFailed):
    pass


class _Spending(RunUsage):
    """Notes what a tool's sub-agents add, for the workflow to add as well."""

    spent: list[Spent]

    def add(self, usage: m.RequestUsage, model: str | None, provider: str | None) -> None:
        super().add(usage, model, provider)
        self.spent.append((usage, model, provider))


class _Attempt(AbstractCapability[Any]):
    """It is the outermost stage of its run's chain: what gets this far goes to the store and the handler."""

    def __init__(self, unit: Unit, number: int) -> None:
        self.unit = unit
        self.number = number
        self.result = Result()
        self._events: list[m.LogEvent] = []
        self._error: Exception | None = None
        self._start = time.monotonic()
        self._publisher: Publisher | None = None
        self._limit: asyncio.Timeout | None = None
        self._equipped = unit.host

    async def run(self) -> Exception | None:
        unit, job, host, result = self.unit, self.unit.job, self.unit.host, self.result
        journal = Journal((), host.journal, host.journal.agent_id)
        journal.messages += job.messages
        conversation = Conversation(job.conversation_id, host.conversation.cwd, journal, host.conversation)
        conversation.clock = Clock()
        stages = [self, *redactions(host.capabilities), *(unit.durability.live_processors or ())]
        usage = _Spending(**job.usage)
        usage.spent = result.spent
        own = {"model": unit.model, "deps": unit.deps, "user": job.user, "output": Output()}
        config = replace(host.config, capabilities=(), instructions=(), **own)
        runner = Runner(run := Run(config, [], conversation, id=job.run_id, usage=usage), stages, self._steps)
        try:
            async with unit.durability.store if job.session_id else nullcontext():
                runner.start()
                await runner.result()
        except RunCancelled:
            result.cancelled = True
        except Exception as error:
            self._error = error
        if result.response:
            result.response = replace(result.response, timestamp=datetime.now(UTC))
        result.events = pack(self._events, result.response.parts if result.response else ())
        result.inbox, result.tool_calls = run.inbox, usage.tool_calls - job.usage["tool_calls"]
        return self._error

    async def for_run(self, ctx: RunContext[Any]) -> _Attempt:
        job = self.unit.job
        ctx.prompt, ctx.run_step = job.prompt, job.run_step
        return self

    async def run_stage(self, ctx: RunContext[Any], stage: Stage) -> None:
        events = self._deliver(ctx, stage)
        if (handler := self.unit.durability.event_stream_handler) and self.unit.job.for_handler:
            await handler(ctx, LiveEvents(events, self.unit.job.id, self.number))
        async for _ in events:
            pass

    async def _deliver(self, ctx: RunContext[Any], stage: Stage) -> AsyncIterator[LiveEvent]:
        durability, job, host = self.unit.durability, self.unit.job, self.unit.host
        if job.session_id:
            self._publisher = Publisher(durability.store, job, self.number, host, ctx.run.stream.raw_parts)
        wanted = False
        while batch := await stage.inbox.read(hold=True):
            if publisher := self._publisher:
                try:
                    await publisher.publish(batch)
                except StoreError as error:
                    raise _NotBegun(str(error)) from error
                if publisher.stopped:
                    self._stop()
            for event in batch if durability.event_stream_handler else ():
                if isinstance(event, Cue | Live):
                    wanted = isinstance(event, Live) or event.for_handler
                elif wanted and isinstance(event, m.PermissionRequested):
                    yield Masker.of(host).record(event)
                elif wanted and not isinstance(event, m.LifecycleEvent):
                    yield event
            stage.inbox.release()

    async def _steps(self, run: Run) -> None:
        job, result = self.unit.job, self.result
        backlog: list[Any] = [*job.backlog, Live()]
        await run.stream.emit(backlog)
        await run.stream.chain.drained()
        if job.call and self._publisher and job.call.request_id in self._publisher.illegible:
            result.decision = PermissionResultDeny(ILLEGIBLE)
        if opens := job.kind in ("open", "tool") and not result.stopped:
            self._equipped = await with_real_capabilities(self.unit.host, run.ctx)
        began = not result.stopped
        if began and (job.request or job.kind in ("verdict", "tool") or (job.call and job.call.question)):
            await self._work(run)
        if job.request and job.request.rules and result.response and not (self._error or result.stopped):
            result.verdicts = await verdicts_ahead(self.unit.host, result.response, job.request.rules)
        if opens:
            ctx = replace(run.ctx, _run=run.aside(run.journal, equipped_as=self._equipped))
            result.found = await report(self.unit.host, ctx, job.known_tools)
        if result.stopped and job.call and job.kind == "tool" and not result.returned:
            call = m.ToolCallPart(job.call.tool_name, None, job.call.tool_call_id)
            result.returned = interrupted(call, started=began or self.number > 1)

    async def _work(self, run: Run) -> None:
        job, timeout = self.unit.job, self.unit.durability.timeout
        run.stream.observers.append(self._observe)
        watching = [asyncio.create_task(self._watch_for_stop(job.session_id))] if job.session_id else []
        self._start = time.monotonic()
        try:
            async with asyncio.timeout(timeout) as limit:
                self._limit = limit
                if job.request:
                    await self._request(run, job.request)
                elif job.call:
                    await self._as_host(run, job.call)
        except Exception as error:
            kind = ModelConnectionError if job.request else _TimedOut
            message = f"The unit {job.label!r} took longer than its timeout of {timeout} seconds."
            if not self.result.stopped:
                self._error = kind(message) if limit.expired() else error
        finally:
            self._limit = None
            run.stream.observers.remove(self._observe)
            self.result.duration = time.monotonic() - self._start
            await stop(watching)

    async def _watch_for_stop(self, session_id: str) -> None:
        """A unit that writes learns of a stop sooner."""
        while not self.result.stopped:
            await asyncio.sleep(STOP_POLL_SECONDS)
            with suppress(StoreError):
                mark = Mark.of(await self.unit.durability.store.info(session_id))
                if mark.stop and mark.run_id == self.unit.job.run_id:
                    self._stop()

    def _stop(self) -> None:
        self.result.stopped = True
        if self._limit and not self._limit.expired():
            self._limit.reschedule(0)

    def _observe(self, events: Sequence[m.LogEvent]) -> None:
        if not self._events:
            self.result.first_output = time.monotonic() - self._start
        self._events += events

    async def _request(self, run: Run, request: Request) -> None:
        model = self.unit.model
        messages = self.unit.job.messages if request.messages is None else request.messages
        arguments = messages, cast(ModelSettings, request.settings), request.parameters
        if not request.origin:
            self.result.response = await model.request(*arguments)
            return
        origin = replace(request.origin, execution_attempt=self.number)
        writer = ResponseWriter(model.model_name, model.system, run.stream.emit, request.parameters, origin)
        writer.earlier_call_ids = Journal(messages).call_ids
        try:
            await model.request_stream(*arguments, writer)
            self.result.response = await writer.finish()
        finally:
            self.result.response = self.result.response or writer.unfinished("incomplete")

    async def _as_host(self, run: Run, wanted: Call) -> None:
        """A sub-agent takes its tools and its rules from the run that starts it."""
        job, host = self.unit.job, self._equipped
        if not (wanted.tool_name in host.tools or wanted.found):
            raise UserError(f"This worker's agent has no tool {wanted.tool_name!r}, but the workflow's has.")
        tool = host.tools.get(wanted.tool_name) or Tool(_gone, name=wanted.tool_name, json_schema={})
        call = ToolCall(tool, wanted.tool_call_id, wanted.args)
        run.journal.call_ids.add(call.tool_call_id)  # A stand-in for the workflow's run has no history.
        ctx = replace(
            run.ctx,
            tool_call_id=call.tool_call_id,
            tool_name=tool.name,
            tool_call_approved=wanted.approved,
            retry=job.retry,
            max_retries=job.max_retries,
            _run=run.aside(run.journal, equipped_as=host),
        )
        try:
            if wanted.question:
                self.result.decision = await ask_callback(ctx, call, wanted.question)
            elif job.kind == "verdict" and wanted.terms:
                self.result.verdicts[call.tool_call_id] = await verdict_on(host, call, wanted.terms)
            else:
                returned = await late_refusal(host, call, wanted) or await tool.run(ctx, call)
                self.result.returned = replace(returned, content=to_plain(returned.content))
        except (ApprovalRequired, CallDeferred) as waits:
            self.result.deferred = getattr(waits, "kind", "approval"), to_plain(waits.metadata)
