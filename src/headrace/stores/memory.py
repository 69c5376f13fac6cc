"""Sessions that last as long as this object."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence

import msgspec

from ..core.store import Entry, SessionInfo, Store, busy, not_claimed, not_found, taken


class _Session(msgspec.Struct):
    info: SessionInfo
    claimed: bool = True
    events: list[Entry] = []
    history: list[bytes] = []


class MemoryStore(Store):
    def __init__(self) -> None:
        self._sessions: dict[str, _Session] = {}

    def _get(self, session_id: str) -> _Session:
        if session_id not in self._sessions:
            raise not_found(session_id)
        return self._sessions[session_id]

    def _unclaimed(self, session_id: str) -> _Session:
        if (session := self._get(session_id)).claimed:
            raise busy(session_id)
        return session

    async def create(self, info: SessionInfo) -> None:
        if info.session_id in self._sessions:
            raise taken(info.session_id)
        self._sessions[info.session_id] = _Session(info)

    async def claim(self, session_id: str) -> SessionInfo:
        session = self._unclaimed(session_id)
        session.claimed = True
        return session.info

    async def release(self, session_id: str) -> None:
        self._get(session_id).claimed = False

    async def is_claimed(self, session_id: str) -> bool:
        return self._get(session_id).claimed

    async def append(self, info: SessionInfo, events: Sequence[Entry], history: Sequence[bytes]) -> None:
        if not (session := self._get(info.session_id)).claimed:
            raise not_claimed(info.session_id)
        session.info = info
        session.events += events
        session.history += history

    async def events(self, session_id: str, after: int, limit: int) -> list[Entry]:
        events = self._get(session_id).events
        start = bisect_right(events, after, key=lambda entry: entry.cursor)
        return events[start : start + limit]

    async def history(self, session_id: str) -> list[bytes]:
        return list(self._get(session_id).history)

    async def info(self, session_id: str) -> SessionInfo:
        return self._get(session_id).info

    async def sessions(
        self, *, cwd: str | None = None, user: str | None = None, limit: int | None = None
    ) -> list[SessionInfo]:
        infos = (session.info for session in self._sessions.values())
        matching = (info for info in infos if cwd in (None, info.cwd) and user in (None, info.user))
        return sorted(matching, key=lambda info: info.modified, reverse=True)[:limit]

    async def delete(self, session_id: str) -> None:
        self._unclaimed(session_id)
        del self._sessions[session_id]
