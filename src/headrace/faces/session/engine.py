"""A stored conversation and its queue of prompts. `Session` and `query()` both drive one."""

from __future__ import annotations

import asyncio
import copy
import time
from collections import deque
from collections.abc import Sequence
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta
from typing import Literal, Self, TypeAlias
from uuid import uuid4

import msgspec

from ... import messages as m
from ...capabilities.permissions import PermissionMode, Permissions
from ...core.capability import using
from ...core.conversation import Conversation
from ...core.log import Log
from ...core.model import Model, ModelSettings
from ...core.run import Run
from ...core.store import Store
from ...core.tasks import join
from ...core.usage import RunUsage
from ...exceptions import StoreError, UserError
from ...messages import payloads as p
from ...messages.parts import user_prompt_part
from ...messages.record import well_formed
from ..assemble import assemble
from ..options import AgentOptions
from ..view import Passage, Speaker, View
from .events import SessionEvent
from .narrator import Narrator, announce, describe
from .opening import claim_session, in_its_folder, note_closing
from .recorder import Recorder
from .recovery import loose_ends
from .stored import Queued, Settled, read_events, read_history

Mode: TypeAlias = Literal["enqueue", "immediate"]

MAX_PENDING = 1000

_OUR_OWN = frozenset([m.ModelCallEnd, m.PromptSteered, m.TaskChanged, m.RunEnd])


class Nudge(m.LifecycleEvent, frozen=True, tag="nudge"):
    """Wakes the reader of the log, for something that did not come from a run."""


class Ticket(msgspec.Struct, eq=False):
    """A prompt, from `submit` until its outcome."""

    id: str
    prompt: m.UserPromptPart
    submitted: float = msgspec.field(default_factory=time.monotonic)
    run: Run | None = None
    outcome: m.Outcome | None = None
    error: BaseException | None = None
    reply: SessionEvent | None = None


