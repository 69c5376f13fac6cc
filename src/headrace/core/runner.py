"""The owner of a run: one task, which starts everything and leaves nothing behind."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Self

from ..exceptions import RunCancelled
from ..messages import AgentStreamEvent, ModelRequest, RunEnd, RunOutcome
from .capability import AnyCapability, open_capabilities, using
from .chain import StageBody
from .context import RunContext
from .deps import check_deps
from .exits import guard_new_tasks, not_exiting
from .loop import take_steps
from .model_call import model_offer
from .run import Run
from .signature import with_context
from .tasks import join, resolved

# Seconds that handlers get for the events still on their way to them.
GRACE_AFTER_FAILURE = 0.5
GRACE_AFTER_STOP = 0.02


class Runner:
    """A face builds one, calls `start`, and reads the run's log until `RunEnd`."""

    task: asyncio.Task[Any]
    outcome: RunOutcome | None = None
    """Once `RunEnd` is on the log."""

    def __init__(
        self,
        run: Run,
        opened: Sequence[AnyCapability] | None = None,
        steps: Callable[[Run], Awaitable[Any]] = take_steps,
    ) -> None:
        """Unless it is given the `opened` capabilities, it opens them, and closes the conversation too."""
        self.run = run
        self._opened = opened
        self._steps = steps
        self._lifetime = run.lifetime
        self.error_was_raised = self._abandoned = False

    def start(self) -> None:
        self.task = asyncio.create_task(self._live(), name=f"headrace-run-{self.run.id[:8]}")
        self.task.add_done_callback(self._conclude)

    async def __aenter__(self) -> Self:
        self.start()
        return self

    async def __aexit__(self, raised: object, *_: object) -> None:
        await self.aclose()
        if self._lifetime.error and not raised and not self.error_was_raised:
            raise self._lifetime.error

    async def stop(self) -> None:
        """Cancel, and wait until `RunEnd` is on the log."""
        self._lifetime.stopping |= bool(self.task.cancelling())  # An event loop that ends cancels every task.
        self._lifetime.cancel()
        try:
            await join([self.task])
        finally:
            self._conclude(self.task)

    async def aclose(self) -> None:
        """The caller leaves. When this returns, nothing that the run started is left."""
        self._abandoned = True
        self.run.stream.log.close()
        await self.stop()
        if self._lifetime.outcome == "aborted":
            await self.release_connections()

    async def release_connections(self) -> None:
        if hasattr(self.run, "ctx"):
            await self.run.ctx.model.release()

    async def result(self) -> Any:
        """The output, or the run's error. Cancelling this stops the run."""
        try:
            await asyncio.shield(self.task)
        except asyncio.CancelledError:
            await self.aclose()
            raise
        self._conclude(self.task)
        self.error_was_raised = True
        if self._lifetime.error:
            raise self._lifetime.error
        if self._lifetime.outcome != "finished":
            raise RunCancelled(messages=self.run.journal.history())
        return self._lifetime.output

    # The task.

    async def _live(self) -> None:
        run, lifetime, conversation = self.run, self._lifetime, self.run.conversation
        lifetime.task = self.task
        if not run.effects.durable:  # A workflow's event loop is the engine's own.
            guard_new_tasks()
        outer_sink, conversation.sink = conversation.sink, run.stream.record
        try:
            try:
                await self._work()
                if self._abandoned and lifetime.outcome == "aborted":
                    await self.release_connections()  # A caller under a cancel scope cannot wait for this.
                for capability in using(run.capabilities, "after_run"):
                    with not_exiting():
                        await capability.after_run(run.ctx)
            finally:
                conversation.sink = outer_sink or run.stream.log.append
                if self._opened is None:
                    await conversation.close()
        except Exception as error:
            lifetime.error = lifetime.error or error

    async def _work(self) -> None:
        run, lifetime = self.run, self._lifetime
        try:
            with not_exiting():
                await self._prepare()
                steps: Callable[[], Awaitable[Any]] = partial(self._steps, run)
                for capability in reversed(using(run.capabilities, "wrap_run")):
                    steps = partial(capability.wrap_run, run.ctx, handler=steps)
                lifetime.output = await steps()
            await run.stream.chain.finish()
            await lifetime.checkpoint()
            lifetime.end(finished=True)
        except BaseException as error:
            await self._give_up(error)

    async def _give_up(self, error: BaseException) -> None:
        run, lifetime = self.run, self._lifetime
        stopped = isinstance(error, asyncio.CancelledError)
        if not stopped and not lifetime.stopping:
            lifetime.error = error
        self.task.uncancel()
        if lifetime.end() != "paused" and (calls := run.journal.calls):
            results = [call.cut_short() for call in calls if not call.result]
            run.conversation.add(ModelRequest([*results], state="interrupted"))
        await run.stream.chain.abandon(GRACE_AFTER_STOP if stopped else GRACE_AFTER_FAILURE)
        if isinstance(error, KeyboardInterrupt):
            raise error

    def _conclude(self, _: object) -> None:
        if not self.outcome:
            self.outcome = self._lifetime.end()
            self.run.stream.log.append(RunEnd(self.outcome))

    async def _prepare(self) -> None:
        run, config, conversation = self.run, self.run.config, self.run.conversation
        opened = self._opened
        if opened is None:
            opened = await open_capabilities(map(run.effects.stand_in_for, config.capabilities), conversation)
        run.opened = opened
        offer = model_offer(opened)
        run.ctx = ctx = RunContext(
            deps=config.deps,
            model=config.resolve_model(config.model if offer is None or callable(offer) else offer),
            usage=run.usage,
            agent=config.agent,
            user=config.user,
            prompt=run.prompts[-1].content if run.prompts else run.journal.prompt(),
            messages=conversation.messages,
            run_id=run.id,
            conversation_id=conversation.id,
            run_step=run.journal.turns(),
            tool_timeout=config.tool_timeout,
            in_durable_context=run.effects.durable,
            _run=run,
        )
        run.equip([await each.for_run(ctx) for each in opened])
        if (chosen := model_offer(run.capabilities)) not in (None, offer) and not callable(chosen):
            ctx.model = config.resolve_model(chosen)
        check_deps(config.deps, config.deps_type, run.tools.values())
        run.stream.chain.start(_stages(run.capabilities, ctx), run.lifetime.fail)
        texts = [
            each if isinstance(each, str) else await resolved(with_context(each, ctx))
            for each in run.config.all_instructions(run.capabilities)
        ]
        run.instructions = "\n\n".join(filter(None, texts)) or None


def _stages(capabilities: Sequence[AnyCapability], ctx: RunContext[Any]) -> list[StageBody]:
    stages: list[StageBody] = [
        partial(each.run_stage, ctx)
        for each in capabilities
        if each.overrides("run_stage") or each.overrides("wrap_run_event_stream")
    ]
    listeners = using(capabilities, "on_event")

    async def tell(events: AsyncIterator[AgentStreamEvent]) -> AsyncIterator[AgentStreamEvent]:
        async for event in events:
            for listener in listeners:
                await listener.on_event(ctx, event=event)
            yield event

    return [*stages, lambda stage: stage.run(tell)] if listeners else stages
