"""The contract for a store. `headrace.testing.StoreConformance` checks an implementation against it."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Sequence
from datetime import UTC, datetime
from typing import Any, Literal, Protocol, Self, TypeAlias, TypeVar

from ..exceptions import SessionBusy, SessionNotFound, StoreError
from ..messages.record import Record
from .tasks import join

T = TypeVar("T")

SessionStatus: TypeAlias = Literal["idle", "running", "waiting"]

# A page of events ends with the entry that takes it past this size.
PAGE_BYTES = 2**20


class Access(Record, frozen=True):
    """What a session was kept from, so that resuming it does not quietly allow more."""

    builtin_tools: list[str] = []
    disallowed_tools: list[str] = []
    allowed_tools: list[str] = []
    permission_mode: str | None = None
    guards: list[str] = []
    """What kinds of capability hid text or judged calls. Being code, they cannot be stored."""
    adopted: bool = False
    """A server has it now, but it began elsewhere, so its limits go on holding."""
    sandbox: dict[str, Any] | None = None


class SessionInfo(Record, frozen=True):
    session_id: str
    cwd: str
    created: float
    modified: float
    """When it last worked on a prompt. Opening, viewing and closing do not count."""
    summary: str | None = None
    user: str | None = None
    """Whom it belongs to, on a server."""
    cursor: int = 0
    """The cursor of the latest stored event."""
    idle_cursor: int = 0
    """Every prompt before this cursor has had its outcome."""
    closed: bool = True
    """False while it is open, and so also after a crash."""
    mark: str | None = None
    """How far a durable run has published. Such a run claims its session only while it writes."""
    status: SessionStatus = "idle"
    """`running` while a prompt has a step to take, even if nobody takes it. `waiting` needs an answer."""
    questions: dict[str, int] = {}
    """For each question that can be answered, by its id: the cursor of the event that asked it."""
    host: str | None = None
    """Names the agent of the server that runs it. Only a server with that agent continues it unasked."""
    access: Access | None = None
    chat_id: str | None = None
    """What its user calls it, if another user had that id first."""
    metadata: dict[str, Any] = {}
    """The app's own."""

    @property
    def under_way(self) -> bool:
        return self.idle_cursor < self.cursor

    @property
    def in_durable_run(self) -> bool:
        return bool(self.mark) and self.closed and self.under_way

    @property
    def start_time(self) -> datetime:
        return datetime.fromtimestamp(self.created, UTC)

    @property
    def modified_time(self) -> datetime:
        return datetime.fromtimestamp(self.modified, UTC)


class SessionQuery(Record, frozen=True, kw_only=True):
    """A session must meet every condition that is given."""

    user: str | None = None
    ownerless: bool = False
    """Only sessions without a user."""
    cwd: str | None = None
    status: SessionStatus | None = None
    asking: bool = False
    """Only sessions that have `questions`."""
    unclaimed: bool = False
    text: str | None = None
    """A part of the summary, in any letter case."""
    since: float | None = None
    """Modified at this time or later."""
    before: tuple[float, str] | None = None
    """Below this `(modified, session_id)`. The last session of one page gives the next page."""
    limit: int | None = None

    def matches(self, info: SessionInfo) -> bool:
        """Whether it meets the conditions other than `unclaimed`."""
        return (
            self.user in (None, info.user)
            and not (self.ownerless and info.user is not None)
            and self.cwd in (None, info.cwd)
            and self.status in (None, info.status)
            and (not self.asking or bool(info.questions))
            and (not self.text or self.text.casefold() in (info.summary or "").casefold())
            and (self.since is None or info.modified >= self.since)
            and (self.before is None or (info.modified, info.session_id) < self.before)
        )


class Holder(Protocol):
    """Whoever has claimed a session, as the store sees them."""

    async def obey(self, command: bytes) -> bytes:
        """Carry out a command from another process, and return the reply. It does not raise."""

    def claim_lost(self) -> None:
        """The claim has lapsed, so another process may have the session now."""


class Entry(Record, frozen=True):
    """One event, or a run of deltas that ends at `cursor`. A store does not look inside."""

    cursor: int
    data: bytes


