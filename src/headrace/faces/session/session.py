"""The push face: a long conversation whose every event goes to its handlers."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from inspect import isawaitable
from typing import Self, TypeAlias

import msgspec
from msgspec.structs import replace

from ...capabilities.permissions import PermissionMode
from ...capabilities.permissions.decisions import as_answer
from ...core.model import Model, ReasoningEffort
from ...core.tasks import in_thread
from ...exceptions import RunCancelled, SessionError, UserError
from ...messages import ModelMessage, UserContent
from ...messages.parts import user_prompt_part
from ...messages.payloads import AssistantMessageData
from ...sessions import events as stored_form
from ...sessions.attachments import Attachment, load
from ...sessions.commands import (
    COMPACT,
    Abort,
    Rename,
    Respond,
    Rewind,
    RewindFiles,
    Send,
    SetModel,
    SetPermissionMode,
    Withdraw,
)
from ...sessions.driver import Driver, Mode, Ticket
from ...sessions.events import SessionEventType
from ...sessions.feed import Feed
from ...sessions.host import Host
from ...sessions.narrowing import AssistantMessageEvent, SessionEvent
from ...sessions.rewinding import standing
from ...sessions.stored import read_events

SessionEventHandler: TypeAlias = Callable[[SessionEvent], object]


class Subscription(msgspec.Struct, eq=False):
    handler: SessionEventHandler
    missed: list[SessionEvent]
    active: bool = True


class Session:
    """Get one from `Client.create_session` or `Client.resume_session`."""

    def __init__(self, driver: Driver, host: Host, on_closed: Callable[[Session], object]) -> None:
        self.session_id = driver.session_id
        self._driver, self._host = driver, host
        self._subscriptions: list[Subscription] = []
        self._setup: list[SessionEvent] | None = []
        """The events before the first prompt, for handlers that are added after them."""
        self._iterated_to = driver.recorder.found.cursor
        self._feed: Feed | None = None
        self._last_settled: list[Ticket] = []
        self._live = host.add(driver, self._deliver)
        self._live.task.add_done_callback(lambda _: on_closed(self))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.disconnect()

    # Listening.

    def on(self, handler: SessionEventHandler) -> Callable[[], None]:
        """Returns a function that unsubscribes. Handlers run in order, and a slow one holds the run back."""
        subscription = Subscription(handler, list(self._setup or ()))
        self._subscriptions = [*self._subscriptions, subscription]
        if subscription.missed:
            self._driver.nudge()

        def unsubscribe() -> None:
            subscription.active = False
            self._subscriptions = [each for each in self._subscriptions if each.active]

        return unsubscribe

    async def __aiter__(self) -> AsyncIterator[SessionEvent]:
        """Goes on where the last loop left off, and ends when the session closes. It holds nothing back."""
        while events := await self.read(self._iterated_to):
            for event in events:
                self._iterated_to = event.cursor
                yield event

    async def read(self, after: int) -> list[SessionEvent]:
        """The next events above a cursor, once there are any. A reader that lags gets deltas merged."""
        self._feed = self._feed or self._host.feed(self._driver.recorder.info)
        batch = await self._feed.read(after, self._live.task.done)
        last = self.cursor  # What follows is from a later opening of the session.
        return [event for event in batch.events if event.cursor <= last] if batch else []

    async def get_events(self) -> list[SessionEvent]:
        """The whole stored conversation, without ephemeral events and those that a rewind took back."""
        recorder = self._driver.recorder
        async with recorder.store:
            if not recorder.failure:
                await recorder.save()
            events = [event async for event in read_events(recorder.store, recorder.info)]
        return [event for event in standing(events) if not event.ephemeral]

    def all_messages(self) -> list[ModelMessage]:
        """The history as the model reads it, untouched by processors."""
        return self._driver.ledger.journal.history()

    @property
    def cursor(self) -> int:
        """The cursor of the latest event."""
        return self._driver.recorder.cursor

    @property
    def busy(self) -> bool:
        return self._driver.busy

    @property
    def waiting_for(self) -> list[str]:
        """The ids of the questions that `answer` can answer."""
        return list(self._driver.recorder.info.questions)

    @property
    def closed(self) -> bool:
        return self._driver.closing

    # Talking.

    async def send(
        self,
        prompt: str | Sequence[UserContent],
        *,
        attachments: Sequence[Attachment] | None = None,
        mode: Mode | None = None,
        idempotency_key: str | None = None,
    ) -> str:
        """Returns the prompt's id once the prompt is stored.

        During a run, `enqueue` waits its turn, and `immediate` joins before the next model request.
        A prompt whose `idempotency_key` the session has had before is not run again.
        """
        return (await self._send(prompt, attachments, mode, idempotency_key)).id

    async def send_and_wait(
        self,
        prompt: str | Sequence[UserContent],
        *,
        attachments: Sequence[Attachment] | None = None,
        mode: Mode | None = None,
        timeout: float | None = None,
    ) -> AssistantMessageEvent:
        """The `assistant.message` that answers this prompt. If there was none to show, it is an empty one.

        Raises `SessionError`, `RunCancelled` or `TimeoutError`. A timeout does not stop the run.
        """
        self._refuse_in_handler()
        return await self._reply_to([await self._send(prompt, attachments, mode)], timeout)

    async def wait(self, timeout: float | None = None) -> AssistantMessageEvent:
        """Like `send_and_wait`, for the prompts that are under way or waiting. It gives the last reply."""
        self._refuse_in_handler()
        return await self._reply_to([*self._driver.tickets.values()] or self._last_settled, timeout)

    def _refuse_in_handler(self) -> None:
        if asyncio.current_task() is self._live.task:
            raise UserError("A handler cannot wait for a reply, as the reply waits for it. Use send().")

    async def _reply_to(self, tickets: list[Ticket], timeout: float | None) -> AssistantMessageEvent:
        async with asyncio.timeout(timeout):
            await self._live.until_reported(tickets)
        if error := (ticket := tickets[-1] if tickets else Ticket("", outcome="finished")).error:
            raise SessionError(f"Session error: {self._driver.writer.describe(error).message}") from error
        if not ticket.outcome:
            left = "The session was closed, and has left this prompt to be continued."
            raise RunCancelled(left, self.all_messages())
        if ticket.outcome != "finished":
            raise RunCancelled(messages=self.all_messages())
        return ticket.reply or stored_form.SessionEvent(
            SessionEventType.ASSISTANT_MESSAGE,
            AssistantMessageData("", ""),
            self.cursor,
            time.time(),
            0,
            None,
        )

    async def _send(
        self,
        prompt: str | Sequence[UserContent],
        attachments: Sequence[Attachment] | None,
        mode: Mode | None,
        key: str | None = None,
    ) -> Ticket:
        if attachments:
            loaded = await in_thread(lambda: [load(each, self._driver.config.cwd) for each in attachments])
            prompt = [prompt, *loaded] if isinstance(prompt, str) else [*prompt, *loaded]
        return await self._live.send(Send(user_prompt_part(prompt).content, mode or "enqueue", key=key))

    async def withdraw(self, message_id: str) -> None:
        """Take back a prompt that is waiting its turn."""
        await self._live.obey(Withdraw(message_id))

    async def answer(self, request_id: str, answer: object, *, by: str | None = None) -> None:
        """Answer a question that waits: with a yes or a no, the user's words, or the result of a call."""
        await self._live.obey(Respond(replace(as_answer(request_id, answer), by=by)))

    async def rewind(self, message_id: str, *, files: bool = False) -> list[str]:
        """Take back a prompt and all that came after it, including what is under way or waiting.

        With `files`, it does `rewind_files` too and returns its paths, or else does neither.
        """
        return list((await self._live.obey(Rewind(message_id, files))).get("files", ()))

    async def rewind_files(self, message_id: str, *, dry_run: bool = False) -> list[str]:
        """Undo what Write and Edit have done since a prompt, and name the files. Commands are not undone."""
        return list((await self._live.obey(RewindFiles(message_id, dry_run)))["files"])

    async def compact(self) -> None:
        """Summarise all but the latest exchange now. It waits its turn, and ends, like a prompt."""
        self._refuse_in_handler()
        await self._reply_to([await self._live.send(COMPACT)], None)

    async def rename(self, title: str) -> None:
        await self._live.obey(Rename(title))

    async def abort(self) -> None:
        """Stop the prompt that is being answered, keeping its partial reply. Queued prompts then go on."""
        await self._live.obey(Abort())

    def interrupt(self) -> None:
        """`abort` without the wait, for a sync handler or a signal."""
        self._driver.abort()

    async def set_model(self, model: Model | str, *, reasoning_effort: ReasoningEffort | None = None) -> None:
        """From the next prompt on."""
        await self._live.obey(
            SetModel(model, {"reasoning_effort": reasoning_effort} if reasoning_effort else {})
        )

    async def set_permission_mode(self, mode: PermissionMode) -> None:
        await self._live.obey(SetPermissionMode(mode))

    def allow_tools(self, rules: Sequence[str]) -> None:
        """Add to `allowed_tools`, until the session is closed."""
        self._driver.policy.allow([rules] if isinstance(rules, str) else rules)

    async def disconnect(self) -> None:
        """Stop everything and close the session. If it only waits for an answer, it goes on waiting."""
        await self._live.close()

    async def suspend(self) -> None:
        """Close the session, and leave its prompts for `continue_pending_work`."""
        await self._live.close(suspend=True)

    # Handlers.

    async def _deliver(self, events: list[SessionEvent], _: object, settled: list[Ticket]) -> None:
        subscriptions = self._subscriptions
        self._last_settled = settled or self._last_settled
        if self._setup is not None:
            self._setup = None if settled or self._driver.busy else self._setup + events
        for subscription in subscriptions:
            while subscription.missed:
                await self._call([subscription], [subscription.missed.pop(0)])
        await self._call(subscriptions, events)

    async def _call(self, subscriptions: list[Subscription], events: list[SessionEvent]) -> None:
        for event in events:
            for subscription in subscriptions:
                try:
                    if (
                        subscription.active
                        and (result := subscription.handler(event))
                        and isawaitable(result)
                    ):
                        await result
                except (Exception, asyncio.CancelledError, SystemExit) as error:
                    if self._live.task.cancelling():
                        raise
                    self._driver.conversation.log_error(
                        f"A session handler failed on {event.type.value}", error
                    )
