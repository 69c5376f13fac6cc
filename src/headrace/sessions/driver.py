"""Takes an open session's prompts in turn, and gives each a run."""

from __future__ import annotations

import asyncio
import copy
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, TypeAlias
from uuid import uuid4

import msgspec
from msgspec.structs import replace

from .. import messages as m
from ..capabilities.permissions import PermissionMode
from ..capabilities.permissions.policy import split_policy
from ..core.capability import AnyCapability, open_capabilities, using
from ..core.channel import Channel
from ..core.config import RunConfig
from ..core.conversation import Conversation
from ..core.journal import Answer
from ..core.loop import take_steps
from ..core.model import Model, ModelSettings
from ..core.run import Run
from ..core.runner import Runner
from ..core.tasks import join
from ..exceptions import (
    NotWaiting,
    QueueFull,
    StoreError,
    UserError,
)
from ..messages import payloads as p
from ..messages.parts import user_prompt_part
from .events import SessionEvent
from .ledger import Began, Queued, Settled, not_waiting
from .refused import TryWithout, follows_a_request
from .takeover import DIED, LEFT, spent_on, take_over
from .view import Passage
from .writer import SessionWriter

Mode: TypeAlias = Literal["enqueue", "immediate"]

MAX_PENDING = 1000

closing_tasks: set[asyncio.Task[list[Passage]]] = set()


class Nudge(m.PrivateEvent, frozen=True, tag="nudge"):
    """Wakes the reader of the log, for something that did not come from a run."""


class Ticket(msgspec.Struct, eq=False):
    """A prompt, from `submit` until its outcome."""

    id: str
    submitted: float = msgspec.field(default_factory=time.monotonic)
    run: Run | None = None
    outcome: m.Outcome | None = None
    error: BaseException | None = None
    reply: SessionEvent | None = None
    reported: bool = False
    """Whether the events with its outcome have been delivered."""


