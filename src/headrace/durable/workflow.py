"""The workflow's side of a run: each effect becomes a unit, and the unit's result is played back."""

from __future__ import annotations

import asyncio
import hashlib
from abc import abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from dataclasses import fields
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from .. import messages as m
from ..capabilities.audit_log import WritesOnce
from ..capabilities.permissions.asking import permission_context
from ..capabilities.permissions.decisions import as_answer
from ..core import questions
from ..core.context import RunContext
from ..core.conversation import Journaled
from ..core.effects import Effects
from ..core.journal import Answer
from ..core.model import Model, ModelRequestContext
from ..core.response_writer import ResponseWriter
from ..core.run import Run, run_of
from ..core.tool import ToolCall
from ..exceptions import UserError
from ..sessions.unattended import checked_id
from .approvals import callback_of, decode_answer
from .backlog import Backlog
from .durability import Durability, session_id_of
from .jobs import (
    Address,
    Call,
    Ended,
    Failure,
    Found,
    Job,
    Kind,
    Opened,
    Remembered,
    Request,
    Result,
    Verdict,
)
from .live import refuse_processors
from .packing import unpack
from .questions import is_for_staff, result_of_deferred, waiting_for
from .stand_ins import digest, is_found, stand_in_for, stand_ins, tool_of
from .verdicts import JUDGED_BY_DISK, first_calls, rules_of, to_be_judged

T = TypeVar("T")


