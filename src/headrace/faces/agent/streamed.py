"""A run's answer as it grows: as text, or as typed snapshots."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any, Generic, Literal, Self

from msgspec.structs import replace

from ...core.exits import not_exiting
from ...core.output import OUTPUT_TOOL
from ...core.response_writer import text_buffer
from ...core.runner import Runner
from ...core.tasks import Signal
from ...exceptions import ModelRetry, UserError
from ...messages import (
    AgentStreamEvent,
    FinalResultEvent,
    FunctionToolCallEvent,
    LifecycleEvent,
    LogEvent,
    ModelResponseRejectedEvent,
    PartDeltaEvent,
    PartStartEvent,
    PrivateEvent,
    Retracted,
    RunEnd,
    StepPause,
    TextPart,
    TextPartDelta,
    ToolCallPart,
    ToolCallPartDelta,
    TurnStart,
)
from ...messages.record import Record
from ...sessions.view import shown_answer
from .results import OutputT, RunView


class RawEvents(PrivateEvent, frozen=True, tag="raw_events"):
    """Carries the model's own events round the processors, for `stream_output`."""

    events: Sequence[LogEvent]


class Restart(Record, frozen=True):
    """What follows replaces what came before."""

    kind: Literal["text", "json"] = "text"


class Candidate:
    """The response that may be the answer, as chunks. It starts again whenever another takes its place."""

    def __init__(self) -> None:
        self.start = Restart()
        self.whole = text_buffer()
        self.unread: list[str | Restart] | None = []
        """None while the caller is reading something else."""
        self.subscribed = False

    def add(self, chunk: str) -> None:
        if chunk:
            self.whole.write(chunk)
            if self.unread is not None:
                self.unread.append(chunk)

    def restart(self, kind: Literal["text", "json"] = "text") -> None:
        self.start, self.whole = Restart(kind), text_buffer()
        if self.unread is not None:
            self.unread.append(self.start)

    def retract(self) -> None:
        while self.unread and isinstance(self.unread[-1], str):
            self.unread.pop()
        self.restart()

    def subscribe(self) -> list[str | Restart]:
        """A reader that comes late starts with all of the current candidate."""
        if self.unread is None or self.subscribed:
            self.unread = [self.start, self.whole.getvalue()]
        self.subscribed = True
        return self.unread

    def mute(self) -> None:
        if not self.subscribed:
            self.unread = None


