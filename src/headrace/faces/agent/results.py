"""A run's result, and its events as a plain stream."""

from __future__ import annotations

import logging
from typing import Generic, Self

from typing_extensions import TypeVar

from ...core.run import Run
from ...core.runner import Runner
from ...core.usage import RunUsage
from ...messages import (
    AgentStreamEvent,
    LifecycleEvent,
    ModelMessage,
    ModelResponse,
    PartDeltaEvent,
    RunEnd,
    messages_to_json,
)
from ...messages.events import Event

OutputT = TypeVar("OutputT", default=str, covariant=True)


class RunView:
    """What can be asked of any run, under way or over."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def all_messages(self) -> list[ModelMessage]:
        """Pass these as `message_history` to continue the conversation."""
        return self._run.journal.history()

    def new_messages(self) -> list[ModelMessage]:
        return self.all_messages()[self._run.journal.run_start :]

    def all_messages_json(self) -> bytes:
        return messages_to_json(self.all_messages())

    def new_messages_json(self) -> bytes:
        return messages_to_json(self.new_messages())

    @property
    def usage(self) -> RunUsage:
        return self._run.usage

    @property
    def run_id(self) -> str:
        return self._run.id

    @property
    def response(self) -> ModelResponse:
        """The latest response."""
        return self._run.last_response() or ModelResponse([], state="incomplete")

    @property
    def truncated(self) -> bool:
        """Whether the token limit or a content filter cut the answer short."""
        return bool(self._run.cut_short_by())

    def _warn_if_truncated(self) -> None:
        if cause := self._run.cut_short_by():
            advice = " Raise `max_tokens`." * (self.response.finish_reason == "length")
            logging.getLogger("headrace").warning("The %s cut the answer short.%s", cause, advice)


class AgentRunResult(RunView, Generic[OutputT]):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.output: OutputT = run.lifetime.output
        self._warn_if_truncated()

    def __repr__(self) -> str:
        return f"AgentRunResult(output={self.output!r}{', truncated=True' if self.truncated else ''})"


class AgentRunResultEvent(Event, Generic[OutputT], frozen=True, tag="agent_run_result"):
    """The last event of `run_stream_events`."""

    result: AgentRunResult[OutputT]


class AgentRunEvents(RunView, Generic[OutputT]):
    """The events that leave the chain, then the result. A failed run raises its error instead."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner.run)
        self._runner, self._log = runner, runner.run.stream.log
        self.result: AgentRunResult[OutputT] | None = None
        self._pending: list[AgentStreamEvent] = []  # Newest first.
        self._ended = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> AgentStreamEvent | AgentRunResultEvent[OutputT]:
        while not self._pending:
            if self._ended:
                if self.result:
                    raise StopAsyncIteration
                await self._runner.result()
                self.result = AgentRunResult(self._run)
                return AgentRunResultEvent(self.result)
            batch = await self._log.read()
            if len(batch) == 1 and type(only := batch[0]) is PartDeltaEvent:
                return only  # Nearly every batch of a live stream.
            self._ended = not batch or type(batch[-1]) is RunEnd
            self._pending = [
                event
                for event in reversed(batch)
                if type(event) is PartDeltaEvent or not isinstance(event, LifecycleEvent)
            ]
        return self._pending.pop()

    def cancel(self) -> None:
        """Stop the run. The iteration then raises `RunCancelled`."""
        self._run.lifetime.cancel()
