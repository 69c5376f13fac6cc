"""For an engine that runs units in the workflow's own process, so that they share its objects."""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any

from msgspec.structs import replace

from ..capabilities.audit_log import AuditFile, Lines
from ..core.context import RunContext
from ..core.model import Model
from ..core.tasks import stop
from ..exceptions import HeadraceError
from .audit_lines import HeldLines
from .durability import Durability
from .jobs import Failure, Job, Result
from .unit import Unit
from .workflow import Workflow

# A wait that lasts this long is no replay of one that has had its answer.
REMINDER_SECONDS = 1.0


class LocalWorkflow(Workflow):
    def __init__(self, durability: Durability, workflow_id: str, number: int, seed: str) -> None:
        super().__init__(durability, workflow_id, number, seed)
        self._past_the_replay = self._shut_down_waiting = False
        self._lines = HeldLines()

    @abstractmethod
    async def step(self, job: Job, attempt: Callable[[int], Awaitable[bytes]]) -> bytes:
        """Call `attempt` with the engine's count of tries, from 1."""

    @abstractmethod
    async def restarts(self) -> int:
        """How many earlier lives the workflow had. Only asked inside a unit."""

    async def is_cancelled(self) -> bool:
        """For an engine that cancels a workflow by ending its process."""
        return False

    def using_store(self) -> AbstractAsyncContextManager[object]:
        return self.durability.store if self.durability.publishes else nullcontext()

    @property
    def _may_be_shutting_down(self) -> bool:
        """If its end were recorded, the workflow would find that when it is recovered."""
        return self.stopped and not self._stop_recorded

    async def execute(self, job: Job, model: Model) -> Result:
        if job.kind == "finish" and self._may_be_shutting_down:
            return await self._unrecorded(job)
        if job.kind == "open" and not await self.has_unit("open"):
            return await self._unrecorded(job)
        return await self._recorded(job, Unit(self.durability, job, self.run, model, self.run.ctx.deps))

    async def _recorded(self, job: Job, unit: Unit | None) -> Result:
        """Without a `unit`, it only writes the audit lines that are held."""

        async def attempt(tries: int) -> bytes:
            # The engine's count starts again with the workflow, and ours must not.
            earlier = 0 if self._past_the_replay else await self.restarts() * self.durability.max_attempts
            try:
                await self._lines.release(first_life=not (earlier or self._past_the_replay))
            except HeadraceError as error:
                return Result(failure=Failure.of(error)).encode()
            result = await unit.attempt(earlier + tries, tries) if unit else Result()
            self._past_the_replay |= job.kind == "request"
            result.audited = self._lines.for_result()
            return result.encode()

        result = Result.decode(await self.step(job, attempt))
        self._lines.written.update(result.audited)
        return result

    async def _unrecorded(self, job: Job) -> Result:
        ctx = self.run.ctx
        unit = Unit(self.durability, replace(job, unrecorded=True), self.run, ctx.model, ctx.deps)
        return await unit.attempt(1, self.durability.max_attempts)

    async def write_once(self, file: AuditFile, lines: Lines, *, last: bool) -> None:
        await self._lines.add(file, lines)
        if not last:
            return
        if self._may_be_shutting_down or not await self.has_unit("audit"):
            await self._lines.release(first_life=False)
        elif failure := (await self._recorded(self._job(self.run.ctx, "audit", "audit"), None)).failure:
            raise failure.error()

    @asynccontextmanager
    async def asking(self, job: Job) -> AsyncIterator[None]:
        reminder = asyncio.create_task(self._remind(job))
        try:
            yield
        finally:
            # Only an event loop that ends cancels a task that nobody else knows of.
            self._shut_down_waiting = reminder.cancelled() or reminder.cancelling() > 0
            await stop([reminder])

    async def _remind(self, job: Job) -> None:
        """An earlier life may have closed the question as it was stopped, or may never have listed it."""
        if not self._past_the_replay:
            await asyncio.sleep(REMINDER_SECONDS)
            await self._unrecorded(job)
        await asyncio.Future()

    async def finish(self, ctx: RunContext[Any]) -> None:
        """A question outlasts a worker that shuts down, as it does one that is killed."""
        if not self._shut_down_waiting or await self.is_cancelled():
            await super().finish(ctx)
