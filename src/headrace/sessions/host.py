"""The sessions that one process has open in a store, their viewers, and the way to all the others."""

from __future__ import annotations

import asyncio
import logging
from contextlib import suppress
from weakref import WeakValueDictionary

import msgspec

from .. import exceptions
from ..core.store import SessionInfo, Store, busy
from ..exceptions import HeadraceError, SessionBusy, StoreError
from . import unattended
from .commands import Command, Delete, Respond, Result
from .driver import Driver
from .events import SessionEvent
from .feed import Feed
from .live import Deliver, LiveSession
from .recorder import Recorder

# A holder that cannot be reached may be letting go, or only storing an answer.
HANDOVER_PAUSES = (0.01, 0.02, 0.02, 0.05, 0.1, 0.2, 0.4)


class _Reply(msgspec.Struct, omit_defaults=True):
    result: Result = {}
    error: tuple[str, str] | None = None


class _Holder(msgspec.Struct):
    """A live session, as the store sees it."""

    host: Host
    live: LiveSession

    async def obey(self, command: bytes) -> bytes:
        try:
            reply = _Reply(await self.host.do_for_another(self.live, _decode_command(command)))
        except HeadraceError as error:
            reply = _Reply(error=(type(error).__name__, str(error)))
        except Exception:
            logging.getLogger("headrace").exception("A command from another process failed")
            reply = _Reply(error=(StoreError.__name__, "The process that holds the session failed."))
        return msgspec.json.encode(reply)

    def claim_lost(self) -> None:
        self.live.driver.recorder.failure = busy(self.live.session_id)
        self.live.driver.nudge()


_decode_command = msgspec.json.Decoder(Command).decode


def _identity(info: SessionInfo) -> tuple[str, float]:
    """An id can be used again after a deletion, so the time of creation is part of it."""
    return info.session_id, info.created


class Host:
    """Other processes can only answer its sessions' questions. A server's hub lets them do more."""

    listens_at_once = False

    def __init__(self, store: Store) -> None:
        self.store = store
        self.sessions: dict[str, LiveSession] = {}
        self.feeds: WeakValueDictionary[tuple[str, float], Feed] = WeakValueDictionary()

    def add(self, driver: Driver, deliver: Deliver) -> LiveSession:
        live = self.sessions[driver.session_id] = LiveSession(self, driver, deliver)
        live.task.add_done_callback(lambda _: self._forget(live))
        return live

    def _forget(self, live: LiveSession) -> None:
        if self.sessions.get(live.session_id) is live:
            del self.sessions[live.session_id]
        if feed := self.feeds.get(_identity(live.driver.recorder.info)):
            feed.wake()

    def open(self, session_id: str) -> LiveSession | None:
        live = self.sessions.get(session_id)
        return live if live and not live.driver.closing else None

    async def info(self, session_id: str) -> SessionInfo:
        """Only its holder writes to a session, so the store need not be asked about one that is open here."""
        live = self.open(session_id)
        return live.driver.recorder.stored if live else await self.store.info(session_id)

    async def unload(self, session_id: str) -> None:
        if live := self.sessions.get(session_id):
            await live.close()

    # Commands.

    async def route(self, session_id: str, command: Command) -> Result:
        """Returns once it is done, by whichever process holds the session, or here if none does."""
        for pause in HANDOVER_PAUSES:
            with suppress(SessionBusy):
                return await self.do_here(session_id, command)
            if sent := await self.store.tell_holder(session_id, msgspec.json.encode(command)):
                if not (reply := msgspec.json.decode(sent, type=_Reply)).error:
                    return reply.result
                if (kind := getattr(exceptions, reply.error[0], StoreError)) is not SessionBusy:
                    raise kind(reply.error[1])
            await asyncio.sleep(pause)
        raise busy(session_id)

    async def do_here(self, session_id: str, command: Command) -> Result:
        """Raises `SessionBusy` if another process has the session."""
        if not isinstance(command, Delete) and (live := self.open(session_id)):
            return await live.obey(command)
        await self.unload(session_id)
        if isinstance(command, Respond):
            await unattended.answer(self.store, session_id, command)
        elif isinstance(command, Delete):
            await self.store.delete(session_id)
        return {}

    async def listen(self, live: LiveSession) -> None:
        with suppress(StoreError):  # The next write reports it.
            await self.store.listen(live.session_id, _Holder(self, live))

    async def do_for_another(self, live: LiveSession, command: Command) -> Result:
        if live.driver.closing or not isinstance(command, Respond):
            raise busy(live.session_id)
        return await live.obey(command)

    # Viewers.

    def live(self, info: SessionInfo) -> LiveSession | None:
        live = self.sessions.get(info.session_id)
        return live if live and _identity(live.driver.recorder.info) == _identity(info) else None

    def feed(self, info: SessionInfo) -> Feed:
        feed = self.feeds.setdefault(_identity(info), Feed(self, info))
        live = self.live(info)
        feed.skip_to(live.driver.recorder.published_cursor if live else info.cursor)
        return feed

    def publish(self, recorder: Recorder) -> list[SessionEvent]:
        after, events = recorder.published_cursor, recorder.publish()
        if events and self.feeds and (feed := self.feeds.get(_identity(recorder.info))):
            feed.take(after, events)
        return events

    async def notice_silence(self, info: SessionInfo) -> None:
        """Viewers wait on a session that is not open here, and the store has nothing new."""