class Workflow(Effects, WritesOnce):
    """One run's effects. An adapter adds how its engine runs a unit, and how it waits for a message."""

    durable = True
    run: Run

    def __init__(self, durability: Durability, workflow_id: str, number: int, seed: str) -> None:
        """`number` counts the workflow's agent runs. `seed` is the same on replay, and in no other run."""
        self.durability = durability
        self.workflow_id = workflow_id
        self.address = Address(durability.engine, workflow_id)
        self.number = number
        self.seed = seed
        self._ids = self._requests = 0
        self._clock = 0.0
        self._session_id: str | None = None
        self._backlog = Backlog()
        self._prompts: list[m.UserPromptPart] = []
        self._playing = False
        self._played: Sequence[object] = ()
        self._requesting = self._calls_cut = False
        self._stop_recorded = False  # Someone stopped the run through its session.
        self._places: dict[str, int] = {}  # Of the turn's calls, by id.
        self._names: Counter[str] = Counter()
        self._known_tools: str | None = None
        self._tools_as_of = (-1, 0)  # The turn and the place of the call whose unit found them.
        self._records_verdicts: bool | None = None
        self._verdicts: dict[str, tuple[Call, Verdict]] = {}  # The latest on each of the turn's calls.
        self.all_judged = asyncio.Event()
        """Set once every call that has come to the rules has its verdict."""
        self.all_judged.set()

    # For the adapter.

    @abstractmethod
    async def execute(self, job: Job, model: Model) -> Result:
        """What `Unit.attempt` returned, now or in an earlier life of the workflow."""

    @abstractmethod
    async def receive(self, request_id: str) -> str | None:
        """The message with this id, or None after `approval_timeout`."""

    def using_store(self) -> AbstractAsyncContextManager[object]:
        """Keeps the store open from one unit to the next, if they run in this process."""
        return nullcontext()

    def asking(self, job: Job) -> AbstractAsyncContextManager[object]:
        """Around the job that shows a question in the session, and the wait for its answer."""
        return nullcontext()

    def expect(self, tool_call_id: str, kind: Kind) -> None:
        """A call's unit may come. Unlike the units themselves, these are always in the same order."""

    async def has_unit(self, name: str) -> bool:
        """False if the engine orders its units, and this workflow came here before there was such a unit."""
        return True

    @property
    def name(self) -> str:
        return self.durability.name or self.run.config.name

    @property
    def needs_finish(self) -> bool:
        """Whether a last unit has anything to do."""
        return self.durability.watched

    @property
    def stopped(self) -> bool:
        """An engine may stop a run with a `BaseException` of its own."""
        return self.run.outcome == "aborted" or not isinstance(self.run.error, Exception | None)

    # The run's life.

    def stand_in_for(self, capability: T) -> T:
        return cast(T, stand_in_for(capability))

    async def begin(self, ctx: RunContext[Any]) -> None:
        self.run = run = run_of(ctx)
        run.stream.observers.append(self._observe)
        durability, conversation = self.durability, ctx.conversation
        if durability.watched and durability.live_processors is None:
            refuse_processors(run.opened)
        if durability.publishes and conversation.stored:
            raise UserError(
                "This run is in a session already. With a store, use agent.run() in the workflow."
            )
        if stand_ins(run):
            found = _checked(await self._result_of(self._job(ctx, "open", "open"), ctx.model)).found
            assert found
            self._take_tools(found, None)
            for each, text in zip(stand_ins(run), found.instructions, strict=False):
                each.instructions = text
        tools = list(run.config.all_tools(run.opened))
        await self._prepare_to_judge(tools)
        if not durability.publishes:
            return
        chosen = durability.session_id or session_id_of(self.workflow_id, self.number)
        self._session_id = checked_id(chosen if isinstance(chosen, str) else chosen(ctx))
        conversation.stored = True
        self._prompts = [replace(prompt, id=f"{run.id}-{index}") for index, prompt in enumerate(run.prompts)]
        user = (durability.user(ctx) if callable(durability.user) else durability.user) or ctx.user
        self._backlog.add(
            Opened([*self._prompts], list(conversation.messages), ctx.model.model_name, tools, user)
        )

    async def finish(self, ctx: RunContext[Any]) -> None:
        if self._requesting:
            self._backlog.leave_turn_open()  # Only the store knows how far the response came.
        error = self.run.error
        outcome: m.Outcome = "aborted" if self.stopped else "failed" if error else "finished"
        failure = Failure.of(error) if isinstance(error, Exception) else None
        self._backlog.add(Ended(outcome, failure, self._calls_cut))
        _checked(await self._result_of(self._job(ctx, "finish", "finish"), ctx.model))

    def _take_tools(self, found: Found, tool_call_id: str | None) -> None:
        """The next request offers them. The latest call's stand, whichever call came back first."""
        as_of = self.run.ctx.run_step, self._places.get(tool_call_id or "", 0)
        if found.tools is not None and as_of >= self._tools_as_of:
            self._tools_as_of, self._known_tools = as_of, digest(found.tools)
            for each, tools in zip(stand_ins(self.run), found.tools, strict=False):
                each.tools = [tool_of(tool) for tool in tools]

    async def _prepare_to_judge(self, tool_names: Iterable[str]) -> None:
        """DBOS can only be asked about a patch while no call is running."""
        if self._records_verdicts is None and JUDGED_BY_DISK.intersection(tool_names):
            self._records_verdicts = await self.has_unit("verdict")

    def _expect_call(self, call: m.ToolCallPart) -> None:
        self._places[call.tool_call_id] = len(self._places) + 1
        if self._needs_verdict(call.tool_name):
            for _ in range(2):  # A tool that raises `ApprovalRequired` is judged again.
                self.expect(call.tool_call_id, "verdict")
        self.expect(call.tool_call_id, "tool")

    def _observe(self, events: Sequence[m.LogEvent]) -> None:
        if self._playing or events is self._played:
            return
        for event in events:
            if isinstance(event, m.TurnStart):
                self._places.clear()
                self._verdicts.clear()
            elif isinstance(event, m.FunctionToolCallEvent):
                self._expect_call(event.part)
            elif isinstance(event, Journaled) and isinstance(event.record, m.ModelMessage):
                self._remember(event.record)
            elif isinstance(event, m.PermissionRequested) and is_for_staff(self.run, event.tool_name):
                event = replace(event, needs_staff=True)
            elif isinstance(event, m.TurnEnd) and self._stop_recorded:
                # Each call has met the stop in its own unit. To cancel them would not replay the same.
                self.run.lifetime.cancel()
            if self.durability.watched and not isinstance(event, m.PrivateEvent):
                self._backlog.add(event)

    def _remember(self, message: m.ModelMessage) -> None:
        # Whoever reads the history adds these, and if the workflow is resumed, the real results follow.
        cut = any(getattr(part, "outcome", None) == "interrupted" for part in message.parts)
        if cut and not self._stop_recorded:
            self._calls_cut = True
            return
        if self._prompts and message.parts and isinstance(prompt := message.parts[0], m.UserPromptPart):
            # The session's copy has the id that viewers know it by.
            message = m.ModelRequest([replace(prompt, id=self._prompts.pop(0).id)])
        self._backlog.add(Remembered(message))

    @contextmanager
    def _playing_back(self) -> Iterator[None]:
        """Around events that a unit has shown already."""
        self._playing = True
        try:
            yield
        finally:
            self._playing = False

    # The effects.

    def now(self) -> float:
        """It moves only by what requests took, so their durations are the same on replay."""
        return self._clock

    def new_id(self) -> str:
        self._ids += 1
        return self._digest(str(self._ids))

    async def request(
        self, ctx: RunContext[Any], request: ModelRequestContext, writer: ResponseWriter | None
    ) -> m.ModelResponse:
        await self._prepare_to_judge(self.run.tools)  # A capability may have added some.
        self._requests += 1
        self._requesting, start = True, self._clock
        settings, parameters = dict(request.model_settings), request.model_request_parameters
        messages = None if request.messages == ctx.messages else request.messages
        rules = rules_of(self.run) if self._records_verdicts else []
        wanted = Request(messages, settings, parameters, writer.origin if writer else None, rules)
        result = await self._result_of(self._job(ctx, "request", "request", request=wanted), request.model)
        self._requesting, response = False, result.response
        if writer and result.events and response:
            self._clock = start + result.first_output
            await self._play(writer, unpack(result.events, response.parts), response)
        self._clock = start + result.duration
        if result.stopped:
            self.run.lifetime.cancel()
            await self.run.lifetime.checkpoint()
        _checked(result)
        self._backlog.forget_earlier_turns()
        assert response
        for call in first_calls(self.run, response):
            if verdict := result.verdicts.get(call.tool_call_id):
                self._verdicts[call.tool_call_id] = to_be_judged(call, rules), verdict
        return response

    async def _play(self, writer: ResponseWriter, events: list[Any], response: m.ModelResponse) -> None:
        send, writer.send = writer.send, None
        for part in response.parts:  # After a failure or a stop, the history keeps what the writer holds.
            writer.start(part)
        writer.usage = response.usage
        if self.durability.publishes:
            self._backlog.add_seen(events)
        assert send
        self._played = events
        await send(events)

    async def judge(self, ctx: RunContext[Any], call: ToolCall, judge: Callable[[], Awaitable[T]]) -> T:
        """Verdicts come back in any order. Calls go on in the one in which they came, and so ask in it."""
        earlier = self.all_judged
        self.all_judged = judged = asyncio.Event()
        try:
            verdict = await self._verdict(ctx, call) if self._needs_verdict(call.tool.name) else None
            await earlier.wait()
        finally:
            judged.set()
        return cast(T, verdict.checked()) if verdict else await judge()

    def _needs_verdict(self, tool_name: str) -> bool:
        return bool(self._records_verdicts) and tool_name in JUDGED_BY_DISK

    async def _verdict(self, ctx: RunContext[Any], call: ToolCall) -> Verdict:
        """An unchanged call keeps its verdict, since the tool's own unit looks at the disk again."""
        id, wanted = call.tool_call_id, to_be_judged(call, rules_of(self.run))
        if id not in self._verdicts or self._verdicts[id][0] != wanted:
            job = replace(self._job(ctx, "verdict", "verdict", call=wanted), session_id=None, messages=[])
            self._verdicts[id] = wanted, _checked(await self._result_of(job, ctx.model)).verdicts[id]
        return self._verdicts[id][1]

    async def call_tool(self, ctx: RunContext[Any], call: ToolCall) -> m.ToolReturnPart:
        wanted = Call(call.tool.name, call.tool_call_id, call.args, approved=ctx.tool_call_approved)
        if latest := self._verdicts.get(call.tool_call_id):
            wanted = replace(wanted, terms=latest[0].terms, verdict=latest[1])
        result = await self._result_of(self._job(ctx, "tool", call.tool.name, call=wanted), ctx.model)
        run = self.run
        with self._playing_back():
            for event in unpack(result.events):
                run.stream.record(event)
        if result.found:
            self._take_tools(result.found, call.tool_call_id)
            for event in unpack(result.found.events):
                run.stream.record(event)
        for usage in result.spent:
            run.usage.add(*usage)
        run.usage.tool_calls += result.tool_calls
        run.inbox += result.inbox
        if result.cancelled:
            run.lifetime.cancel()
            if not result.returned:
                await run.lifetime.checkpoint()
        if result.deferred:
            return await result_of_deferred(self, ctx, call, *result.deferred)
        returned = _checked(result).returned
        assert returned
        return returned

    def question_id(self, tool_call_id: str) -> str:
        """An answer must reach its call, even if the calls draw their ids in another order on replay."""
        return self._digest(self._once(f"{self._place(tool_call_id)}.permission"))

    async def ask(self, ctx: RunContext[Any], question: m.Question, ask: Callable[[], Awaitable[T]]) -> T:
        """The answer goes to the journal here, since a decision cannot say who made it."""
        return cast(T, await self.get_answer(ctx, question))

    # Questions.

    async def get_answer(self, ctx: RunContext[Any], question: m.Question) -> bool | None:
        """A unit shows the question, and asks `can_use_tool` if there is one. If not, a message answers.

        Returns whether the answer is a yes, or None if there is nobody to ask.
        """
        run, id, name, context = self.run, question.request_id, question.tool_name, None
        if question.kind == "approval" and callback_of(run):
            session_id = self._session_id or ctx.conversation_id
            context = replace(permission_context(run, question), session_id=session_id, deps=None)
        elif self.durability.publishes:
            self._backlog.add(waiting_for(run, question, self.durability.approval_timeout))
        self._backlog.unanswered = id
        wanted = Call(name, question.tool_call_id, question.args, context, request_id=id)
        job = self._job(ctx, "approval", question.kind, call=wanted)
        async with self.asking(job) if self.durability.publishes and not context else nullcontext():
            result = _checked(await self._result_of(job, ctx.model))
            if result.stopped:
                answer = Answer(id, outcome="interrupted")
            elif result.decision:
                answer = as_answer(id, result.decision)
            elif self.durability.watched:
                answer = decode_answer(question, await self.receive(id))
            else:
                return None
        self._backlog.unanswered = None
        if answer.outcome == "interrupted" and (open := run.journal.call(question.tool_call_id)):
            self._stop_recorded, answer = True, Answer(id, "The user stopped the run.", "denied")
            questions.conclude(run, open, "cancelled")
        run.conversation.add(answer)
        return answer.outcome == "success"

    # Units.

    def _digest(self, text: str) -> str:
        return hashlib.sha256(f"{self.seed} {text}".encode()).hexdigest()[:32]

    def _place(self, tool_call_id: str | None) -> str:
        turn = self.run.ctx.run_step
        return f"{turn}.{self._places.get(tool_call_id, 0)}" if tool_call_id else str(turn)

    def _once(self, name: str) -> str:
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name} ({self._names[name]})"

    async def _result_of(self, job: Job, model: Model) -> Result:
        result = await self.execute(job, model)
        self._stop_recorded |= result.stopped and job.kind != "finish"
        return result

    def _job(
        self,
        ctx: RunContext[Any],
        kind: Kind,
        title: str,
        *,
        request: Request | None = None,
        call: Call | None = None,
    ) -> Job:
        call_id = call.tool_call_id if call else None
        label = self._once(f"{self._place(call_id)} {title}")
        return Job(
            kind=kind,
            label=label,
            id=self._digest(label),
            requests=self._requests,
            session_id=self._session_id,
            address=self.address,
            backlog=[]
            if kind in ("audit", "verdict")
            else self._backlog.take(call_id, asking=kind == "approval"),
            request=request,
            call=call and replace(call, found=is_found(self.run.tools.get(call.tool_name))),
            known_tools=self._known_tools,
            run_id=ctx.run_id,
            conversation_id=ctx.conversation_id,
            user=ctx.user,
            run_step=ctx.run_step,
            prompt=ctx.prompt,
            messages=list(ctx.messages),
            usage={each.name: getattr(ctx.usage, each.name) for each in fields(ctx.usage) if each.init},
            retry=ctx.retry,
            max_retries=ctx.max_retries,
        )


def _checked(result: Result) -> Result:
    if result.failure:
        raise result.failure.error()
    return result
