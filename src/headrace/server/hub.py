"""The sessions that this worker runs. They belong to it, and not to any connection."""

from __future__ import annotations

import asyncio
import dataclasses
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

import msgspec

from ..core.store import SessionInfo, busy, not_found
from ..core.tasks import join, stop
from ..exceptions import SessionBusy, UserError
from ..faces.assemble import assemble
from ..faces.options import AgentOptions
from ..faces.session import Client, Session
from ..stores import open_store
from .approvals import Approvals
from .commands import Answer, Command, Delete, Refusal, Result, Send
from .feed import Feed

if TYPE_CHECKING:
    from ..faces.agent import Agent
    from .relay import Relay

T = TypeVar("T")

HANDOVERS = 10
QUEUED_BODIES = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """For one worker. Times are in seconds."""

    max_runs: int = 1000
    """Also the most sessions that stay loaded."""
    max_runs_per_user: int = 50
    """It does not apply to `OWNER`."""
    max_body_bytes: int = 16 * 2**20
    idle_timeout: float = 600
    approval_timeout: float = 3600
    """A question that nobody answers must not keep its place among the runs for ever."""
    heartbeat: float = 15
    shutdown_grace: float = 5
    """How long runs may go on once the server is told to stop."""


class Hosted(msgspec.Struct):
    session: Session
    user: str | None
    used: float = msgspec.field(default_factory=time.monotonic)
    queued: int = 0
    """The size of the prompts since it was last idle."""


