"""A store that several processes open, and the commands that they send each other through it.

A command is a record in the store. Either its holder takes it or its sender withdraws it, each in one
atomic step. So it runs at most once, and never after its sender was told that it reached nobody.
"""

from __future__ import annotations

import asyncio
import contextvars
import logging
import os
import time
from abc import abstractmethod
from collections.abc import Container, Sequence
from contextlib import suppress
from typing import Self

from ..core.store import Holder, SessionInfo, not_claimed, released_if_cancelled
from ..core.tasks import Pause, join
from ..exceptions import HolderSilent, StoreError
from .indexed import IndexedStore

logger = logging.getLogger("headrace")

RETRY_SECONDS = 0.2
REPLY_SECONDS = 15
# How long a holder has for its reply once it has let the session go, or the store is being closed.
LAST_REPLY_SECONDS = 3
# The record of a command whose sender has died is void after this time.
COMMAND_SECONDS = 30

# A stored reply is empty if the command was not run. Any other begins with this.
OBEYED = b"+"


class _Inbox:
    """The holders that listen on one event loop."""

    def __init__(self) -> None:
        self.holders: dict[str, Holder] = {}
        self.pause = Pause()

    def remove(self, session_id: str) -> Holder | None:
        holder = self.holders.pop(session_id, None)
        if not self.holders:
            self.pause.end()
        return holder


class SharedStore(IndexedStore):
    def __init__(self) -> None:
        self._users: list[None] = []  # A count that threads can change without a lock.
        self._closed = False
        self._inboxes: dict[asyncio.AbstractEventLoop, _Inbox] = {}
        self._serving: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        self._users.append(None)
        self._closed = False
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            if len(self._users) == 1 and self._serving:
                await self._finish_commands()
        finally:
            self._users.pop()
            if not self._users:
                self._closed = True
                await self._close()

    async def create(self, info: SessionInfo) -> None:
        await released_if_cancelled(self, info.session_id, self._create(info))

    async def claim(self, session_id: str) -> SessionInfo:
        return await released_if_cancelled(self, session_id, self._claim(session_id))

    async def release(self, session_id: str) -> None:
        self._stop_listening(session_id)
        await self._release(session_id)

    # The sender's side.

    async def tell_holder(self, session_id: str, command: bytes) -> bytes | None:
        if (listener := await self._listener(session_id)) is None:
            return None
        command_id = os.urandom(16).hex()
        try:
            await self._post(command_id, listener, session_id, command)
            reply = await self._wait_for_reply(command_id, listener, session_id)
        except StoreError as error:
            raise HolderSilent(f"The command to session {session_id!r} has no reply. {error}") from error
        finally:
            await join([asyncio.ensure_future(self._erase_command(command_id))])
        return reply.removeprefix(OBEYED) if reply else None

    async def _wait_for_reply(self, command_id: str, listener: str, session_id: str) -> bytes:
        deadline, pause = time.monotonic() + REPLY_SECONDS, 0.002
        while True:
            await asyncio.sleep(pause := min(pause * 1.5, self.poll_interval))
            if (reply := await self._read_reply(command_id)) is not None:
                return reply
            overdue = time.monotonic() > deadline
            with suppress(StoreError):  # If the failure lasts, reading the reply reports it.
                if overdue or await self._listener(session_id) != listener:
                    if await self._withdraw(command_id):
                        return b""
                    deadline = min(deadline, time.monotonic() + LAST_REPLY_SECONDS)
            if overdue:
                raise StoreError("The process that took it has died or stalled, and may have carried it out.")

    # The holder's side.

    async def listen(self, session_id: str, holder: Holder) -> None:
        if not (inbox := self._inboxes.get(loop := asyncio.get_running_loop())):
            inbox = self._inboxes[loop] = _Inbox()
            self._serving.add(task := loop.create_task(self._serve(inbox), context=contextvars.Context()))
            task.add_done_callback(self._serving.discard)
        inbox.holders[session_id] = holder
        if not await self._mark_listening(session_id):
            inbox.remove(session_id)
            raise not_claimed(session_id)

    def _stop_listening(self, session_id: str) -> Holder | None:
        inbox = self._inboxes.get(asyncio.get_running_loop())
        return inbox.remove(session_id) if inbox else None

    async def _serve(self, inbox: _Inbox) -> None:
        async with asyncio.TaskGroup() as obeying:
            try:
                while inbox.holders:
                    for command_id, session_id, command in await self._next_commands(inbox):
                        obeying.create_task(self._obey(inbox, command_id, session_id, command))
            finally:
                del self._inboxes[asyncio.get_running_loop()]
        if self._closed:  # A reply that came after the last user had left opened the store again.
            await self._close()

    async def _next_commands(self, inbox: _Inbox) -> Sequence[tuple[str, str, bytes]]:
        """Only the wait is cut short when the last holder leaves, so no command is taken and dropped."""
        try:
            async with inbox.pause.until_ended():
                await self._wait_for_commands()
            return await self._take_commands(inbox.holders) if inbox.holders else []
        except StoreError as error:
            logger.debug("%s", error)  # The senders report it.
            await asyncio.sleep(RETRY_SECONDS)
            return []

    async def _obey(self, inbox: _Inbox, command_id: str, session_id: str, command: bytes) -> None:
        try:
            holder = inbox.holders.get(session_id)
            reply = OBEYED + await holder.obey(command) if holder else b""
            await self._write_reply(command_id, reply)
        except Exception:
            logger.exception("A command to session %r got no reply.", session_id)

    async def _finish_commands(self) -> None:
        if inbox := self._inboxes.get(loop := asyncio.get_running_loop()):
            inbox.holders.clear()
            inbox.pause.end()
        if serving := [task for task in list(self._serving) if task.get_loop() is loop]:
            await asyncio.wait(serving, timeout=LAST_REPLY_SECONDS)

    # What each database does in its own way.

    @abstractmethod
    async def _close(self) -> None: ...

    @abstractmethod
    async def _create(self, info: SessionInfo) -> None: ...

    @abstractmethod
    async def _claim(self, session_id: str) -> SessionInfo: ...

    @abstractmethod
    async def _release(self, session_id: str) -> None: ...

    @abstractmethod
    async def _mark_listening(self, session_id: str) -> bool:
        """Whether the claim is ours. The mark ends with it."""

    @abstractmethod
    async def _listener(self, session_id: str) -> str | None:
        """The name of the process that holds the session, if it listens."""

    @abstractmethod
    async def _post(self, command_id: str, listener: str, session_id: str, command: bytes) -> None: ...

    @abstractmethod
    async def _wait_for_commands(self) -> None:
        """Returning early does no harm."""

    @abstractmethod
    async def _take_commands(self, session_ids: Container[str]) -> Sequence[tuple[str, str, bytes]]:
        """Each command's id, session and text. Those for other sessions of ours may be among them."""

    @abstractmethod
    async def _withdraw(self, command_id: str) -> bool:
        """Whether it had not been taken."""

    @abstractmethod
    async def _write_reply(self, command_id: str, reply: bytes) -> None:
        """Does nothing if the command was erased."""

    @abstractmethod
    async def _read_reply(self, command_id: str) -> bytes | None: ...

    @abstractmethod
    async def _erase_command(self, command_id: str) -> None: ...
