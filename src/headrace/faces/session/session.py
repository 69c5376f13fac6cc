"""The push face: a long conversation whose every event goes to its handlers."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextvars import ContextVar
from inspect import isawaitable
from typing import Any, Self, TypeAlias

import msgspec

from ...capabilities.permissions import PermissionMode
from ...core.model import Model, ModelSettings
from ...core.tasks import Signal, in_thread, join
from ...exceptions import RunCancelled, SessionError, UserError
from ...messages import ModelMessage, UserContent
from .attachments import Attachment, load
from .engine import Engine, Mode, Ticket
from .events import SessionEvent
from .narrator import describe
from .stored import read_events

SessionEventHandler: TypeAlias = Callable[[SessionEvent], object]

logger = logging.getLogger("headrace")
_inside: ContextVar[Session | None] = ContextVar("inside", default=None)


class Subscription(msgspec.Struct, eq=False):
    handler: SessionEventHandler
    missed: list[SessionEvent]
    active: bool = True


class Session:
    """Get one from `Client.create_session` or `Client.resume_session`."""

    def __init__(self, engine: Engine, on_closed: Callable[[Session], object]) -> None:
        self.session_id = engine.session_id
        self._engine = engine
        self._subscriptions: list[Subscription] = []
        self._setup: list[SessionEvent] | None = []
        """The events before the first prompt, for handlers that are added after them."""
        self._iterated_to = engine.recorder.opened_at
        self._unreported: set[Ticket] = set()
        self._reported = Signal()
        self._driver = asyncio.create_task(self._drive(), name=f"headrace-session-{self.session_id[:8]}")
        self._driver.add_done_callback(lambda _: on_closed(self))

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
            self._engine.nudge()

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
        return await self._engine.recorder.read(after)

    async def get_events(self) -> list[SessionEvent]:
        """The whole stored conversation, without ephemeral events."""
        recorder = self._engine.recorder
        async with recorder.store:
            if not recorder.failure:
                await recorder.save()
            return [
                event async for event in read_events(recorder.store, recorder.info) if not event.ephemeral
            ]

    def all_messages(self) -> list[ModelMessage]:
        """The history as the model reads it, untouched by processors."""
        return list(self._engine.conversation.messages)

    @property
    def cursor(self) -> int:
        """That of the latest event."""
        return self._engine.recorder.cursor

    @property
    def busy(self) -> bool:
        return self._engine.busy

    @property
    def closed(self) -> bool:
        return self._engine.closing

    # Talking.

    async def send(
        self,
        prompt: str | Sequence[UserContent],
        *,
        attachments: Sequence[Attachment] | None = None,
        mode: Mode | None = None,
    ) -> str:
        """Returns the prompt's id once the prompt is stored.

        During a run, `enqueue` waits its turn, and `immediate` joins before the next model request.
        """
        return (await self._submit(prompt, attachments, mode)).id

    async def send_and_wait(
        self,
        prompt: str | Sequence[UserContent],
        *,
        attachments: Sequence[Attachment] | None = None,
        mode: Mode | None = None,
        timeout: float | None = None,
    ) -> SessionEvent | None:
        """The `assistant.message` that answers this prompt.

        Raises `SessionError`, `RunCancelled` or `TimeoutError`. A timeout does not stop the run.
        """
        if asyncio.current_task() is self._driver:
            raise UserError("A handler cannot wait for a reply, as the reply waits for it. Use send().")
        ticket = await self._submit(prompt, attachments, mode)
        async with asyncio.timeout(timeout):
            await self._until_reported([ticket])
        if ticket.error:
            raise SessionError(
                f"Session error: {describe(ticket.error, self._engine.mask).message}"
            ) from ticket.error
        if ticket.outcome != "finished":
            raise RunCancelled(messages=self.all_messages())
        return ticket.reply

    async def _submit(
        self, prompt: str | Sequence[UserContent], attachments: Sequence[Attachment] | None, mode: Mode | None
    ) -> Ticket:
        engine = self._engine
        if attachments:
            loaded = await in_thread(lambda: [load(each, engine.config.cwd) for each in attachments])
            prompt = [prompt, *loaded] if isinstance(prompt, str) else [*prompt, *loaded]
        ticket = engine.submit(prompt, mode or "enqueue")
        self._unreported.add(ticket)
        await engine.recorder.save()
        return ticket

    async def _until_reported(self, tickets: Sequence[Ticket]) -> None:
        while not self._unreported.isdisjoint(tickets):
            await self._reported.wait()

    async def abort(self) -> None:
        """Stop the prompt that is being answered, keeping its partial reply. Queued prompts then go on."""
        tickets = self._engine.abort()
        if _inside.get() is not self:
            await self._until_reported(tickets)

    def interrupt(self) -> None:
        """`abort` without the wait, for a sync handler or a signal."""
        self._engine.abort()

    async def set_model(self, model: Model | str, *, reasoning_effort: Any = None) -> None:
        """From the next prompt on."""
        self._engine.set_model(
            model, ModelSettings(reasoning_effort=reasoning_effort) if reasoning_effort else {}
        )

    async def set_permission_mode(self, mode: PermissionMode) -> None:
        self._engine.set_permission_mode(mode)

    async def disconnect(self) -> None:
        """Stop everything and close the session. It stays in the store."""
        self._engine.closing = True
        self._engine.abort()
        self._engine.nudge()
        if _inside.get() is self:
            return
        try:
            await asyncio.shield(self._driver)
        except asyncio.CancelledError:
            self._driver.cancel()  # Whoever gives up waiting does not wait for a stuck handler either.
            await join([self._driver])
            raise

    # The driver.

    async def _drive(self) -> None:
        _inside.set(self)
        engine = self._engine
        try:
            while not engine.closing:
                await engine.advance()
                await self._deliver()
            await engine.close()
            await self._deliver()
        finally:
            try:
                await engine.close()
            finally:
                engine.recorder.publish()
                engine.recorder.end_viewing()
                self._subscriptions = []
                self._unreported.clear()
                self._reported.wake()

    async def _deliver(self) -> None:
        engine, subscriptions = self._engine, self._subscriptions
        events = engine.recorder.publish()
        settled, engine.settled = engine.settled, []
        if self._setup is not None:
            self._setup = None if self._unreported else self._setup + events
        for subscription in subscriptions:
            while subscription.missed:
                await self._call([subscription], [subscription.missed.pop(0)])
        await self._call(subscriptions, events)
        if settled:
            self._unreported.difference_update(settled)
            self._reported.wake()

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
                except (Exception, asyncio.CancelledError):
                    if self._driver.cancelling():
                        raise
                    logger.exception("A session handler failed on %s", event.type.value)