class Reader:
    """Reads a run's log one event at a time, as far as the next pause or the end."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.run = runner.run
        self._stream = runner.run.stream
        self.pending: list[LogEvent] = []  # Newest first.
        self.paused = False
        self.ended = False
        self.stopped_by_caller = False
        self._reading = False
        self._has_read = Signal()

    def start_streaming(self) -> None:
        self._stream.streaming = "on"
        self._stream.observers.append(self._pass_raw_events)

    def stop_streaming(self) -> None:
        self._stream.streaming = "off"
        with suppress(ValueError):
            self._stream.observers.remove(self._pass_raw_events)

    def _pass_raw_events(self, events: Sequence[LogEvent]) -> None:
        if self._stream.chain and not isinstance(events[0], LifecycleEvent):
            self._stream.record(RawEvents(events))

    async def fill(self) -> bool:
        """Whether there is more to come. At the end of a failed run, it raises the error."""
        if self._reading:
            await self._has_read.wait()  # Another task reads for both.
        elif not self.pending and not self.paused and not self.ended:
            self._reading = True
            try:
                self._stream.log.release()
                self.pending = (await self._stream.log.read(hold=self._stream.stepwise))[::-1]
                self.ended = not self.pending
            finally:
                self._reading = False
                self._has_read.wake()
        if self.ended and not self.stopped_by_caller:
            await self.runner.result()
        return not self.paused and not self.ended

    def take(self) -> LogEvent | None:
        event = self.pending.pop() if self.pending else None
        if type(event) is StepPause:
            self.paused = True
        elif type(event) is RunEnd:
            self.ended = True
        return event


class AgentStream(RunView, Generic[OutputT]):
    """The events of one node, or of a whole run, and the answer that they spell."""

    def __init__(self, reader: Reader) -> None:
        super().__init__(reader.run)
        self._reader = reader
        self._shown, self._raw = Candidate(), Candidate()
        self._answer_part: int | None = None
        self._held: list[str] | None = None
        reader.start_streaming()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> AgentStreamEvent:
        self._mute_unread_candidates()
        while await self._reader.fill():
            if (event := self._absorb()) and not isinstance(event, LifecycleEvent):
                return event
        raise StopAsyncIteration

    async def stream_text(
        self, *, delta: bool = False, debounce_by: float | None = 0.1
    ) -> AsyncIterator[str]:
        """The text that left the chain: all of the current response so far, or with `delta` only what is new.

        Chunks within `debounce_by` seconds are merged. A delta cannot be taken back, so if the agent
        has output validators, deltas wait until the response has passed them.
        """
        output = self._run.config.output
        if not output.allows_text:
            raise UserError("stream_text() needs text output. For this agent, use stream_output().")
        if delta and output.validators and not self._run.stream.stepwise and not self._reader.ended:
            self._held = [self._shown.whole.getvalue()]
            self._shown.retract()
            self._shown.unread = []
        text = shown = ""
        async for group in self._groups(self._shown, debounce_by):
            if delta:
                if new := "".join([item for item in group if type(item) is str]):
                    yield new
                continue
            for item in group:
                text = text + item if isinstance(item, str) else ""
            if text and text is not shown:
                yield (shown := text)
        if shown and not text:
            yield ""

    async def stream_output(self, *, debounce_by: float | None = 0.1) -> AsyncIterator[OutputT]:
        """Snapshots of the answer as the model writes it, whatever processors do. The last is the output."""
        output = self._run.config.output
        ctx = replace(self._run.ctx, partial_output=True)
        nothing: Any = object()
        text, snapshots, latest = "", None, nothing
        async for group in self._groups(self._raw, debounce_by):
            for item in group:
                if isinstance(item, Restart):
                    text, snapshots = "", self._new_snapshots() if item.kind == "json" else None
                elif snapshots:
                    snapshots.feed(item)
                else:
                    text += item
            if (value := snapshots.latest(nothing) if snapshots else text or nothing) is not nothing:
                try:
                    with not_exiting():
                        latest = await output.check(ctx, value)
                except ModelRetry:
                    continue
                yield latest
        if self._run.outcome == "finished" and self._reader.ended and latest != self._run.lifetime.output:
            yield self._run.lifetime.output

    def _new_snapshots(self) -> Any:
        from .snapshots import Snapshots

        return Snapshots(self._run.config.output)

    def _mute_unread_candidates(self) -> None:
        self._shown.mute()
        self._raw.mute()

    async def _groups(
        self, candidate: Candidate, debounce_by: float | None
    ) -> AsyncIterator[list[str | Restart]]:
        unread = candidate.subscribe()
        self._mute_unread_candidates()
        more = True
        while more or unread:
            while not unread and (more := await self._absorb_batch()):
                pass
            if debounce_by and more:
                with suppress(TimeoutError):
                    async with asyncio.timeout(debounce_by):
                        while not self._reader.ended and await self._absorb_batch():
                            pass
            group = unread.copy()
            unread.clear()
            if debounce_by:
                yield group
            else:
                for item in group:
                    yield [item]

    async def _absorb_batch(self) -> bool:
        reader = self._reader
        if not await reader.fill():
            return False
        while reader.pending and not reader.paused:
            self._absorb()
        return True

    def _absorb(self) -> LogEvent | None:
        event = self._reader.take()
        if event and not self._run.stream.chain:  # With no processor, what is shown is what was written.
            self._absorb_raw((event,))
        if type(event) is PartDeltaEvent:
            if type(event.delta) is TextPartDelta:
                self._show(event.delta.content_delta)
        elif type(event) is RawEvents:
            self._absorb_raw(event.events)
        elif type(event) is PartStartEvent and isinstance(event.part, TextPart):
            self._show(event.part.content)
        elif type(event) is Retracted or type(event) is ModelResponseRejectedEvent:
            self._held = None if self._held is None else []
            self._shown.retract()
        elif type(event) is TurnStart or type(event) is FunctionToolCallEvent:
            # The call says so too, since a processor can hold content back until after its turn.
            self._held = None if self._held is None else []
            self._shown.restart()
        elif type(event) is RunEnd and event.outcome == "finished" and self._held is not None:
            self._shown.restart()
            self._shown.add(shown_answer(self._run, "".join(self._held)))
        if type(event) is Retracted or type(event) is TurnStart:
            self._raw.restart()
            self._answer_part = None
        return event

    def _show(self, chunk: str) -> None:
        if self._held is None:
            self._shown.add(chunk)
        else:
            self._held.append(chunk)

    def _absorb_raw(self, events: Sequence[LogEvent]) -> None:
        output, raw = self._run.config.output, self._raw
        for event in events:
            if type(event) is PartDeltaEvent:
                if event.index == self._answer_part:
                    delta = event.delta
                    if type(delta) is TextPartDelta:
                        raw.add(delta.content_delta)
                    elif type(delta) is ToolCallPartDelta:
                        raw.add(delta.args_delta or "")
            elif type(event) is PartStartEvent:
                part = event.part
                # A function is called only with the whole answer.
                has_snapshots = OUTPUT_TOOL in output.forms and not output.forms[OUTPUT_TOOL].function
                if isinstance(part, TextPart):
                    if not output.allows_text and not has_snapshots:
                        continue
                    if self._answer_part is None and not output.allows_text:
                        raw.restart("json")
                    raw.add(part.content)
                elif isinstance(part, ToolCallPart) and part.tool_name == OUTPUT_TOOL and has_snapshots:
                    raw.restart("json")
                    raw.add(part.args_as_json_str() if isinstance(part.args, dict) else part.args or "")
                else:
                    continue
                self._answer_part = event.index


class StreamedRunResult(AgentStream[OutputT]):
    """What `run_stream` gives. The run carries on through tool calls and retries as it is read."""

    async def wait_for_answer(self) -> None:
        """Read on until a part that could be the answer leaves the chain."""
        while await self._reader.fill() and type(self._absorb()) is not FinalResultEvent:
            pass

    async def get_output(self) -> OutputT:
        self._mute_unread_candidates()
        while await self._absorb_batch():
            pass
        output: OutputT = await self._reader.runner.result()
        return output

    async def cancel(self) -> None:
        """Stop the run, which ends the streams quietly. The history keeps what was produced."""
        self._reader.stopped_by_caller = True
        await self._reader.runner.aclose()

    @property
    def is_complete(self) -> bool:
        return self._run.outcome == "finished"

    @property
    def cancelled(self) -> bool:
        return self._run.outcome == "aborted"
