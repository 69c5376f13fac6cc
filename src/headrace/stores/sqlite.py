"""The default store. One thread does all its I/O, in the order asked."""

from __future__ import annotations

import asyncio
import os
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial, wraps
from itertools import islice, starmap
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import msgspec

from ..core.store import Entry, SessionInfo, SessionQuery, busy, not_claimed, not_found, taken
from ..core.tasks import join_thread, to_the_end
from ..exceptions import StoreError
from .indexed import decode_info, first_page, index_for
from .shared import COMMAND_SECONDS, RETRY_SECONDS, SharedStore
from .sql import Conditions
from .sqlite_file import SQLiteFile

P = ParamSpec("P")
T = TypeVar("T")

_INDEXES = {"recent:": "recent", "asking:": "asking", "running:": "by_status", "waiting:": "by_status"}


def _in_store_thread(
    method: Callable[Concatenate[SQLiteStore, P], T],
) -> Callable[Concatenate[SQLiteStore, P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def call(self: SQLiteStore, /, *args: P.args, **kwargs: P.kwargs) -> T:
        job = partial(method, self, *args, **kwargs)
        work = self._thread.submit(self._run, job)
        await join_thread(work)  # A thread cannot be cancelled, and its caller must know that it is done.
        try:
            return work.result()
        except (sqlite3.Error, OSError, msgspec.DecodeError) as error:
            raise StoreError(f"The session store {self.path} failed: {error}. {_advice(error)}") from error

    return call


def _advice(error: Exception) -> str:
    name = getattr(error, "sqlite_errorname", "")
    if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")) or isinstance(error, msgspec.DecodeError):
        return "The file is damaged and was left as it is. Restore it, or move it aside to start afresh."
    return "What was stored is safe. See that the disk has room and is writable, or set HEADRACE_HOME."


class _Append(msgspec.Struct):
    info: SessionInfo
    events: Sequence[Entry]
    history: Sequence[bytes]
    error: Exception | None = None


class SQLiteStore(SharedStore):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self.path = Path(path).expanduser().resolve()
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="headrace-store")
        self._opened: SQLiteFile | None = None
        self._claimed: dict[str, int | None] = {}
        self._appends: deque[_Append] = deque()
        self._unerased = False

    @property
    def _file(self) -> SQLiteFile:
        self._opened = self._opened or SQLiteFile(self.path)
        return self._opened

    def _run(self, job: Callable[[], T]) -> T:
        try:
            return job()
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname.startswith("SQLITE_READONLY") and not self._claimed:
                self._close_file()  # SQLite asks whether it may write only when it opens the file.
            raise

    @_in_store_thread
    def _close(self) -> None:
        if not self._users:
            self._close_file()

    def _close_file(self) -> None:
        if self._opened:
            file, self._opened = self._opened, None
            self._claimed.clear()
            file.close()

    def _row(self, session_id: str) -> tuple[int, str | None, bytes]:
        query = "SELECT number, holder, info FROM sessions WHERE id = ?"
        row: tuple[int, str | None, bytes] | None = self._file.db.execute(query, (session_id,)).fetchone()
        if row is None:
            raise not_found(session_id)
        return row

    # Claims.

    def _is_held(self, session_id: str, holder: str | None) -> bool:
        # Our name stays in the row for a while if it could not be taken out.
        return session_id in self._claimed if holder == self._file.token else self._file.is_alive(holder)

    def _unclaimed(self, session_id: str) -> tuple[int, bytes]:
        number, holder, info = self._row(session_id)
        if self._is_held(session_id, holder):
            raise busy(session_id)
        if holder:
            self._void_commands(session_id)
        return number, info

    @_in_store_thread
    def _create(self, info: SessionInfo) -> None:
        query = """INSERT INTO sessions (cwd, modified, status, asking, info, id, user, holder)
                   VALUES (?, ?, ?, ?, ?, ?, ?, ?)"""
        row = *_columns(info), info.session_id, info.user, self._file.hold()
        try:
            self._claimed[info.session_id] = self._file.db.execute(query, row).lastrowid
        except sqlite3.IntegrityError:
            raise taken(info.session_id) from None

    @_in_store_thread
    def _claim(self, session_id: str) -> SessionInfo:
        with self._file.transaction():
            number, stored = self._unclaimed(session_id)
            info = decode_info(stored)
            query = "UPDATE sessions SET holder = ?, listening = 0 WHERE number = ?"
            self._file.db.execute(query, (self._file.hold(), number))
        self._claimed[session_id] = number
        return info

    @_in_store_thread
    def _release(self, session_id: str) -> None:
        self._claimed.pop(session_id, None)
        self._give_back(session_id)

    def _give_back(self, session_id: str) -> None:
        if self._opened and session_id not in self._claimed:
            try:
                query = "UPDATE sessions SET holder = NULL WHERE id = ? AND holder = ?"
                self._opened.db.execute(query, (session_id, self._opened.token))
            except sqlite3.Error:
                # The store may outlive the caller's event loop, so a thread waits for the next try.
                again = threading.Timer(RETRY_SECONDS, self._give_back_later, [session_id])
                again.daemon = True
                again.start()
                raise

    def _give_back_later(self, session_id: str) -> None:
        with suppress(RuntimeError):  # The interpreter is exiting.
            self._thread.submit(self._give_back, session_id)

    @_in_store_thread
    def is_claimed(self, session_id: str) -> bool:
        return self._is_held(session_id, self._row(session_id)[1])

    # Contents.

    async def append(self, info: SessionInfo, events: Sequence[Entry], history: Sequence[bytes]) -> None:
        self._appends.append(append := _Append(info, events, history))
        await self._commit(append)

    @_in_store_thread
    def _commit(self, mine: _Append) -> None:
        """Under load, the appends of many sessions are waiting, and one transaction takes them all."""
        if self._appends:
            group = [self._appends.popleft() for _ in range(len(self._appends))]
            try:
                with self._file.transaction():
                    for append in group:
                        self._write(append)
            except (sqlite3.Error, OSError) as error:
                for append in group:
                    append.error = error
        if mine.error:
            raise mine.error

    def _write(self, append: _Append) -> None:
        db, info = self._file.db, append.info
        number = self._claimed.get(info.session_id)
        query = """UPDATE sessions SET cwd = ?, modified = ?, status = ?, asking = ?, info = ?
                   WHERE number = ? AND holder = ?"""
        if not db.execute(query, (*_columns(info), number, self._file.token)).rowcount:
            append.error = not_claimed(info.session_id)
            return
        if events := [(number, entry.cursor, entry.data) for entry in append.events]:
            db.executemany("INSERT INTO events VALUES (?, ?, ?)", events)
        if history := [(number, data) for data in append.history]:
            db.executemany("INSERT INTO history VALUES (NULL, ?, ?)", history)

    @_in_store_thread
    def events(self, session_id: str, after: int, limit: int) -> list[Entry]:
        query = "SELECT cursor, data FROM events WHERE session = ? AND cursor > ? ORDER BY cursor LIMIT ?"
        with closing(self._file.db.execute(query, (self._row(session_id)[0], after, limit))) as rows:
            return first_page(starmap(Entry, rows))

    @_in_store_thread
    def history(self, session_id: str) -> list[bytes]:
        query = "SELECT data FROM history WHERE session = ? ORDER BY position"
        return [data for (data,) in self._file.db.execute(query, (self._row(session_id)[0],))]

    @_in_store_thread
    def info(self, session_id: str) -> SessionInfo:
        return decode_info(self._row(session_id)[2])

    @_in_store_thread
    def find(self, query: SessionQuery) -> list[SessionInfo]:
        db, where, holders = self._file.db, Conditions(query, "?"), "holder IS NOT NULL"
        if query.unclaimed:
            names = db.execute(f"SELECT DISTINCT holder FROM sessions WHERE {holders}").fetchall()
            dead = [where.parameter(name) for (name,) in names if not self._file.is_alive(name)]
            holders += f" AND holder IN ({', '.join(dead or ['NULL'])})"
        select = "SELECT modified, id, info FROM sessions INDEXED BY"
        statement = f"""{select} {_INDEXES.get(index_for(query), "by_user")} WHERE holder IS NULL AND {where}
                        UNION ALL {select} held WHERE {holders} AND {where}
                        ORDER BY modified DESC, id DESC"""
        with closing(db.execute(statement, where.values)) as rows:
            return list(islice(filter(query.matches, (decode_info(row[2]) for row in rows)), query.limit))

    async def delete(self, session_id: str) -> None:
        await to_the_end(self._delete_and_erase(session_id))

    async def _delete_and_erase(self, session_id: str) -> None:
        """Erasing rewrites the file. As a step of its own, it is done once for deletions that overlap."""
        await self._delete(session_id)
        await self.reclaim_space()

    @_in_store_thread
    def _delete(self, session_id: str) -> None:
        db = self._file.db
        with self._file.transaction():
            number, _ = self._unclaimed(session_id)
            self._void_commands(session_id)
            db.execute("DELETE FROM events WHERE session = ?", (number,))
            db.execute("DELETE FROM history WHERE session = ?", (number,))
            db.execute("DELETE FROM sessions WHERE number = ?", (number,))
        self._unerased = True

    @_in_store_thread
    def reclaim_space(self) -> None:
        if self._unerased or self._file.db.execute("PRAGMA freelist_count").fetchone()[0]:
            self._file.erase_deleted()
            self._unerased = False

    # Commands. The table has only those on their way, so it needs no index.

    @_in_store_thread
    def _change(self, statement: str, *values: object) -> bool:
        return self._file.db.execute(statement, values).rowcount > 0

    @_in_store_thread
    def _mark_listening(self, session_id: str) -> bool:
        query = "UPDATE sessions SET listening = 1 WHERE number = ?"
        return self._file.db.execute(query, (self._claimed.get(session_id),)).rowcount > 0

    @_in_store_thread
    def _listener(self, session_id: str) -> str | None:
        query = "SELECT holder FROM sessions WHERE id = ? AND listening"
        row = self._file.db.execute(query, (session_id,)).fetchone()
        return row[0] if row and self._is_held(session_id, row[0]) else None

    async def _post(self, command_id: str, listener: str, session_id: str, command: bytes) -> None:
        row = command_id, listener, session_id, time.time() + COMMAND_SECONDS, command
        await self._change("INSERT INTO commands VALUES (?, ?, ?, ?, NULL, ?)", *row)

    async def _wait_for_commands(self) -> None:
        await asyncio.sleep(self.poll_interval)

    @_in_store_thread
    def _take_commands(self, session_ids: Container[str]) -> Sequence[tuple[str, str, bytes]]:
        db, ours = self._file.db, "listener = ? AND command IS NOT NULL"
        query = f"SELECT 1 FROM commands WHERE {ours} OR expires < ?"
        if not db.execute(query, (self._file.token, time.time())).fetchall():
            return []
        with self._file.transaction():
            self._sweep_commands()
            rows = db.execute(f"SELECT id, session, command FROM commands WHERE {ours}", (self._file.token,))
            commands = [row for row in rows if row[1] in session_ids]
            db.executemany("UPDATE commands SET command = NULL WHERE id = ?", [row[:1] for row in commands])
        return commands

    async def _withdraw(self, command_id: str) -> bool:
        return await self._change("DELETE FROM commands WHERE id = ? AND command IS NOT NULL", command_id)

    async def _write_reply(self, command_id: str, reply: bytes) -> None:
        await self._change("UPDATE commands SET reply = ? WHERE id = ?", reply, command_id)

    @_in_store_thread
    def _read_reply(self, command_id: str) -> bytes | None:
        row = self._file.db.execute("SELECT reply FROM commands WHERE id = ?", (command_id,)).fetchone()
        return row[0] if row else None

    async def _erase_command(self, command_id: str) -> None:
        await self._change("DELETE FROM commands WHERE id = ?", command_id)

    def _void_commands(self, session_id: str) -> None:
        """Its holder is gone, and a command's sender may have died too."""
        self._sweep_commands()
        query = "UPDATE commands SET command = NULL, reply = x'' WHERE session = ? AND command IS NOT NULL"
        self._file.db.execute(query, (session_id,))

    def _sweep_commands(self) -> None:
        self._file.db.execute("DELETE FROM commands WHERE expires < ?", (time.time(),))


def _columns(info: SessionInfo) -> tuple[object, ...]:
    return info.cwd, info.modified, info.status, bool(info.questions), msgspec.json.encode(info)
