"""The owner of a run: one task, which starts everything and leaves nothing behind."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal, Self, TypeAlias

from ..exceptions import RunCancelled
from ..messages import (
    AgentStreamEvent,
    LifecycleEvent,
    LogEvent,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    Outcome,
    PartEndEvent,
    RunEnd,
    StepPause,
    UserPromptPart,
)
from .capability import AnyCapability, tool_guards, using
from .chain import Chain, StageBody
from .config import RunConfig
from .context import RunContext
from .conversation import Conversation
from .history import interrupted
from .log import SLACK, Log
from .loop import take_steps
from .model_call import model_offer
from .response_writer import text_of
from .schema import with_context
from .tasks import join, resolved
from .tool import Tool
from .usage import RunUsage

Streaming: TypeAlias = Literal["off", "if-possible", "on"]

# Seconds that handlers get for the events still on their way to them.
GRACE_AFTER_FAILURE = 0.5
GRACE_AFTER_STOP = 0.02


class Unheard(Log[LogEvent]):
    """The log of a run that nobody reads."""

    __slots__ = ()

    def __init__(self) -> None:
        super().__init__()
        self.closed = True


class Run:
    """A face builds one, calls `start`, and reads `log` until `RunEnd`."""

    ctx: RunContext[Any]
    task: asyncio.Task[Any]

    def __init__(
        self,
        config: RunConfig,
        prompts: Sequence[UserPromptPart],
        *,
        conversation: Conversation | None = None,
        history: Iterable[ModelMessage] = (),
        log: Log[LogEvent] | None = None,
        streaming: Streaming = "off",
        usage: RunUsage | None = None,
        parent: Run | None = None,
        steps: Callable[[Run], Awaitable[Any]] = take_steps,
    ) -> None:
        """Without an open `conversation`, the run makes one from `history` and closes it at the end."""
        self.config = config
        self.prompts = prompts
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.effects = config.effects()
        self.id = self.effects.new_id()
        self._owns_conversation = conversation is None
        self.conversation: Conversation = conversation or Conversation(
            self.id, config.cwd, history, parent.conversation if parent else None
        )
        self.first_new_message = len(self.conversation.messages)
        self.log = Unheard() if log is None else log
        self.chain = Chain((), self.log, self.fail)
        self.streaming = streaming
        self.usage = usage or RunUsage()
        self._steps = steps

        self.stepwise = False
        """Wait for the reader before each step."""
        self.tap: Callable[[Sequence[AgentStreamEvent]], None] | None = None
        """Given each batch of the model's events before the chain is."""
        self.witness: Callable[[Sequence[LogEvent]], None] | None = None
        """Given every event, lifecycle ones too, before the chain is."""
        self.raw_texts: set[str] = parent.raw_texts if parent else set()
        """Parts as the model wrote them, by which a face knows whether a processor rewrote one."""
        self.inbox: list[UserPromptPart] = []
        self.capabilities: list[AnyCapability] = []
        self.tool_guards: list[AnyCapability] = []
        self.tools: dict[str, Tool] = {}
        self.instructions: str | None = None
        self.failed_turns: dict[str | None, int] = {}
        """For each tool, and for the answer under None: how many tries in a row went wrong."""

        self.outcome: Outcome | None = None
        self.output: Any = None
        self.error: BaseException | None = None
        self.error_was_raised = False
        self._started = self._stopping = self._concluded = self._abandoned = False

    # For the faces.

    def start(self) -> None:
        self.task = asyncio.create_task(self._live(), name=f"headrace-run-{self.id[:8]}")
        self.task.add_done_callback(self._conclude)

    async def __aenter__(self) -> Self:
        self.start()
        return self

    async def __aexit__(self, raised: object, *_: object) -> None:
        await self.aclose()
        if self.error and not raised and not self.error_was_raised:
            raise self.error

    def cancel(self) -> None:
        """Stop soon. It interrupts only once, so that cleaning up is never cut short."""
        if not self._stopping:
            self._stopping = True
            if self._started:
                self.task.cancel()

    def fail(self, error: BaseException) -> None:
        if not self._stopping and not isinstance(error, asyncio.CancelledError):
            self.error = error
        self.cancel()

    async def stop(self) -> None:
        """Cancel, and wait until `RunEnd` is on the log."""
        self._stopping |= bool(self.task.cancelling())  # As when the event loop ends, and cancels every task.
        self.cancel()
        try:
            await join([self.task])
        finally:
            self._conclude(self.task)

    async def aclose(self) -> None:
        """The caller leaves. When this returns, nothing that the run started is left."""
        self._abandoned = True
        self.log.close()
        await self.stop()
        if self.outcome == "aborted":
            await self.release_connections()

    async def release_connections(self) -> None:
        if hasattr(self, "ctx"):
            await self.ctx.model.release()

    async def result(self) -> Any:
        """The output, or the run's error. Cancelling this stops the run."""
        try:
            await asyncio.shield(self.task)
        except asyncio.CancelledError:
            await self.aclose()
            raise
        self._conclude(self.task)
        self.error_was_raised = True
        if self.outcome == "aborted":
            raise RunCancelled(messages=self.conversation.messages)
        if self.error:
            raise self.error
        return self.output

    def last_response(self) -> ModelResponse | None:
        messages = self.conversation.messages[self.first_new_message :]
        return next((each for each in reversed(messages) if isinstance(each, ModelResponse)), None)

    # For the steps.

    def record(self, event: LogEvent) -> None:
        if self.witness:
            self.witness((event,))
        head = self.chain.head
        (self.log if head.closed and isinstance(event, LifecycleEvent) else head).append(event)

    async def emit(self, events: Sequence[AgentStreamEvent]) -> None:
        """Like `record`, but it waits while the readers are behind."""
        self._note(events)
        await self.chain.head.write(events)

    def offer(self, events: Sequence[AgentStreamEvent]) -> bool:
        """Emit, unless that would mean waiting."""
        head = self.chain.head
        if len(head.unread) + len(events) > SLACK:
            return False
        self._note(events)
        head.extend(events)
        return True

    def _note(self, events: Sequence[AgentStreamEvent]) -> None:
        if self.witness:
            self.witness(events)
        if self.tap:
            self.tap(events)
        if self.parent or self.chain.head is not self.log:
            for event in events:
                if type(event) is PartEndEvent:
                    self.raw_texts.add(text_of(event.part))

    async def pause(self) -> None:
        """Between two steps."""
        if self.stepwise:
            self.record(StepPause())
            await self.chain.drained()
        await self.checkpoint()

    async def checkpoint(self) -> None:
        """Honour a stop that came before the task began, or whose `CancelledError` a tool swallowed."""
        if self._stopping:
            # If it is yet to be delivered, let that be here and not while cleaning up.
            await asyncio.sleep(0)
            raise asyncio.CancelledError

    def offers(self, tool: Tool) -> bool:
        return all(guard.offers(tool) for guard in self.tool_guards)

    # The task.

    async def _live(self) -> None:
        self._started = True
        conversation = self.conversation
        outer_sink, conversation.sink = conversation.sink, self.record
        try:
            try:
                await self._work()
                if self._abandoned and self.outcome == "aborted":
                    await self.release_connections()  # A caller under a cancel scope cannot wait for this.
                for capability in using(self.capabilities, "after_run"):
                    await capability.after_run(self.ctx)
            finally:
                conversation.sink = outer_sink or self.log.append
                if self._owns_conversation:
                    await conversation.close()
        except Exception as error:
            self.error = self.error or error

    async def _work(self) -> None:
        try:
            if self._owns_conversation:
                self.conversation.effects = self.effects
                await self.conversation.open(self.config.capabilities)
            await self._prepare()
            self.output = await self._wrapped_steps()
            await self.chain.finish()
            await self.checkpoint()
            self._stopping, self.outcome = True, "finished"
        except BaseException as error:
            await self._give_up(error)

    async def _give_up(self, error: BaseException) -> None:
        stopped = isinstance(error, asyncio.CancelledError)
        if not stopped and not self._stopping:
            self.error = error
        self._stopping, self.outcome = True, "failed" if self.error else "aborted"
        self.task.uncancel()
        messages = self.conversation.messages
        if messages and isinstance(last := messages[-1], ModelResponse) and last.tool_calls:
            self.conversation.add(ModelRequest([*map(interrupted, last.tool_calls)], state="interrupted"))
        await self.chain.abandon(GRACE_AFTER_STOP if stopped else GRACE_AFTER_FAILURE)
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise error

    def _conclude(self, _: object) -> None:
        if self._concluded:
            return
        self._concluded = True
        self.outcome = "failed" if self.error else self.outcome or "aborted"
        self.log.append(RunEnd(self.outcome))

    async def _prepare(self) -> None:
        config, conversation = self.config, self.conversation
        offer = model_offer(conversation.capabilities)
        self.ctx = ctx = RunContext(
            deps=config.deps,
            model=config.resolve_model(config.model if offer is None or callable(offer) else offer),
            usage=self.usage,
            agent=config.agent,
            prompt=self.prompts[-1].content if self.prompts else None,
            messages=conversation.messages,
            run_id=self.id,
            conversation_id=conversation.id,
            tool_timeout=config.tool_timeout,
            in_durable_context=self.effects.durable,
            _run=self,
        )
        self.capabilities = capabilities = [await each.for_run(ctx) for each in conversation.capabilities]
        self.tool_guards = tool_guards(capabilities)
        if parent := self.parent:
            self.tool_guards += parent.tool_guards
            own = {type(each) for each in capabilities}
            capabilities[:0] = [
                each for each in parent.capabilities if each.inherited and type(each) not in own
            ]
        self.tools = config.all_tools(capabilities)
        self.chain = Chain(self._stages(), self.log, self.fail)
        texts = [
            each if isinstance(each, str) else await resolved(with_context(each, ctx))
            for each in config.all_instructions(capabilities)
        ]
        self.instructions = "\n\n".join(filter(None, texts)) or None

    def _stages(self) -> list[StageBody]:
        ctx = self.ctx
        stages: list[StageBody] = [
            partial(each.run_stage, ctx)
            for each in self.capabilities
            if each.overrides("run_stage") or each.overrides("wrap_run_event_stream")
        ]
        listeners = using(self.capabilities, "on_event")

        async def tell(events: AsyncIterator[AgentStreamEvent]) -> AsyncIterator[AgentStreamEvent]:
            async for event in events:
                for listener in listeners:
                    await listener.on_event(ctx, event=event)
                yield event

        return [*stages, lambda stage: stage.run(tell)] if listeners else stages

    def _wrapped_steps(self) -> Awaitable[Any]:
        steps: Callable[[], Awaitable[Any]] = partial(self._steps, self)
        for capability in reversed(using(self.capabilities, "wrap_run")):
            steps = partial(capability.wrap_run, self.ctx, handler=steps)
        return steps()
