"""The side of the adapter that is workflow code."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from typing import Any, Self, Unpack

from msgspec.structs import replace
from temporalio import workflow
from temporalio.client import Client, WorkflowHandle
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, CancelledError
from temporalio.service import RPCError, RPCStatusCode

from ...capabilities import ProcessEventStream
from ...capabilities.audit_log import AuditFile, Lines
from ...capabilities.permissions import PermissionResult
from ...core.config import RunConfig
from ...core.context import RunContext
from ...core.model import Model
from ...core.model_call import model_offer
from ...core.run import run_of
from ...exceptions import SessionBusy, UserError
from ..approvals import encode_decision
from ..commands import WorkflowGone
from ..durability import Durability, DurabilityOptions
from ..jobs import Address, Job, Result, UnitFailed
from ..stand_ins import stand_ins
from ..workflow import Workflow
from .parcel import ANSWER, JOB, PAGE, PIECE, Parcel, encode_deps

# Attempts that are lost with their worker, before one is taken to be what kills it.
MAX_LOST_ATTEMPTS = 20
# A workflow task has two seconds, so it cannot search a whole audit log.
AUDIT_BYTES_SEARCHED = 4 * 2**20


class TemporalDurability(Durability):
    """The worker needs `AgentPlugin(agent)`."""

    engine = "temporal"

    def __init__(
        self,
        *,
        client: Client | Callable[[], Awaitable[Client]] | None = None,
        models: Sequence[Model] = (),
        heartbeat_timeout: float = 10,
        task_queue: str | None = None,
        **options: Unpack[DurabilityOptions],
    ) -> None:
        """
        Args:
            client: Or a function that connects one. It lets a process without a worker answer and stop runs.
            models: `Model` objects that a run may pick, beside the agent's own and its fallbacks.
        """
        super().__init__(**options)
        self.client = client
        self.models = models
        self.heartbeat_timeout = heartbeat_timeout
        self.task_queue = task_queue

    def get_effects(self) -> _Workflow | None:
        return _Workflow(self, _Mailbox.of_this_workflow()) if workflow.in_workflow() else None

    @asynccontextmanager
    async def _reaching(self, address: Address) -> AsyncIterator[WorkflowHandle[Any, Any]]:
        if self.client is None:
            raise SessionBusy(
                "A Temporal workflow is driving this session, and this process has no client for it. "
                "Give the agent TemporalDurability(client=...)."
            )
        if not isinstance(self.client, Client):
            self.client = await self.client()
        try:
            yield self.client.get_workflow_handle(address.workflow_id)
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            raise WorkflowGone(address, "the client is for another server or namespace") from None

    async def send_message(self, address: Address, request_id: str, message: str) -> None:
        async with self._reaching(address) as handle:
            await handle.signal(ANSWER, args=[request_id, message])

    async def has_message(self, address: Address, request_id: str) -> bool:
        """A query would need a worker, so this reads the history."""
        async with self._reaching(address) as handle:
            assert isinstance(self.client, Client)
            decode = self.client.data_converter.decode
            async for event in handle.fetch_history_events():
                signal = event.workflow_execution_signaled_event_attributes
                if signal.signal_name == ANSWER and await decode(signal.input.payloads[:1]) == [request_id]:
                    return True
        return False

    async def has_ended(self, address: Address) -> bool:
        with suppress(WorkflowGone):
            async with self._reaching(address) as handle:
                found = await handle.describe()
            return bool(found.close_time) or found.raw_info.first_run_id not in ("", address.execution_id)
        return True

    def known_models(self, config: RunConfig) -> list[object]:
        """Workflow and worker each have this list, so a place in it names a model."""
        return [config.model, *config.fallback_models, model_offer(config.capabilities), *self.models]


class _Mailbox:
    """Answers the queries and takes the signals of all the runs in one workflow."""

    def __init__(self) -> None:
        self.runs = 0
        self.parcels: dict[str, Parcel | bytes] = {}
        self.pieces: dict[str, defaultdict[int, dict[int, bytes]]] = {}
        self.answers: dict[str, str] = {}
        workflow.set_query_handler(JOB, self.page)
        workflow.set_signal_handler(PIECE, self.take_piece)
        workflow.set_signal_handler(ANSWER, self.take_answer)

    @classmethod
    def of_this_workflow(cls) -> Self:
        return getattr(workflow.get_query_handler(JOB), "__self__", None) or cls()

    def page(self, job_id: str, offset: int) -> bytes:
        parcel = self.parcels.get(job_id, b"")
        if isinstance(parcel, Parcel):  # Only now, so that a replay does not pay for it.
            parcel = self.parcels[job_id] = parcel.encode()
        return parcel[offset : offset + PAGE]

    def take_piece(self, job_id: str, attempt: int, offset: int, piece: bytes) -> None:
        if job_id in self.pieces:
            self.pieces[job_id][attempt][offset] = piece

    def take_answer(self, request_id: str, message: str) -> None:
        self.answers.setdefault(request_id, message)


class _Workflow(Workflow):
    durability: TemporalDurability

    def __init__(self, durability: TemporalDurability, mailbox: _Mailbox) -> None:
        mailbox.runs += 1
        super().__init__(durability, workflow.info().workflow_id, mailbox.runs, workflow.uuid4().hex)
        self.address = replace(self.address, execution_id=workflow.info().first_execution_run_id)
        self._mailbox = mailbox
        self._named: dict[str, Model] = {}
        self._in_file: dict[AuditFile, set[str]] = {}

    @property
    def needs_finish(self) -> bool:
        """It also tells a worker to close what it has opened for the run."""
        return super().needs_finish or bool(stand_ins(self.run))

    async def begin(self, ctx: RunContext[Any]) -> None:
        run, own = run_of(ctx), ctx.agent.config if ctx.agent else None
        if own is None:
            raise UserError(
                "On Temporal, run an Agent: query() and sessions do I/O, which a workflow may not."
            )
        for each in run.config.capabilities:
            if each not in own.capabilities and type(each) is not ProcessEventStream:
                raise UserError(
                    f"{type(each).__name__} was given to one run, where activities cannot see it. "
                    "Give it to the Agent."
                )
        self._models = self.durability.known_models(own)
        self._deps = encode_deps(ctx.agent, ctx.deps)
        self._resolve = run.config.resolve_model
        run.config = replace(run.config, resolve_model=self._resolve_and_note)
        offer = model_offer(run.opened)
        ctx.model = self._resolve_and_note(run.config.model if offer is None or callable(offer) else offer)
        self._reference(ctx.model)
        await super().begin(ctx)

    def _resolve_and_note(self, model: Model | str) -> Model:
        if isinstance(model, str) and model not in self._named:
            self._named[model] = self._resolve(model)
        return self._named[model] if isinstance(model, str) else model

    def _reference(self, model: Model) -> int | str:
        known: list[tuple[int | str, object]] = [*self._named.items(), *enumerate(self._models)]
        for reference, each in known:
            if each is model:
                return reference
        raise UserError(
            f"Temporal's activities cannot reach the model object {model.model_name!r}. "
            "Name it as 'provider:name', or list it in TemporalDurability(models=[...])."
        )

    async def execute(self, job: Job, model: Model) -> Result:
        durability, mailbox = self.durability, self._mailbox
        tool = self.run.tools.get(job.call.tool_name) if job.call else None
        if not (job.request or durability.event_stream_handler or (tool and tool.takes_ctx)):
            job = replace(job, messages=[])  # Nobody could read them.
        mailbox.parcels[job.id] = Parcel(job, self._reference(model), self._deps)
        mailbox.pieces[job.id] = pieces = defaultdict[int, dict[int, bytes]](dict)
        try:
            result = await workflow.execute_activity(
                f"{self.name}.{job.kind}",
                job.id,
                summary=job.label,
                task_queue=durability.task_queue,
                start_to_close_timeout=timedelta(days=3650),  # The unit keeps its own `timeout`.
                heartbeat_timeout=timedelta(seconds=durability.heartbeat_timeout),
                retry_policy=RetryPolicy(
                    timedelta(seconds=max(durability.retry_delay, 0.001)),
                    maximum_attempts=durability.max_attempts + MAX_LOST_ATTEMPTS,
                ),
                cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            )
        except ActivityError as error:
            task = asyncio.current_task()
            if isinstance(error.cause, CancelledError) or (task and task.cancelling()):
                raise asyncio.CancelledError from None
            raise UnitFailed(f"Temporal gave up on the unit {job.label!r}: {error.cause}") from error
        finally:
            del mailbox.parcels[job.id], mailbox.pieces[job.id]
        # A large result came in pieces, and the activity returned only which attempt had sent them.
        return Result.decode(result if isinstance(result, bytes) else b"".join(pieces[result].values()))

    async def has_unit(self, name: str) -> bool:
        return workflow.patched(f"headrace-{name}")

    async def write_once(self, file: AuditFile, lines: Lines, *, last: bool) -> None:
        if workflow.unsafe.is_replaying():
            return
        with workflow.unsafe.sandbox_unrestricted():
            # A workflow task that failed is run again as if it were new, by a new instance of the workflow.
            if file not in self._in_file:
                self._in_file[file] = file.line_ids(AUDIT_BYTES_SEARCHED)
            file.append([line for id, line in lines.items() if id not in self._in_file[file]])

    async def receive(self, request_id: str) -> str | None:
        answers = self._mailbox.answers
        with suppress(TimeoutError):
            await workflow.wait_condition(
                lambda: request_id in answers, timeout=self.durability.approval_timeout
            )
        return answers.pop(request_id, None)


async def answer_permission(
    client: Client, workflow_id: str, request_id: str, decision: PermissionResult | bool
) -> None:
    """Decide a `permission.requested`. The first answer stands."""
    message = encode_decision(request_id, decision)
    await client.get_workflow_handle(workflow_id).signal(ANSWER, args=[request_id, message])
