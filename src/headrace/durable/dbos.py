"""Durable runs on DBOS: each unit is a step."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, Unpack

from ..capabilities.permissions import PermissionResult
from ..core.context import RunContext
from ..exceptions import SessionBusy, needs_extra
from .approvals import encode_decision
from .commands import WorkflowGone
from .durability import Durability, DurabilityOptions
from .jobs import Address, Job, Kind
from .local import LocalWorkflow

with needs_extra("dbos"):
    from dbos import DBOS, DBOSClient, StepOptions
    from dbos import error as errors
    from dbos._context import assert_current_dbos_context

__all__ = ["DBOSDurability", "answer_permission"]

_ENDED = ("SUCCESS", "ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED")
_FOR_EVER = 100 * 365 * 24 * 3600


class DBOSDurability(Durability):
    engine = "dbos"

    def __init__(self, *, client: DBOSClient | None = None, **options: Unpack[DurabilityOptions]) -> None:
        """`client` lets a process that has not launched DBOS answer and stop runs."""
        super().__init__(**options)
        self.client = client

    @contextmanager
    def _reaching(self, address: Address) -> Iterator[Any]:
        try:
            yield self.client or DBOS
        except errors.DBOSNonExistentWorkflowError:
            raise WorkflowGone(address, "it is in another system database") from None
        except errors.DBOSException as error:
            if self.client or type(error) is not errors.DBOSException:
                raise
            raise SessionBusy(
                "A DBOS workflow is driving this session, and this process has not launched DBOS. "
                "Give the agent DBOSDurability(client=DBOSClient(...))."
            ) from error

    async def send_message(self, address: Address, request_id: str, message: str) -> None:
        with self._reaching(address) as dbos:
            await _send(dbos, address.workflow_id, request_id, message)

    async def has_ended(self, address: Address) -> bool:
        with self._reaching(address) as dbos:
            found = await dbos.list_workflows_async(
                workflow_ids=[address.workflow_id], load_input=False, load_output=False
            )
        return not found or found[0].status in _ENDED

    def get_effects(self) -> _Workflow | None:
        if DBOS.workflow_id is None or DBOS.step_id is not None:
            return None
        # The context is the one thing that lasts exactly as long as this life of the workflow.
        life = vars(assert_current_dbos_context())
        life["headrace_runs"] = number = life.get("headrace_runs", 0) + 1
        return _Workflow(self, DBOS.workflow_id, number)


class _Workflow(LocalWorkflow):
    def __init__(self, durability: Durability, workflow_id: str, number: int) -> None:
        super().__init__(durability, workflow_id, number, f"{workflow_id} {number}")
        self._reserved: defaultdict[tuple[str, Kind], list[Any]] = defaultdict(list)
        self._counting = asyncio.Lock()
        self._restarts: int | None = None

    async def finish(self, ctx: RunContext[Any]) -> None:
        if not isinstance(self.run.error, errors.DBOSWorkflowConflictIDError):  # Another process carries on.
            await super().finish(ctx)

    def expect(self, tool_call_id: str, kind: Kind) -> None:
        # DBOS knows a step by its number, and a call that waited for approval starts out of order.
        self._reserved[tool_call_id, kind].append(DBOS.reserve_step())

    async def step(self, job: Job, attempt: Callable[[int], Awaitable[bytes]]) -> bytes:
        async def body() -> bytes:
            status = DBOS.step_status
            return await attempt(((status and status.current_attempt) or 0) + 1)

        options = StepOptions(
            name=f"{self.name} {job.label}",
            retries_allowed=True,
            max_attempts=self.durability.max_attempts,
            interval_seconds=self.durability.retry_delay,
            backoff_rate=2,
            preemptible=True,
        )
        reserved = job.call and self._reserved.get((job.call.tool_call_id, job.kind))
        result: bytes = await (reserved.pop(0) if reserved else DBOS.reserve_step()).run_async(options, body)
        return result

    async def has_unit(self, name: str) -> bool:
        return await DBOS.patch_async(f"headrace-{name}")

    async def restarts(self) -> int:
        """DBOS's own count of recoveries starts again when a workflow is resumed."""
        async with self._counting:
            if self._restarts is None:
                key = f"headrace.lives.{self.number}"
                self._restarts = await DBOS.get_event_async(self.workflow_id, key, 0) or 0
                await DBOS.set_event_async(key, self._restarts + 1)
            return self._restarts

    async def receive(self, request_id: str) -> str | None:
        timeout = self.durability.approval_timeout
        message: str | None = await DBOS.recv_async(request_id, _FOR_EVER if timeout is None else timeout)
        return message


async def answer_permission(
    workflow_id: str, request_id: str, decision: PermissionResult | bool, *, client: DBOSClient | None = None
) -> None:
    """Decide a `permission.requested`. Give a `client` in a process that has not launched DBOS."""
    await _send(client or DBOS, workflow_id, request_id, encode_decision(request_id, decision))


async def _send(dbos: Any, workflow_id: str, request_id: str, message: str) -> None:
    # Without the key, two messages of the same millisecond could be received in either order.
    await dbos.send_async(workflow_id, message, request_id, idempotency_key=f"headrace-{request_id}")
