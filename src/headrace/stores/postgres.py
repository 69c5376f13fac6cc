"""Sessions in PostgreSQL, for many processes."""

from __future__ import annotations

import asyncio
import zlib
from collections import deque
from collections.abc import Container, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

import msgspec

from ..core.store import Entry, SessionInfo, SessionQuery, busy, not_found, taken
from ..core.tasks import join
from ..exceptions import UserError
from . import postgres_sql as sql
from .indexed import decode_info
from .postgres_connections import Connections
from .remote import Append, RemoteStore, Unreachable, patiently
from .shared import COMMAND_SECONDS
from .sql import Conditions

WAIT_SECONDS = 10
GROUP_BYTES = 8 * 2**20
# The name of a lock. No session has this id, as PostgreSQL's text cannot hold it.
LARGE_APPEND = "\0"
LARGE_BYTES = 2**20


class PostgresStore(RemoteStore):
    """A claim is our name in the session's row. It counts while we keep the advisory lock on that name."""

    def __init__(self, url: str, *, schema: str | None = None, lease: float = 10) -> None:
        """The schema is `headrace`, unless this or the URL's `?schema=` names another.

        For `lease` seconds a process that has stalled or been cut off keeps its sessions.
        """
        super().__init__(lease)
        server, _, query = url.partition("?")
        options = dict(parse_qsl(query))
        named = options.pop("schema", "headrace")
        if len((schema := schema or named).encode()) > 63:
            raise UserError("The name of a PostgreSQL schema can have at most 63 bytes.")
        url = f"{server}?{urlencode(options, quote_via=quote)}"
        self._db = Connections(url, schema, lease, lambda: self._name)
        self._appends: deque[tuple[Append, asyncio.Future[bool]]] = deque()
        self._writer: asyncio.Task[None] | None = None

    @property
    def _name(self) -> int:
        return int(self.holder)

    async def _disconnect(self) -> None:
        await join([self._writer] if self._writer else [])
        if not self._users:
            await self._db.close()

    async def _infos(self, statement: str, *values: object) -> list[SessionInfo]:
        rows = await self._db.fetch(statement, *values)
        async with self._db.reporting():
            return [decode_info(info) for (info,) in rows]

    async def _wait_unless(self, topic: str, statement: str, *values: object) -> None:
        news = self._db.news_of(topic)
        if not await self._db.fetch(statement, *values):
            with suppress(TimeoutError):
                async with asyncio.timeout(WAIT_SECONDS):
                    await news.wait()

    # Claims.

    async def _insert(self, info: SessionInfo, serial: int) -> None:
        if not await self._db.fetch(
            sql.CREATE, info.session_id, self._name, serial, info.user, *_columns(info)
        ):
            raise taken(info.session_id)

    async def _take_claim(self, session_id: str, serial: int) -> SessionInfo:
        await self._db.let_holders_come_back()
        if not (claimed := await self._infos(sql.CLAIM, session_id, self._name, serial)):
            await self.info(session_id)
            raise busy(session_id)
        return claimed[0]

    async def _drop_claim(self, session_id: str, serial: int) -> None:
        await self._db.fetch(sql.RELEASE, session_id, self._name, serial)

    async def _renew(self, session_ids: list[str]) -> Container[str]:
        held = {session_id for (session_id,) in await self._db.fetch(sql.HELD, self._name)}
        for session_id in held - self._claims.keys():
            if not self._lock(session_id).locked():  # The claim arrived after we had given it up.
                self._give_back_later(session_id)
        return held

    async def is_claimed(self, session_id: str) -> bool:
        return bool(await self._db.fetch(sql.IS_CLAIMED, session_id))

    # Contents.

    async def _write(self, append: Append) -> bool:
        written: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        if _size(append) > LARGE_BYTES:
            # In the queue it would hold up every run. One at a time leaves connections free for the rest.
            async with self._lock(LARGE_APPEND):
                await self._write_group([(append, written)])
        else:
            self._appends.append((append, written))
            if not self._writer or self._writer.done():
                self._writer = asyncio.create_task(self._write_groups())
        id, serial = append.info.session_id, append.serial
        return await written or bool(await self._db.fetch(sql.WAS_WRITTEN, id, self._name, serial))

    async def _write_groups(self) -> None:
        """Commits that notify take turns, so one of them takes all the appends that are waiting."""
        while self._appends:
            group, size = [], 0
            while self._appends and size < GROUP_BYTES:
                append, written = self._appends.popleft()
                if not written.cancelled():
                    group.append((append, written))
                    size += _size(append)
            if group:
                await self._write_group(group)

    async def _write_group(self, group: list[tuple[Append, asyncio.Future[bool]]]) -> None:
        try:
            arrays = _arrays([append for append, _ in group])
            ids = {row[0] for row in await self._db.fetch(sql.APPEND, self._name, self._db.channel, *arrays)}
        except Exception as error:
            if len(group) > 1 and not isinstance(error, Unreachable):
                for one in group:  # The fault may be one session's.
                    await self._write_group([one])
            for _, written in group:
                if not written.done():
                    written.set_exception(error)
        else:
            for append, written in group:
                if not written.done():
                    written.set_result(append.info.session_id in ids)

    async def events(self, session_id: str, after: int, limit: int) -> list[Entry]:
        return [Entry(*row) for row in await self._db.fetch(sql.EVENTS, session_id, after, limit)]

    async def wait(self, session_id: str, after: int) -> None:
        await self._wait_unless(_topic(session_id), sql.HAS_EVENTS, session_id, after)

    async def history(self, session_id: str) -> list[bytes]:
        return [data for (data,) in await self._db.fetch(sql.HISTORY, session_id)]

    async def info(self, session_id: str) -> SessionInfo:
        if "\0" in session_id or not (found := await self._infos(sql.INFO, session_id)):
            raise not_found(session_id)
        return found[0]

    async def find(self, query: SessionQuery) -> list[SessionInfo]:
        where = Conditions(query, "$")
        if query.unclaimed:
            where.add(sql.UNCLAIMED)
        if query.text:
            where.add("position({} IN folded_summary) > 0", _folded(query.text))
        order = f"ORDER BY modified DESC, id DESC LIMIT {where.parameter(query.limit)}"
        return await self._infos(f"SELECT info FROM sessions WHERE {where} {order}", *where.values)

    async def delete(self, session_id: str) -> None:
        await self._db.let_holders_come_back()
        if not await self._db.fetch(sql.DELETE, session_id, self._db.channel, _topic(session_id)):
            await self.info(session_id)
            raise busy(session_id)

    async def reclaim_space(self) -> None:
        """Only a full vacuum shrinks the files, but it would hold up every run until it is done."""
        full = "" if await self._db.fetch(sql.IN_USE) else "FULL"
        await self._db.run_slowly(f"VACUUM {full} sessions, events, history, commands")

    # Commands.

    async def _mark_listening(self, session_id: str) -> bool:
        return bool(await patiently(lambda: self._db.fetch(sql.MARK_LISTENING, session_id, self._name)))

    async def _listener(self, session_id: str) -> str | None:
        rows = await self._db.fetch(sql.LISTENER, session_id)
        return str(rows[0][0]) if rows else None

    async def _post(self, command_id: str, listener: str, session_id: str, command: bytes) -> None:
        row = command_id, int(listener), session_id, COMMAND_SECONDS, command
        await self._db.fetch(sql.POST, *row, self._db.channel, listener)

    async def _wait_for_commands(self) -> None:
        await self._wait_unless(self.holder, sql.HAS_COMMANDS, self._name)

    async def _take_commands(self, session_ids: Container[str]) -> Sequence[tuple[str, str, bytes]]:
        return await self._db.fetch(sql.TAKE, self._name)

    async def _withdraw(self, command_id: str) -> bool:
        return bool(await self._db.fetch(sql.WITHDRAW, command_id))

    async def _write_reply(self, command_id: str, reply: bytes) -> None:
        await patiently(lambda: self._db.fetch(sql.WRITE_REPLY, command_id, reply))

    async def _read_reply(self, command_id: str) -> bytes | None:
        rows = await patiently(lambda: self._db.fetch(sql.READ_REPLY, command_id))
        return rows[0][0] if rows else None

    async def _erase_command(self, command_id: str) -> None:
        await self._db.fetch(sql.ERASE, command_id)


def _topic(session_id: str) -> str:
    """Any role may listen to notifications, so they carry no id. A collision only wakes a viewer early."""
    return f"{zlib.crc32(session_id.encode()):x}"


def _folded(text: str) -> bytes:
    return text.casefold().encode(errors="replace")


def _columns(info: SessionInfo) -> tuple[object, ...]:
    summary = _folded(info.summary or "")
    return info.cwd, info.modified, info.status, bool(info.questions), summary, msgspec.json.encode(info)


def _size(append: Append) -> int:
    return sum(len(entry.data) for entry in append.events) + sum(map(len, append.history))


def _arrays(appends: list[Append]) -> list[list[Any]]:
    sessions, events, history = list[Any](), list[Any](), list[Any]()
    for append in appends:
        id = append.info.session_id
        sessions.append((id, _topic(id), append.serial, append.previous, *_columns(append.info)))
        events += [(id, entry.cursor, entry.data) for entry in append.events]
        history += [(id, record) for record in append.history]
    tables = (sessions, 10), (events, 3), (history, 2)
    return [[row[column] for row in rows] for rows, width in tables for column in range(width)]
