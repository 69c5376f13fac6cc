"""The sessions that this worker runs. They belong to it, and not to any connection."""

from __future__ import annotations

import asyncio
import dataclasses
import time
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from ..core.capability import using
from ..core.store import SessionInfo, SessionQuery, busy
from ..core.tasks import join
from ..exceptions import HeadraceError, NotWaiting, QueueFull, SessionBusy, StoreError, UserError
from ..faces.options import listed
from ..messages import BinaryContent, UserContent
from ..messages import payloads as p
from ..sessions import unattended
from ..sessions.commands import Abort, Command, Delete, Respond, Result, Send, Withdraw
from ..sessions.driver import Driver, Ticket
from ..sessions.engines import tell_durable_run
from ..sessions.events import SessionEvent
from ..sessions.host import Host
from ..sessions.ledger import not_waiting
from ..sessions.live import LiveSession
from ..sessions.stored import current_info
from ..stores import MemoryStore
from .agents import Agents, ServedAgent
from .refusals import Refusal, failure, logger, shutting_down

T = TypeVar("T")

QUEUED_BODIES = 4
# A session that only waits is put away after this many seconds, so that a quick answer finds it loaded.
LINGER = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """For one worker. Times are in seconds."""

    max_runs: int = 1000
    """Also the most sessions that stay loaded."""
    max_runs_per_user: int = 50
    """It does not apply to `OWNER`."""
    max_body_bytes: int = 16 * 2**20
    idle_timeout: float = 600
    approval_timeout: float | None = None
    heartbeat: float = 15
    shutdown_grace: float = 5
    """How long runs may go on once the server is told to stop."""


