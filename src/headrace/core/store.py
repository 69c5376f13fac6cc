"""The contract for a store. `headrace.testing.StoreConformance` checks an implementation against it."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Self

from ..exceptions import SessionBusy, SessionNotFound, StoreError
from ..messages.record import Record


class SessionInfo(Record, frozen=True):
    session_id: str
    cwd: str
    created: float
    modified: float
    summary: str | None = None
    user: str | None = None
    """Whom it belongs to, on a server."""
    cursor: int = 0
    """That of the latest event."""
    idle_cursor: int = 0
    """Every prompt before this cursor has had its outcome."""
    closed: bool = True
    """False while it is open, and so also after a crash."""
    mark: str | None = None
    """How far a durable run has published. Such a run claims its session only while it writes."""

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
    async def release(self, session_id: str) -> None: ...

    @abstractmethod
    async def is_claimed(self, session_id: str) -> bool: ...

    @abstractmethod
    async def append(self, info: SessionInfo, events: Sequence[Entry], history: Sequence[bytes]) -> None:
        """Write all of it or none. Once this returns, it survives the death of the process."""

    @abstractmethod
    async def events(self, session_id: str, after: int, limit: int) -> list[Entry]:
        """The first entries whose cursor is above `after`."""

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

    async def wait(self, session_id: str, after: int) -> None:
        """Return when there may be entries above `after`. Returning early does no harm."""
        info = await self.info(session_id)
        await asyncio.sleep(self.poll_interval * (1 if info.under_way or not info.closed else 10))


def not_found(session_id: str) -> SessionNotFound:
    return SessionNotFound(f"There is no session {session_id!r}. `headrace sessions list` shows them all.")


def busy(session_id: str) -> SessionBusy:
    return SessionBusy(f"The session {session_id!r} is open elsewhere. Close it there first, or fork it.")


def taken(session_id: str) -> StoreError:
    return StoreError(f"A session {session_id!r} exists already. Resume it, or choose another id.")


def not_claimed(session_id: str) -> SessionBusy:
    return SessionBusy(f"This process no longer holds the session {session_id!r}.")