class Hub:
    def __init__(self, agent: Agent[Any, Any] | None, options: dict[str, Any], limits: Limits) -> None:
        chosen = dataclasses.replace(agent.options if agent else AgentOptions(), **options)
        if chosen.session_id or chosen.resume or chosen.continue_conversation or chosen.fork_session:
            raise UserError("A server has many sessions, so it takes no option that names one.")
        assemble(chosen)  # A mistake shows at start-up, and not to the first caller.
        self.store = open_store(chosen.store)
        self._approvals = Approvals(limits.approval_timeout)
        asking = self._approvals.options_for(chosen)
        self.takes_answers = bool(asking)
        self.client = Client(**options | asking | {"store": self.store})
        self.limits = limits
        self.closing = self.closed = False
        self._agent = agent
        self._hosted: dict[str, Hosted] = {}
        self._opening = 0
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._feeds: dict[str, Feed] = {}
        self._work: set[asyncio.Task[Any]] = set()
        self._services: list[asyncio.Task[None]] = []
        self._relay: Relay | None = None

    async def start(self) -> None:
        self.closing = self.closed = False
        await self.client.list_sessions(limit=1)  # A store that does not work shows at start-up.
        if hasattr(self.store, "redis"):
            await self._join_other_workers(self.store)
        await self.client.start()
        self._services.append(asyncio.create_task(self._sweep()))

    async def _join_other_workers(self, store: Any) -> None:
        from .relay import Relay

        self._relay = Relay(store, self._do_for_another)
        await self._relay.subscribe()
        self._services.append(asyncio.create_task(self._relay.listen()))
        store.on_lost = lambda session_id: self._whole(self._drop(session_id))

    async def close(self) -> None:
        """Viewers see how each run ended before their streams end."""
        self.closing = True
        deadline = time.monotonic() + self.limits.shutdown_grace
        while time.monotonic() < deadline and any(each.session.busy for each in self._hosted.values()):
            await asyncio.sleep(0.05)
        await join(list(self._work))
        await asyncio.gather(*map(self._drop, list(self._hosted)), return_exceptions=True)
        await stop(self._services)
        self.closed, self._services = True, []
        await asyncio.gather(*(feed.close() for feed in self._feeds.values()))
        await self.client.stop()

    # For callers.

    async def create(self, user: str | None, session_id: str | None = None) -> str:
        return (await self._whole(self._open(user, session_id=session_id))).session_id

    async def find(self, user: str | None, session_id: str) -> SessionInfo:
        """Another user's session looks like none."""
        if (info := await self.store.info(session_id)).user != user:
            raise not_found(session_id)
        return info

    async def sessions(self, user: str | None, limit: int) -> list[SessionInfo]:
        # To a store, no user means any user.
        found = await self.store.sessions(user=user, limit=limit)
        if any(info.user != user for info in found):
            found = [info for info in await self.store.sessions() if info.user is None]
        return found[:limit]

    async def do(self, info: SessionInfo, command: Command) -> Result:
        """Returns once it is done."""
        if info.in_durable_run:
            raise Refusal(409, "A durable run is driving this session. Answer or stop it through its engine.")
        for _ in range(HANDOVERS):
            try:
                return await self._whole(self._do_here(info, command))
            except SessionBusy:
                if self._relay and (result := await self._relay.forward(info, command)) is not None:
                    return result
            await asyncio.sleep(0.02)  # The holder may be letting go, or only tidying up after a crash.
        raise busy(info.session_id)

    @asynccontextmanager
    async def feed(self, info: SessionInfo) -> AsyncIterator[Feed]:
        feed = self._feeds.get(info.session_id)
        if not feed or feed.ended:
            feed = self._feeds[info.session_id] = Feed(self.client, info, self._recover_if_orphaned)
        feed.viewers += 1
        try:
            if self.closed:
                await feed.close()
            yield feed
        finally:
            feed.viewers -= 1
            if not feed.viewers:
                if self._feeds.get(info.session_id) is feed:
                    del self._feeds[info.session_id]
                await feed.close()

    def _whole(self, work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
        """A caller who leaves does not leave it half done."""
        task = asyncio.create_task(work)
        self._work.add(task)
        task.add_done_callback(self._work.discard)
        return asyncio.shield(task)

    # Commands.

    async def _do_here(self, info: SessionInfo, command: Command) -> Result:
        """Raises `SessionBusy` if another process has the session."""
        session_id = info.session_id
        async with self._lock(session_id):
            session = self._loaded(session_id)
            if not session:
                await self._unload(session_id)  # It may have broken down here.
                if await self.store.is_claimed(session_id):
                    raise busy(session_id)
            match command:
                case Send():
                    return await self._send(
                        session or await self._open(info.user, resume=session_id), command
                    )
                case Delete():
                    await self._unload(session_id)
                    await self.store.delete(session_id)
                    return {}
        if isinstance(command, Answer):
            self._approvals.answer(session_id, command)
        elif session:
            await session.abort()
        return {}

    async def _do_for_another(self, info: SessionInfo, command: Command) -> Result | None:
        with suppress(SessionBusy):
            if self._loaded(info.session_id):
                return await self._whole(self._do_here(info, command))
        return None

    async def _send(self, session: Session, command: Send) -> Result:
        self._refuse_if_closing()
        hosted, most = self._hosted[session.session_id], self.limits.max_runs_per_user
        if hosted.user is not None and not session.busy:
            running = sum(each.user == hosted.user and each.session.busy for each in self._hosted.values())
            if running >= most:
                raise Refusal(
                    429, f"You have {most} runs going, which is the limit. Wait for one, or stop it."
                )
        queued = command.size + (hosted.queued if session.busy else 0)
        if queued > QUEUED_BODIES * self.limits.max_body_bytes:
            raise Refusal(429, "Too much is waiting in this session's queue.")
        hosted.used, hosted.queued = time.monotonic(), queued
        try:
            return {"message_id": await session.send(command.content, mode=command.mode)}
        except UserError as error:
            raise Refusal(429, str(error)) from error  # The queue is full.

    # Loading and unloading.

    def _lock(self, session_id: str) -> asyncio.Lock:
        return self._locks.setdefault(session_id, asyncio.Lock())

    def _loaded(self, session_id: str) -> Session | None:
        hosted = self._hosted.get(session_id)
        return hosted.session if hosted and not hosted.session.closed else None

    def _refuse_if_closing(self) -> None:
        if self.closing:
            raise Refusal(503, "The server is shutting down.")

    async def _open(
        self, user: str | None, *, session_id: str | None = None, resume: str | None = None
    ) -> Session:
        self._refuse_if_closing()
        while len(self._hosted) + self._opening >= self.limits.max_runs:
            if not (idle := self._idle()):
                raise Refusal(429, f"The server has {self.limits.max_runs} runs going, which is its limit.")
            await self._unload_if_idle(min(idle, key=lambda id: self._hosted[id].used))
        self._opening += 1
        try:
            session = await self.client.create_session(
                agent=self._agent,
                store=self.store,
                user=user,
                streaming=True,
                session_id=session_id,
                resume=resume,
            )
        finally:
            self._opening -= 1
        self._hosted[session.session_id] = Hosted(session, user)
        if feed := self._feeds.get(session.session_id):
            await feed.look_again()
        return session

    async def _unload(self, session_id: str) -> None:
        if hosted := self._hosted.pop(session_id, None):
            await hosted.session.disconnect()

    async def _drop(self, session_id: str) -> None:
        async with self._lock(session_id):
            await self._unload(session_id)

    def _idle(self) -> list[str]:
        return [id for id, each in self._hosted.items() if not each.session.busy and id not in self._locks]

    async def _unload_if_idle(self, session_id: str) -> None:
        async with self._lock(session_id):
            if not ((session := self._loaded(session_id)) and session.busy):
                await self._unload(session_id)

    async def _sweep(self) -> None:
        timeout = self.limits.idle_timeout
        while True:
            await asyncio.sleep(timeout / 10)
            now = time.monotonic()
            for session_id, hosted in self._hosted.items():
                if hosted.session.busy:
                    hosted.used = now
                elif now - hosted.used > timeout:
                    self._whole(self._unload_if_idle(session_id))

    async def _recover_if_orphaned(self, session_id: str) -> None:
        if not (await self.store.info(session_id)).closed and not await self.store.is_claimed(session_id):
            await self._whole(self._recover(session_id))

    async def _recover(self, session_id: str) -> None:
        """Resuming closes what a dead owner left open, and says so in the events."""
        async with self._lock(session_id):
            info = await self.store.info(session_id)
            if not (info.closed or self._loaded(session_id)):
                await self._unload(session_id)
                with suppress(SessionBusy, Refusal):  # Another worker was quicker, or this one is full.
                    await self._open(info.user, resume=session_id)
                    await self._unload(session_id)