class Engine:
    """One task calls `advance` again and again, and at last `close`. Any task may call the rest."""

    def __init__(
        self, options: AgentOptions, recorder: Recorder, exits: AsyncExitStack, listened: bool
    ) -> None:
        self.options = options
        self.config = config = assemble(options)
        # The caller's policy may serve other sessions, whose mode must not change with this one's.
        *others, policy = config.capabilities
        assert isinstance(policy, Permissions)
        self._policy = copy.copy(policy)
        config.capabilities = [*others, self._policy]
        self.recorder = recorder
        self.session_id = recorder.info.session_id
        self.conversation = Conversation(self.session_id, self.config.cwd)
        self.run: Run | None = None
        self.settled: list[Ticket] = []
        """Prompts whose outcome the driver has yet to pass on."""
        self.closing = False
        self._broken_down = False
        self._exits = exits
        self._listened = listened
        self._log: Log[m.LogEvent] = Log()
        self._queue: deque[Ticket] = deque()
        self._steering: dict[str | None, Ticket] = {}
        self._active: list[Ticket] = []
        self._carried: list[m.UserPromptPart] = []
        self._view = View()
        self._narrators: dict[Speaker, Narrator] = {}
        self._tasks: dict[str, p.BackgroundTask] = {}
        self._usage = RunUsage()
        self._api_seconds = 0.0
        self._opened = datetime.now(UTC)
        self._closed: asyncio.Task[list[Passage]] | None = None

    # Opening.

    @classmethod
    async def open(
        cls, store: Store, options: AgentOptions, *, listened: bool, user: str | None = None
    ) -> Self:
        """Unless it is `listened` to, session events are built only as far as the store needs them."""
        if options.cwd is not None or not options.resume:
            assemble(options)  # A mistake in the options must not leave an empty session behind.
        async with AsyncExitStack() as exits:
            await exits.enter_async_context(store)
            recorder = Recorder(store, info := await claim_session(store, options, user))
            exits.push_async_callback(recorder.close)
            engine = cls(in_its_folder(options, info), recorder, exits, listened)
            recorder.update(cwd=str(engine.config.cwd))
            await engine._begin(crashed=not info.closed, resumed=info.cursor > 0)
            engine._exits = exits.pop_all()
        return engine

    async def _begin(self, *, crashed: bool, resumed: bool) -> None:
        add, config = self.recorder.add, self.config
        messages, waiting = await read_history(self.recorder.store, self.session_id) if resumed else ([], [])
        self.conversation = conversation = Conversation(self.session_id, config.cwd, messages)
        conversation.journal, conversation.sink = self.recorder.remember, self._log.append
        self._exits.push_async_callback(conversation.close)
        await conversation.open(config.capabilities)
        self._carried = [queued.prompt for queued in waiting]
        if crashed:
            await self._recover(waiting)
        if resumed:
            length = len(conversation.messages)
            add(p.SessionResumeData(self.session_id, self._opened, config.model_name, length, crashed))
        else:
            add(p.SessionStartData(self.session_id, self._opened, config.model_name, str(config.cwd)))
        capabilities = conversation.capabilities
        fixed = [text for text in config.all_instructions(capabilities) if isinstance(text, str)]
        add(p.PendingMessagesModifiedData(0))
        add(p.SessionSkillsLoadedData([skill for each in capabilities for skill in each.get_skills()]))
        add(p.SystemMessageData(self.mask("\n\n".join(fixed))))
        add(p.SessionToolsUpdatedData(config.model_name, self.tool_names()))
        self._narrators = {self._view.main: self._new_narrator(self._view.main)}
        if self._listened or resumed:  # A new `query()` stores all this with its prompt.
            await self.recorder.save()
        self.nudge()

    async def _recover(self, waiting: list[Queued]) -> None:
        """Nothing runs again by itself. Prompts that never reached the model go to it with the next one."""
        recorder = self.recorder
        events = [
            event async for event in read_events(recorder.store, recorder.info, recorder.info.idle_cursor)
        ]
        closers, unanswered = loose_ends(events)
        for sibling, data in closers:
            start = sibling.agent_id and m.SubagentStart(
                sibling.agent_id, sibling.parent_tool_use_id or "", ""
            )
            recorder.add(data, Speaker((), start or None))
        for queued in waiting:
            if (id := queued.prompt.id) and id not in unanswered and not queued.carried:
                announce(self.recorder, queued.prompt, "queued", self.mask)
                unanswered.append(id)
            recorder.remember(Queued(queued.prompt, carried=True))
        recorder.add(p.SessionBackgroundTasksChangedData([]))
        if unanswered:
            recorder.add(
                p.SessionErrorData("interrupted", "The process that was answering this prompt died.")
            )
            recorder.add(p.AssistantIdleData(unanswered, "failed"))
            self._idle_if_done("failed")

    def tool_names(self) -> list[str]:
        capabilities = self.conversation.capabilities
        tools = self.config.all_tools(capabilities).values()
        guards = using(capabilities, "offers")
        return [tool.name for tool in tools if all(guard.offers(tool) for guard in guards)]

    def mask(self, text: str) -> str:
        for capability in using(self.conversation.capabilities, "mask"):
            text = capability.mask(text)
        return well_formed(text)

    # Prompts.

    def submit(self, prompt: str | Sequence[m.UserContent], mode: Mode = "enqueue") -> Ticket:
        """The prompt is safe once `recorder.save()` has returned."""
        if mode not in ("enqueue", "immediate"):
            raise UserError(f"mode must be 'enqueue' or 'immediate', not {mode!r}")
        if self.recorder.failure:
            raise self.recorder.failure
        if self.closing:
            raise UserError("The session is closed. Resume it to go on.")
        if self.pending >= MAX_PENDING:
            raise UserError(f"{MAX_PENDING} prompts are waiting already")
        ticket = Ticket(id := str(uuid4()), user_prompt_part(prompt, id))
        self.recorder.remember(Queued(ticket.prompt))
        if not self.busy:
            self._start(ticket, "idle")
        else:
            if mode == "immediate" and self.run:
                self._steering[id] = ticket
                self.conversation.steering.append(ticket.prompt)
            else:
                (self._queue.appendleft if mode == "immediate" else self._queue.append)(ticket)
            self.recorder.add(p.PendingMessagesModifiedData(self.pending))
        self.nudge()
        return ticket

    @property
    def busy(self) -> bool:
        return bool(self.run or self._queue)

    @property
    def pending(self) -> int:
        return len(self._queue) + len(self._steering)

    def abort(self) -> list[Ticket]:
        """Stop the prompts that are being answered, and return them. Queued ones then start."""
        if self.run:
            self.run.cancel()
        return self._active

    def set_model(self, model: Model | str, settings: ModelSettings) -> None:
        previous = self.config
        previous.resolve_model(model)
        self.config = msgspec.structs.replace(
            previous, model=model, model_settings=previous.model_settings | settings
        )
        self.recorder.add(p.SessionModelChangeData(self.config.model_name, previous.model_name))
        self.nudge()

    def set_permission_mode(self, mode: PermissionMode) -> None:
        """From the next tool call on."""
        self._policy.mode = mode

    def nudge(self) -> None:
        self._log.append(Nudge())

    def _start(self, ticket: Ticket, delivery: Literal["idle", "queued"]) -> None:
        announce(self.recorder, ticket.prompt, delivery, self.mask)
        self.run = ticket.run = run = Run(
            self.config,
            [*self._carried, ticket.prompt],
            conversation=self.conversation,
            log=self._log,
            streaming="on" if self.options.include_partial_messages else "if-possible",
        )
        self._active = [ticket]
        self._view = View(run.raw_texts)
        self._narrators = {self._view.main: self._new_narrator(self._view.main)}
        run.start()

    def _new_narrator(self, speaker: Speaker) -> Narrator:
        responses = (
            each for each in reversed(self.conversation.messages) if isinstance(each, m.ModelResponse)
        )
        last = None if speaker.agent_id else next(responses, None)
        return Narrator(
            self.recorder,
            speaker,
            self.mask,
            deltas=self._listened and self.options.include_partial_messages,
            token_limit=self.options.context_window or getattr(self.config.model, "context_window", None),
            context_tokens=last.usage.total_tokens if last else 0,
        )

    # Reading the log.

    async def advance(self) -> list[Passage]:
        """Take the next batch, and store what must be stored. The driver then calls `recorder.publish()`."""
        recorder = self.recorder
        if self._queue and not self.run:
            # Only now, so that a handler that aborts on the last prompt's events cannot stop this one.
            self._start(self._next_in_queue(), "queued")
        batch = await self._log.read(hold=True)
        try:
            passages = self._translate(batch)
            if not recorder.settled:
                return passages if await self._save() else []
        finally:
            self._log.release()
        recorder.save_later()
        return passages

    def _translate(self, batch: list[m.LogEvent]) -> list[Passage]:
        try:
            return self._narrate(self._view.read(batch))
        except Exception as error:  # Such as an event of the user's own that cannot be made into JSON.
            self.recorder.failure = StoreError(f"An event could not be recorded: {error!r}")
            self.recorder.failure.__cause__ = error
            return []

    def _narrate(self, passages: list[Passage]) -> list[Passage]:
        for speaker, events in passages:
            narrator = self._narrators.get(speaker) or self._narrators.setdefault(
                speaker, self._new_narrator(speaker)
            )
            # Nearly every batch of a live stream.
            if len(events) == 1 and type(events[0]) is m.PartDeltaEvent:
                narrator.tell(events)
                continue
            start = 0
            for index, event in enumerate(events):
                if type(event) in _OUR_OWN:
                    narrator.tell(events[start : (start := index + 1)])
                    self._handle(event, speaker)
            narrator.tell(events[start:] if start else events)
        return passages

    def _handle(self, event: m.LogEvent, speaker: Speaker) -> None:
        match event:
            case m.ModelCallEnd():
                self._usage.add(event.usage, event.model, event.provider)
                self._api_seconds += event.duration
            case m.PromptSteered(prompt):
                self._active.append(self._steering.pop(prompt.id))
                self.recorder.add(p.PendingMessagesModifiedData(self.pending))
                announce(self.recorder, prompt, "steering", self.mask)
            case m.TaskChanged(task_id, status, description):
                self._tasks[task_id] = p.BackgroundTask(task_id, self.mask(description), status)
                self.recorder.add(p.SessionBackgroundTasksChangedData(list(self._tasks.values())))
                if status != "running":
                    del self._tasks[task_id]
            case m.RunEnd(outcome) if self.run and not speaker.agent_id:
                self._conclude(self.run, outcome, self._narrators[speaker].last_message)

    def _conclude(self, run: Run, outcome: m.Outcome, reply: SessionEvent | None) -> None:
        self.run = None
        if len(self.conversation.messages) > run.first_new_message:
            self.recorder.remember(Settled([prompt.id for prompt in self._carried if prompt.id]))
            self._carried = []
        self._settle(self._active, outcome, run.error, reply)
        # Steering that came too late goes first.
        self._queue.extendleft(reversed(self._steering.values()))
        self._steering, self._active = {}, []
        self.conversation.steering.clear()
        self._idle_if_done(outcome)

    def _next_in_queue(self) -> Ticket:
        ticket = self._queue.popleft()
        self.recorder.add(p.PendingMessagesModifiedData(self.pending))
        return ticket

    def _idle_if_done(self, outcome: m.Outcome) -> None:
        if not self.busy:
            idle = self.recorder.add(p.SessionIdleData(aborted=outcome == "aborted"))
            self.recorder.update(idle_cursor=idle.cursor)

    def _settle(
        self,
        tickets: list[Ticket],
        outcome: m.Outcome,
        error: BaseException | None = None,
        reply: SessionEvent | None = None,
    ) -> None:
        add, usage, ids = self.recorder.add, self._usage, [ticket.id for ticket in tickets]
        if error:
            add(describe(error, self.mask))
        elif outcome == "aborted":
            add(p.AbortData("shutdown" if self.closing else "user_initiated"))
        if self._listened:
            add(
                p.SessionUsageCheckpointData(
                    usage.requests, usage.input_tokens, usage.output_tokens, usage.cost()
                )
            )
        add(p.AssistantIdleData(ids, outcome, outcome == "aborted"))
        self.recorder.remember(Settled(ids))
        for ticket in tickets:
            ticket.outcome, ticket.error, ticket.reply = outcome, error, reply
        self.settled += tickets

    async def _save(self) -> bool:
        """If the store fails, the session ends as if its process had died, but its listeners are told."""
        try:
            while not self.recorder.settled:
                await self.recorder.save()
        except StoreError as error:
            await self._break_down(error)
            return False
        return True

    async def _break_down(self, error: StoreError) -> None:
        self.closing = self._broken_down = True
        if run := self.run:
            await run.stop()
        unseen = [*self.settled, *self._active, *self._steering.values(), *self._queue]
        self.run, self.settled, self._active, self._steering, self._queue = None, [], [], {}, deque()
        self._log.unread.clear()
        self.recorder.discard()
        self._settle(unseen, "failed", error)
        self.recorder.add(p.SessionIdleData())

    # Closing.

    async def close(self) -> list[Passage]:
        """Stop everything, store the rest and give up the claim. Cancelling this does not cut it short."""
        self.closing = True
        self.abort()
        if not self._closed:
            self._closed = asyncio.create_task(self._close())
            note_closing(self._closed)
        await join([self._closed])
        return [] if self._closed.cancelled() else self._closed.result()

    async def _close(self) -> list[Passage]:
        recorder, run = self.recorder, self.run
        passages: list[Passage] = []
        async with self._exits:
            try:
                if run:
                    await run.stop()
                    await run.release_connections()
                await self.conversation.close()
            finally:
                self.nudge()
                passages = self._translate(await self._log.read())
                self._log.close()
                while self._queue:
                    announce(recorder, (ticket := self._next_in_queue()).prompt, "queued", self.mask)
                    self._settle([ticket], "aborted")
                    self._idle_if_done("aborted")
                ending: Literal["error", "routine"] = "error" if recorder.failure else "routine"
                began = int(self._opened.timestamp() * 1000)
                recorder.add(p.SessionShutdownData(ending, began, timedelta(seconds=self._api_seconds)))
                recorder.add(p.SessionBackgroundTasksChangedData([]))
                recorder.update(closed=True, idle_cursor=recorder.cursor)
                if not self._broken_down and not await self._save():
                    passages = []
        return passages