class Driver:
    """One task calls `advance` again and again, and at last `close`. Any task may call the rest."""

    def __init__(self, config: RunConfig, writer: SessionWriter, *, listened: bool) -> None:
        """Unless it is `listened` to, session events are built only as far as the store needs them."""
        # The caller's policy may serve other sessions, whose mode must not change with this one's.
        others, policy = split_policy(config.capabilities)
        self.policy = copy.copy(policy)
        self.config = replace(config, capabilities=[*others, self.policy])
        self.writer, self.recorder, self.ledger = writer, writer.recorder, writer.ledger
        self.session_id = self.recorder.info.session_id
        self.conversation = Conversation(self.session_id, config.cwd, self.ledger.journal, stored=True)
        self.capabilities: list[AnyCapability] = []
        self.runner: Runner | None = None
        self.prompt_id = ""
        """Of the prompt that the latest run began with."""
        self._last_model: Model | None = None
        self.tickets: dict[str, Ticket] = {}
        self.settled: list[Ticket] = []
        """Prompts whose outcome the face has yet to pass on."""
        self.closing = False
        self._suspending = self._broken_down = False
        self.exits = AsyncExitStack()
        """What to close last: the claim and the store."""
        self._listened = listened
        self._log: Channel[m.LogEvent] = Channel()
        self._opened = datetime.now(UTC)
        self._closed: asyncio.Task[list[Passage]] | None = None

    # Opening.

    async def begin(self, *, continue_pending_work: bool) -> None:
        writer, config, conversation = self.writer, self.config, self.conversation
        found = self.recorder.found
        conversation.sink = self._log.append
        self.capabilities = capabilities = await open_capabilities(config.capabilities, conversation)
        writer.hide = conversation.mask
        if not (going_on := continue_pending_work and take_over(writer)):
            writer.abandon("failed", LEFT if found.closed else DIED)
        self.tickets = {id: Ticket(id) for id in (*self.ledger.active, *self.ledger.waiting)}
        self._note_status()
        if found.cursor:
            length = len(conversation.messages)
            writer.add(
                p.SessionResumeData(
                    self.session_id, self._opened, config.model_name, length, not found.closed
                )
            )
        else:
            writer.add(p.SessionStartData(self.session_id, self._opened, config.model_name, str(config.cwd)))
        writer.count_waiting()
        if not going_on:
            fixed = [text for text in config.all_instructions(capabilities) if isinstance(text, str)]
            writer.add(
                p.SessionSkillsLoadedData([skill for each in capabilities for skill in each.get_skills()])
            )
            writer.add(p.SystemMessageData(writer.mask("\n\n".join(fixed))))
        if servers := self.mcp_statuses():
            writer.add(p.SessionMcpServersLoadedData([p.McpServerStatus(**each) for each in servers]))
        writer.add(p.SessionToolsUpdatedData(config.model_name, self.tool_names()))
        if self._listened or found.cursor:  # A new `query()` stores all this with its prompt.
            await self.recorder.save()
        self.nudge()

    def tool_names(self) -> list[str]:
        guards = using(self.capabilities, "offers")
        tools = self.config.all_tools(self.capabilities).values()
        return [tool.name for tool in tools if all(guard.offers(tool) for guard in guards)]

    def mcp_statuses(self) -> list[dict[str, Any]]:
        return [status for each in self.capabilities for status in getattr(each, "statuses", ())]

    # What it is doing.

    @property
    def busy(self) -> bool:
        return self.ledger.pending

    @property
    def only_waits(self) -> bool:
        return self.recorder.info.status == "waiting"

    @property
    def runs_a_tool(self) -> bool:
        calls = self.ledger.journal.unfinished_calls()
        return any(call.started and not (call.child or call.question) for _, call in calls)

    @property
    def holds_resources(self) -> bool:
        """Whether closing it would lose something that is in no record, such as a background task."""
        opened = using(self.config.capabilities, "for_conversation")
        return self.conversation.has_state or not all(each.reopens_freely for each in opened)

    # Commands. What they change is safe once `recorder.save()` has returned.

    def submit(
        self,
        prompt: str | Sequence[m.UserContent],
        mode: Mode = "enqueue",
        client_id: str | None = None,
        key: str | None = None,
        *,
        compacts: bool = False,
    ) -> Ticket:
        if mode not in ("enqueue", "immediate"):
            raise UserError(f"mode must be 'enqueue' or 'immediate', not {mode!r}")
        self.check_open()
        if key and (earlier := self.ledger.id_by_key.get(key)):
            return self.tickets.get(earlier) or Ticket(earlier)
        if len(self.ledger.waiting) >= MAX_PENDING:
            raise QueueFull(f"{MAX_PENDING} prompts are waiting already")
        id, was_busy = str(uuid4()), self.busy
        queued = Queued(user_prompt_part(prompt, id), False, mode == "immediate", client_id, key, compacts)
        self.tickets[id] = ticket = Ticket(id)
        self.writer.enter(queued)
        if not was_busy:
            self._begin_prompt(queued, "idle")
        else:
            self.writer.show_waiting(queued)
            if queued.immediate and self.runner:
                self.conversation.steering.append(queued.prompt)
        self._changed()
        return ticket

    def check_open(self) -> None:
        if self.recorder.failure:
            raise self.recorder.failure
        if self.closing:
            raise UserError("The session is closed. Resume it to go on.")

    def withdraw(self, message_id: str) -> None:
        self.check_open()
        queued, steering = self.ledger.waiting.get(message_id), self.conversation.steering
        if not queued or (queued.immediate and self.runner and queued.prompt not in steering):
            raise NotWaiting(f"The prompt {message_id[:64]!r} is not waiting. It may have begun already.")
        if queued.prompt in steering:
            steering.remove(queued.prompt)
        self.writer.enter(Settled([message_id], "aborted"))
        self.writer.add(p.UserMessageWithdrawnData(message_id))
        self.writer.count_waiting()
        self._settle([message_id], "aborted")
        self._changed()

    def withdraw_all(self) -> None:
        for message_id in list(self.ledger.waiting):
            with suppress(NotWaiting):  # It is joining the run, and ends with it.
                self.withdraw(message_id)

    def abort(self) -> list[Ticket]:
        """Stop the prompts that are being answered, and return them. Queued ones then start."""
        if self.ledger.active and not (self.runner or self._suspending):
            self._start_run()
        if self.runner and not self._suspending:
            self.runner.run.lifetime.cancel()
            self._note_status()
        return [self.tickets[id] for id in self.ledger.active]

    def answer(self, answer: Answer, *, staff: bool = True) -> None:
        self.check_open()
        if answer.request_id not in self.recorder.info.questions:
            raise not_waiting(answer.request_id)
        for record in self.ledger.records_for(answer, staff=staff):
            self.writer.enter(record)
        self._changed()

    def set_model(self, model: Model | str, settings: ModelSettings) -> None:
        previous = self.config
        previous.resolve_model(model)
        self.config = replace(previous, model=model, model_settings=previous.model_settings | settings)
        self.writer.add(p.SessionModelChangeData(self.config.model_name, previous.model_name))
        self.nudge()

    def set_permission_mode(self, mode: PermissionMode) -> None:
        """From the next tool call on."""
        self.policy.mode = mode
        if access := self.recorder.info.access:
            self.recorder.update(access=replace(access, permission_mode=mode))
            self.recorder.due = True

    def rename(self, title: str) -> None:
        self.check_open()
        if not title.strip():
            raise UserError("A title cannot be empty.")
        self.writer.set_title(self.writer.mask(title))
        self.nudge()

    def nudge(self) -> None:
        self._log.append(Nudge())

    def _changed(self) -> None:
        self._note_status()
        self.nudge()

    def _note_status(self) -> None:
        ending = self.runner and self.runner.run.lifetime.stopping and not self.runner.run.lifetime.pausing
        self.writer.note_status({} if ending else self.writer.legible_questions())

    # Runs.

    def _begin_prompt(self, queued: Queued, delivery: Literal["idle", "queued"]) -> None:
        self.writer.enter(Began(queued.id))
        self.writer.announce(queued, delivery)
        self._start_run()

    def _start_run(self) -> None:
        config, ledger = self.config, self.ledger
        self.prompt_id = next(iter(ledger.active))
        run = Run(
            config,
            ledger.unheard_prompts(),
            self.conversation,
            id=self.prompt_id.replace("-", ""),
            log=self._log,
            streaming="on" if config.streaming else "if-possible",
            usage=spent_on(ledger.progress),
        )
        if ledger.entered:
            self.conversation.steering += [each.prompt for each in ledger.waiting.values() if each.immediate]
        for id in ledger.active:
            self.tickets[id].run = run
        self.writer.begin_run(
            run.stream.raw_parts, config.context_window or getattr(config.model, "context_window", None)
        )
        self.writer.mcp_server_of = lambda name: (
            run.tools[name].mcp_server_name if name in run.tools else None
        )
        recovery = [TryWithout(self.writer.enter)] if follows_a_request(ledger.journal) else []
        self.runner = Runner(
            run, [*recovery, *self.capabilities], _compact if ledger.compacting else take_steps
        )
        self.runner.start()

    async def advance(self) -> list[Passage]:
        """Take the next batch, and store what must be stored. The caller then calls `recorder.publish()`."""
        recorder = self.recorder
        if not self.runner and self.busy:
            # Only now, so that a handler that aborts on the last prompt's events cannot stop this one.
            if self.ledger.active:
                self._start_run()
            else:
                self._begin_prompt(self.ledger.next_prompt(), "queued")
        batch = await self._log.read(hold=True)
        try:
            passages = self._translate(batch)
            if not recorder.settled or recorder.info.questions:
                self._note_status()
            if not recorder.settled:
                return passages if await self._save() else []
        finally:
            self._log.release()
        recorder.save_later()
        return passages

    def _translate(self, batch: list[m.LogEvent]) -> list[Passage]:
        try:
            passages = self.writer.narrate(batch)
        except Exception as error:  # Such as an event of the user's own that cannot be made into JSON.
            self.recorder.failure = StoreError(f"An event could not be recorded: {error!r}")
            self.recorder.failure.__cause__ = error
            return []
        # A batch is all that was on the log, so it had the `RunEnd` of a runner that has an outcome.
        if (runner := self.runner) and runner.outcome and runner.outcome != "paused":
            self._conclude(runner.run, runner.outcome)
        return passages

    def _conclude(self, run: Run, outcome: m.Outcome) -> None:
        writer, ledger, ids = self.writer, self.ledger, list(self.ledger.active)
        self._drop_runner()
        self.conversation.steering.clear()
        writer.close_loose_ends()
        if ledger.entered and ledger.carried:  # A hook has refused them.
            writer.enter(Settled(list(ledger.carried)))
        writer.enter(Settled(ids, outcome))
        self.recorder.update(modified=time.time())
        self._report(ids, outcome, run.error, writer.shown.get(p.AssistantMessageData))

    def _report(
        self,
        ids: list[str],
        outcome: m.Outcome,
        error: BaseException | None = None,
        reply: SessionEvent | None = None,
    ) -> None:
        """Say why these prompts have ended, and settle them."""
        if error:
            self.writer.add(self.writer.describe(error))
        if outcome == "aborted":
            self.writer.add(p.AbortData("shutdown" if self.closing else "user_initiated"))
        if self._listened:
            usage = self.writer.usage
            totals = usage.requests, usage.input_tokens, usage.output_tokens, usage.cost()
            self.writer.add(p.SessionUsageCheckpointData(*totals))
        self._settle(ids, outcome, error, reply)

    def _settle(
        self,
        ids: list[str],
        outcome: m.Outcome,
        error: BaseException | None = None,
        reply: SessionEvent | None = None,
    ) -> None:
        self.writer.conclude(ids, outcome)
        for id in ids:
            self.settled.append(ticket := self.tickets.pop(id))
            ticket.outcome, ticket.error, ticket.reply = outcome, error, reply

    async def _save(self) -> bool:
        try:
            while not self.recorder.settled:
                await self.recorder.save()
        except StoreError as error:
            await self._break_down(error)
            return False
        return True

    async def _break_down(self, error: StoreError) -> None:
        """The session ends as if its process had died. Unless a server will go on, its listeners are told."""
        self.closing = self._broken_down = True
        if runner := self.runner:
            await runner.stop()
        self._drop_runner()
        self._log.unread.clear()
        self.recorder.discard()
        self.tickets = {ticket.id: ticket for ticket in self.settled} | self.tickets
        self.settled, self.ledger.active, self.ledger.waiting = [], {}, {}
        self._report(list(self.tickets), "failed", error)
        if self.recorder.info.host:
            self.recorder.discard()

    # Closing.

    def begin_closing(self, *, suspend: bool = False) -> None:
        """With `suspend`, or if it only waits for an answer, its prompts are left for another process."""
        if not self.closing:
            self.closing, self._suspending = True, suspend or self.only_waits
            if self._suspending and self.runner:
                self.runner.run.lifetime.pause()
            self.abort()
            self.nudge()

    async def close(self) -> list[Passage]:
        """Stop everything, store the rest and give up the claim. Cancelling this does not cut it short."""
        self.begin_closing()
        if not self._closed:
            closing_tasks.add(task := asyncio.create_task(self._close()))
            task.add_done_callback(closing_tasks.discard)
            self._closed = task
        await join([self._closed])
        return [] if self._closed.cancelled() else self._closed.result()

    async def release_connections(self) -> None:
        """After `close`."""
        if self._last_model:
            await self._last_model.release()

    def _drop_runner(self) -> None:
        if self.runner and (ctx := self.runner.run.retire()):
            self._last_model = ctx.model
        self.runner = None

    async def _close(self) -> list[Passage]:
        passages: list[Passage] = []
        async with self.exits:
            try:
                if runner := self.runner:
                    await runner.stop()
                    await runner.release_connections()
                await self.conversation.close()
            finally:
                self.nudge()
                passages = self._translate(await self._log.read())
                self._log.close()
                self._write_the_end()
                if not self._broken_down and not await self._save():
                    passages = []
                self._drop_runner()
                self.writer.close()
        return passages

    def _write_the_end(self) -> None:
        writer, recorder = self.writer, self.recorder
        if self._broken_down and recorder.info.host:
            return
        if self._suspending and self.busy:
            waited = self.only_waits and recorder.info.modified
            self._note_status()
            recorder.update(modified=waited or recorder.info.modified)
        else:
            while self.ledger.waiting:
                writer.enter(Settled([(queued := self.ledger.next_prompt()).id], "aborted"))
                writer.announce(queued, "queued")
                self._report([queued.id], "aborted")
            ending: Literal["error", "routine"] = "error" if recorder.failure else "routine"
            began = int(self._opened.timestamp() * 1000)
            writer.add(p.SessionShutdownData(ending, began, timedelta(seconds=writer.api_seconds)))
        writer.add(p.SessionBackgroundTasksChangedData([]))
        recorder.update(closed=True, idle_cursor=recorder.info.idle_cursor if self.busy else recorder.cursor)
        recorder.due = True


async def _compact(run: Run) -> None:
    from ..capabilities.compaction import compact_now

    await compact_now(run)