class Store(ABC):
    """Keeps two sequences for each session: the events, read by cursor, and the history.

    Only the holder of a session's claim appends to it. Anyone may read. Every failure is a `StoreError`.
    """

    write_delay: float = 1.0
    """Seconds that deltas may wait to be written together. Any other event is written before it is shown."""
    poll_interval: float = 0.05
    for_many_workers = False
    """Whether other workers are likely to be there, to take over at once from one that stops."""

    async def __aenter__(self) -> Self:
        """Users may overlap. The last to leave closes files and connections."""
        return self

    async def __aexit__(self, *_: object) -> None:  # noqa: B027
        pass

    @abstractmethod
    async def create(self, info: SessionInfo) -> None:
        """Add a session and claim it. Fails if the id is taken."""

    @abstractmethod
    async def claim(self, session_id: str) -> SessionInfo:
        """Become the session's one writer, or raise `SessionBusy`. A claim dies with its process."""

    @abstractmethod
    async def release(self, session_id: str) -> None:
        """Give the claim back. If that fails, the store raises, and goes on trying while it is open."""

    @abstractmethod
    async def is_claimed(self, session_id: str) -> bool: ...

    @abstractmethod
    async def append(self, info: SessionInfo, events: Sequence[Entry], history: Sequence[bytes]) -> None:
        """Write all of it or none. Once this returns, it survives the death of the process."""

    @abstractmethod
    async def events(self, session_id: str, after: int, limit: int) -> list[Entry]:
        """The first entries whose cursor is above `after`. It may stop early, past `PAGE_BYTES`."""

    @abstractmethod
    async def history(self, session_id: str) -> list[bytes]: ...

    @abstractmethod
    async def info(self, session_id: str) -> SessionInfo:
        """Raises `SessionNotFound`, as `claim` and `delete` do."""

    @abstractmethod
    async def sessions(
        self, *, cwd: str | None = None, user: str | None = None, limit: int | None = None
    ) -> list[SessionInfo]:
        """The most recently modified first."""

    @abstractmethod
    async def delete(self, session_id: str) -> None:
        """Raises `SessionBusy` if it is claimed."""

    # A store works without overriding the rest.

    async def find(self, query: SessionQuery) -> list[SessionInfo]:
        """The sessions that match, by falling `(modified, session_id)`."""
        found = [info for info in await self.sessions(cwd=query.cwd, user=query.user) if query.matches(info)]
        if query.unclaimed:
            found = [info for info in found if not await self.is_claimed(info.session_id)]
        return sorted(found, key=lambda info: (info.modified, info.session_id), reverse=True)[: query.limit]

    async def listen(self, session_id: str, holder: Holder) -> None:  # noqa: B027
        """Pass other processes' commands for a claimed session to `holder`, until it is released."""

    async def tell_holder(self, session_id: str, command: bytes) -> bytes | None:
        """The holder's reply, or None if the command reached nobody and never will.

        Raises `HolderSilent` if it may have arrived, but no reply came.
        """
        return None

    async def reclaim_space(self) -> None:  # noqa: B027
        """Give the room that deleted sessions took back to the system."""

    async def wait(self, session_id: str, after: int) -> None:
        """Return when there may be entries above `after`. Returning early does no harm."""
        info = await self.info(session_id)
        lively = not info.closed or (info.under_way and info.status != "waiting")
        await asyncio.sleep(self.poll_interval * (1 if lively else 10))


async def released_if_cancelled(store: Store, session_id: str, claiming: Awaitable[T]) -> T:
    """A caller who is cancelled would never learn that it had the claim."""
    try:
        await join([task := asyncio.ensure_future(claiming)])
    except asyncio.CancelledError:
        if not (task.cancelled() or task.exception()):
            await join([asyncio.create_task(store.release(session_id))])
        raise
    return task.result()


def not_found(session_id: str) -> SessionNotFound:
    return SessionNotFound(f"There is no session {session_id!r}. `headrace sessions list` shows them all.")


def busy(session_id: str) -> SessionBusy:
    return SessionBusy(f"The session {session_id!r} is open elsewhere. Close it there first, or fork it.")


def taken(session_id: str) -> StoreError:
    return StoreError(f"A session {session_id!r} exists already. Resume it, or choose another id.")


def not_claimed(session_id: str) -> SessionBusy:
    return SessionBusy(f"This process no longer holds the session {session_id!r}.")
