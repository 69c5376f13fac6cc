"""An open session with a task of its own, which drives it while commands come from anywhere."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeAlias, cast

from ..core.model import ModelSettings
from ..core.tasks import Signal, join
from ..exceptions import UserError
from .commands import (
    Abort,
    Command,
    Rename,
    Respond,
    Result,
    Rewind,
    RewindFiles,
    Send,
    SetModel,
    SetPermissionMode,
    Withdraw,
)
from .driver import Driver, Ticket
from .events import SessionEvent
from .rewinding import locate_cut, rewind
from .undoing import rewind_files
from .view import Passage

if TYPE_CHECKING:
    from .host import Host

Deliver: TypeAlias = Callable[[list[SessionEvent], list[Passage], list[Ticket]], Awaitable[None] | None]
"""Gets what has been stored, in both forms, and the prompts that it ends. A slow one holds the run back."""

_inside: ContextVar[object] = ContextVar("inside", default=None)


class LiveSession:
    def __init__(self, host: Host, driver: Driver, deliver: Deliver) -> None:
        self.driver = driver
        self.session_id = driver.session_id
        self.used = time.monotonic()
        self._reported = Signal()
        self._rewinding = asyncio.Lock()  # No prompt may begin while files are being restored.
        self.task = asyncio.create_task(
            self._drive(host, deliver), name=f"headrace-session-{self.session_id[:8]}"
        )
        self.task.add_done_callback(self._reported.wake)

    @property
    def called_from_inside(self) -> bool:
        """Whether the caller is a handler or a tool of this session, which the session itself waits for."""
        return _inside.get() is self._reported

    async def obey(self, command: Command) -> Result:
        """Returns once it is done and stored."""
        driver, result = self.driver, Result()
        match command:
            case Send():
                return {"message_id": (await self.send(command)).id}
            case Withdraw(message_id):
                driver.withdraw(message_id)
            case Abort():
                await self._abort()
                return result
            case Respond(answer, staff):
                driver.answer(answer, staff=staff)
            case Rewind(message_id, files):
                restored = await self._rewind(message_id, files=files)
                result = {"files": restored} if files else {}
            case RewindFiles(message_id, dry_run):
                result = {"files": await self._rewind_files(message_id, dry_run)}
            case Rename(title):
                driver.rename(title)
            case SetModel(model, settings):
                driver.set_model(model, cast(ModelSettings, settings))
            case SetPermissionMode(mode):
                driver.set_permission_mode(mode)
        await driver.recorder.save()
        return result

    async def send(self, command: Send) -> Ticket:
        if command.replaces and command.key not in self.driver.ledger.id_by_key:
            await self._rewind(command.replaces)
        async with self._rewinding:
            ticket = self.driver.submit(
                command.content, command.mode, command.client_id, command.key, compacts=command.compacts
            )
        await self.driver.recorder.save()
        return ticket

    async def _abort(self) -> None:
        tickets = self.driver.abort()
        if not self.called_from_inside:
            await self.until_reported(tickets)

    async def _rewind(self, message_id: str, *, files: bool = False) -> list[str]:
        """What is under way or waiting came later than any message, so it goes too."""
        driver = self.driver
        while True:
            driver.check_open()
            await driver.recorder.save()
            busy, cursor = driver.busy, driver.recorder.cursor
            cut = await locate_cut(
                driver.recorder.store, driver.recorder.info, driver.ledger, message_id, keep=False
            )
            if not busy and cursor == driver.recorder.cursor:
                break
            if driver.busy and self.called_from_inside:
                raise UserError("A handler or a tool cannot rewind the run that it is in. Abort that first.")
            driver.withdraw_all()
            await self._abort()
        async with self._rewinding:
            restored = await rewind_files(driver.writer, message_id) if files else []
            rewind(driver.writer, cut)
        driver.nudge()
        return restored

    async def _rewind_files(self, message_id: str, dry_run: bool) -> list[str]:
        driver = self.driver
        async with self._rewinding:
            driver.check_open()
            if driver.busy and not dry_run:
                raise UserError("Files cannot be restored while a prompt is being answered. Stop it first.")
            await driver.recorder.save()
            restored = await rewind_files(driver.writer, message_id, dry_run=dry_run)
        driver.nudge()
        return restored

    async def until_reported(self, tickets: Sequence[Ticket]) -> None:
        """Until the events with their outcome have been delivered, or the session has closed."""
        while not (self.task.done() or all(ticket.reported for ticket in tickets)):
            await self._reported.wait()

    def _note_reported(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            ticket.reported = True
        self._reported.wake()

    async def close(self, *, suspend: bool = False) -> None:
        self.driver.begin_closing(suspend=suspend)
        if self.called_from_inside:
            return
        try:
            await asyncio.shield(self.task)
        except asyncio.CancelledError:
            self.task.cancel()  # Whoever gives up waiting does not wait for a stuck handler either.
            await join([self.task])
            await self.driver.close()  # A task that is cancelled before it begins does not clean up.
            raise

    async def _drive(self, host: Host, deliver: Deliver) -> None:
        _inside.set(self._reported)  # The session itself would be held by its own task.
        driver, last, listening = self.driver, False, False
        try:
            while not last:
                passages = await (driver.close() if (last := driver.closing) else driver.advance())
                if not (listening or last) and (host.listens_at_once or driver.recorder.info.questions):
                    listening = True
                    await host.listen(self)
                settled, driver.settled = driver.settled, []
                if waiting := deliver(host.publish(driver.recorder), passages, settled):
                    await waiting
                if settled:
                    self._note_reported(settled)
                del passages, waiting, settled  # A run that waits for its next read holds on to nothing.
        finally:
            try:
                await driver.close()
            finally:
                host.publish(driver.recorder)