class Hub(Host):
    listens_at_once = True

    def __init__(self, agents: Agents, limits: Limits) -> None:
        super().__init__(agents.store)
        self.agents = agents
        self.limits = limits
        self.closing = self.closed = False
        self._opening = 0
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._work: set[asyncio.Task[Any]] = set()

    async def start(self) -> None:
        self.closing = self.closed = False
        async with self.store:
            await self.store.find(SessionQuery(limit=1))  # A store that does not work shows at start-up.
            await self.store.__aenter__()

    async def close(self) -> None:
        """Leave every session for the next server. Viewers get all that was stored, and then the end."""
        deadline = time.monotonic() + self.limits.shutdown_grace
        while self.sessions or self._work:
            handing_on = [self._hand_on(live, deadline) for live in self.sessions.values()]
            await asyncio.gather(join(list(self._work)), *handing_on, return_exceptions=True)
        self.closed = True
        for feed in self.feeds.values():
            feed.wake()
        await self.store.__aexit__()

    async def _hand_on(self, live: LiveSession, deadline: float) -> None:
        """Another worker can ask the model again at once, but a tool that is cut short is lost."""
        at_once = self.store.for_many_workers
        while time.monotonic() < deadline and (live.driver.runs_a_tool if at_once else _works(live.driver)):
            await asyncio.sleep(0.02)
        async with self._lock(live.session_id):
            await live.close(suspend=not isinstance(self.store, MemoryStore))

    def has_closed(self) -> bool:
        return self.closed

    def in_background(self, work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
        """A caller who leaves does not leave it half done."""
        task = asyncio.create_task(work)
        self._work.add(task)
        task.add_done_callback(self._work.discard)
        return asyncio.shield(task)

    # Commands.

    async def create(self, user: str | None, chat_id: str | None = None, **options: Any) -> str:
        served = await self.agents.for_user(user)
        return (await self.in_background(self._load(served, chat_id=chat_id, **options))).session_id

    async def do(self, info: SessionInfo, command: Command) -> Result:
        """Returns once it is done, by whichever worker holds the session."""
        # The caller was let in before their request had all arrived.
        if (info := await current_info(self.store, info)).in_durable_run:
            served = await self.agents.for_user(info.user)
            capabilities = listed(served.options.capabilities)
            return await self.in_background(
                tell_durable_run(self.store, info, command, capabilities, served.builtin_approver)
            )
        if self.closing and isinstance(command, Send):
            raise shutting_down()
        return await self.route(info.session_id, command)

    async def do_here(self, session_id: str, command: Command) -> Result:
        return await self.in_background(self._do_locked(session_id, command))

    async def _do_locked(self, id: str, command: Command) -> Result:
        async with self._lock(id):
            if live := self.open(id):
                return await self._obey(live, command)
            await self.unload(id)  # It may be closing.
            if await self.store.is_claimed(id):
                raise busy(id)
            return await self._do_unloaded(await self.store.info(id), command)

    async def do_for_another(self, live: LiveSession, command: Command) -> Result:
        async with self._lock(live.session_id):
            if live.driver.closing:
                raise busy(live.session_id)
            return await self._obey(live, command)

    async def _do_unloaded(self, info: SessionInfo, command: Command) -> Result:
        """The agent is loaded only if there is a step for it to take."""
        id, pending = info.session_id, info.status != "idle"
        match command:
            case Delete():
                return await super().do_here(id, command)
            case Respond(answer):
                if answer.request_id not in info.questions:
                    raise not_waiting(answer.request_id)
                await unattended.answer(self.store, id, command)
                self.in_background(self._go_on_after_answer(info))
                return {}
            case Abort() if not pending:
                return {}
            case Withdraw() if not pending:
                raise NotWaiting("No prompt of this session is waiting.")
        served = await self.agents.for_user(info.user)
        if pending and not served.has_run(info):
            if isinstance(command, Abort):
                await unattended.give_up(self.store, id, "aborted", p.AbortData("user_initiated"))
                return {}
            if info.host or info.status == "waiting":
                raise Refusal(
                    409, "Another program has left a prompt of this session unfinished. Stop it first."
                )
        return await self._obey(await self._resume(served, info), command)

    async def _obey(self, live: LiveSession, command: Command) -> Result:
        live.used = time.monotonic()
        if isinstance(command, Delete):
            return await super().do_here(live.session_id, command)
        if isinstance(command, Send):
            _check_files(live.driver, command)
            self._check_room_for(live.driver, command)
        return await live.obey(command)

    def _check_room_for(self, driver: Driver, command: Send) -> None:
        user, most = driver.config.user, self.limits.max_runs_per_user
        if user is not None and not driver.busy:
            drivers = (each.driver for each in self.sessions.values())
            if sum(each.config.user == user and _works(each) for each in drivers) >= most:
                raise QueueFull(f"You have {most} runs going, which is the limit. Wait for one, or stop it.")
        prompts = [each.prompt.content for each in (driver.ledger.active | driver.ledger.waiting).values()]
        if sum(map(_size, [*prompts, command.content])) > QUEUED_BODIES * self.limits.max_body_bytes:
            raise QueueFull("Too much is waiting in this session's queue.")

    # Loading and unloading.

    def _lock(self, session_id: str) -> asyncio.Lock:
        return self._locks.setdefault(session_id, asyncio.Lock())

    async def _resume(self, served: ServedAgent, info: SessionInfo) -> LiveSession:
        own = served.has_run(info)
        host = info.host if own and info.status != "idle" else None
        return await self._load(served, host=host, resume=info.session_id, continue_pending_work=own)

    async def _load(self, served: ServedAgent, **options: Any) -> LiveSession:
        if self.closing:
            raise shutting_down()
        while len(self.sessions) + self._opening >= self.limits.max_runs:
            resting = [e for id, e in self.sessions.items() if not (_works(e.driver) or id in self._locks)]
            if not resting:
                raise QueueFull(f"The server has {self.limits.max_runs} runs going, which is its limit.")
            await self._unload_if_resting(min(resting, key=lambda live: live.used))
        self._opening += 1
        try:
            driver = await served.open(self.store, **options)
        except StoreError:
            raise
        except HeadraceError as error:  # It is about the agent, which callers are not told of.
            raise failure(error) from None
        finally:
            self._opening -= 1
        return self.add(driver, partial(_log_failures, driver.session_id))

    async def _unload_if_resting(self, live: LiveSession) -> None:
        async with self._lock(live.session_id):
            if live.driver.closing or not _works(live.driver):
                await live.close()

    def put_away_what_rests(self) -> None:
        for id, live in self.sessions.items():
            only_waits = live.driver.only_waits and not live.driver.holds_resources
            patience = LINGER if only_waits else self.limits.idle_timeout
            if _works(live.driver):
                live.used = time.monotonic()
            elif time.monotonic() - live.used > patience and id not in self._locks:
                self.in_background(self._unload_if_resting(live))

    async def _go_on_after_answer(self, info: SessionInfo) -> None:
        if not await self.take_over(info.session_id) and info.host:
            logger.warning(
                "The session %s has its answer, but waits for a server with its agent, %r.",
                info.session_id,
                info.host,
            )

    async def take_over(self, session_id: str) -> bool:
        """Go on with a run that no process is going on with. False if it is not for this server."""
        async with self._lock(session_id):
            try:
                if not self.open(session_id):
                    await self.unload(session_id)
                    if (info := await self.store.info(session_id)).status == "running":
                        if not (served := await self.agents.for_user(info.user)).has_run(info):
                            return False
                        await self._resume(served, info)
            except (SessionBusy, QueueFull):
                pass  # Another worker was quicker, or has more room.
            except Exception as error:
                return Refusal.of(error).status == 503  # That logs it, and a store may soon be back.
        return True

    async def notice_silence(self, info: SessionInfo) -> None:
        """A viewer must not wait for ever on a dead process that no server will stand in for."""
        if (
            info.host
            or info.closed
            or info.status == "waiting"
            or await self.store.is_claimed(info.session_id)
        ):
            return
        with suppress(SessionBusy):
            await self.in_background(unattended.give_up(self.store, info.session_id))


def _works(driver: Driver) -> bool:
    return driver.busy and not driver.only_waits


def _check_files(driver: Driver, command: Send) -> None:
    """Unless a capability chooses the model, what it cannot read is known before the prompt is stored."""
    if isinstance(command.content, str) or using(driver.config.capabilities, "get_model"):
        return
    model = driver.config.resolve_model(driver.config.model)
    for file in command.content:
        if isinstance(file, BinaryContent) and not model.reads(file.media_type):
            raise UserError(f"The model cannot read {file.name or 'a file'}, of type {file.media_type}.")


def _size(content: str | list[UserContent]) -> int:
    items = [content] if isinstance(content, str) else content
    return sum(len(item if isinstance(item, str) else getattr(item, "data", "")) for item in items)


def _log_failures(session_id: str, events: list[SessionEvent], _: object, settled: list[Ticket]) -> None:
    """Users get only the reference."""
    if settled and (error := next((ticket.error for ticket in settled if ticket.error), None)):
        reference = next((e.id for e in events if isinstance(e.data, p.SessionErrorData)), "none")
        logger.error(
            "A prompt of the session %s failed. Reference: %s", session_id, reference, exc_info=error
        )
