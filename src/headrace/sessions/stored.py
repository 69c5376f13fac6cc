"""The stored form of a session, which docs/stores.md describes. Version 2 only added kinds of record."""

from __future__ import annotations

import asyncio
import hashlib
from bisect import bisect_right
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import msgspec
from msgspec.structs import astuple, replace

from ..core.store import PAGE_BYTES, Entry, SessionInfo, Store, not_found
from ..exceptions import StoreError
from ..messages.payloads import (
    DELTAS,
    RawSessionEventData,
)
from .events import PAYLOAD_OF, SessionEvent, SessionEventType
from .ledger import Ledger, SessionRecord

PAGE = 256


class _Row(msgspec.Struct, omit_defaults=True):
    type: str
    time: float
    parent: int
    data: Any
    agent: tuple[str, str | None] | None = None
    # For a run of deltas: the text of each, and how far its cursor is from the first one's.
    chunks: list[str] = []
    offsets: list[int] = []


_decode_row = msgspec.json.Decoder(_Row).decode
_decode_record = msgspec.json.Decoder(SessionRecord).decode


def id_base(info: SessionInfo) -> int:
    """An event's id is this plus its cursor, so it need not be drawn or stored."""
    digest = hashlib.sha256(f"{info.session_id} {info.created}".encode()).digest()
    version_8, variant = 8 << 76, 2 << 62
    return int.from_bytes(digest[:16]) & ~(15 << 76 | 3 << 62 | (1 << 48) - 1) | version_8 | variant


def to_entries(events: Iterable[SessionEvent], base: int) -> list[Entry]:
    """Deltas that follow one another share an entry."""
    rows: list[tuple[int, _Row]] = []
    row, first, run = None, 0, None
    for event in events:
        kind = type(event.data)
        fields = astuple(event.data) if kind in DELTAS else None
        if not (fields and row and run == (kind, fields[0], event.agent_id)):
            parent = event.parent_number - base if event.parent_number else 0
            agent = (event.agent_id, event.parent_tool_use_id) if event.agent_id else None
            row, first = _Row(event.type._value_, event.time, parent, event.data, agent), event.cursor
            run = fields and (kind, fields[0], event.agent_id)
            rows.append((first, row))
        if fields:
            row.chunks.append(fields[1])
            row.offsets.append(event.cursor - first)
    return [
        Entry(first + (row.offsets[-1] if row.offsets else 0), msgspec.json.encode(row))
        for first, row in rows
    ]


def _to_event(entry: Entry, base: int, after: int) -> SessionEvent:
    try:
        row = _decode_row(entry.data)
    except RecursionError:  # Format 1 had no limit on the nesting of arguments.
        row = _Row("unknown", 0, 0, None)
    kind, parent = SessionEventType(row.type), row.parent
    payload = PAYLOAD_OF.get(kind)
    try:
        data = msgspec.convert(row.data, payload) if payload else RawSessionEventData(row.data)
    except msgspec.ValidationError:  # One odd event must not make the whole session unreadable.
        kind, payload, data = SessionEventType.UNKNOWN, None, RawSessionEventData(row.data)
    if row.chunks and payload:
        seen = bisect_right(row.offsets, after - (entry.cursor - row.offsets[-1]))
        data = replace(data, **{data.__struct_fields__[1]: "".join(row.chunks[seen:])})
        parent = after if seen else parent
    agent_id, tool_use_id = row.agent or (None, None)
    numbers = base + entry.cursor, base + parent if parent else None
    return SessionEvent(
        kind, data, entry.cursor, row.time, *numbers, agent_id, tool_use_id, None if payload else row.type
    )


@contextmanager
def _reading(session_id: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, RecursionError) as error:
        raise StoreError(
            f"The stored session {session_id!r} is damaged, and was left as it is: {error}"
        ) from error


async def current_info(store: Store, info: SessionInfo) -> SessionInfo:
    """After a deletion, the id may name another user's session."""
    if (current := await store.info(info.session_id)).created != info.created:
        raise not_found(info.session_id)
    return current


async def _entries(store: Store, info: SessionInfo, after: int, limit: int) -> list[Entry]:
    if entries := await store.events(info.session_id, after, limit):
        await current_info(store, info)  # Only a check after the read shows whose they are.
    return entries


async def read_page(store: Store, info: SessionInfo, after: int, limit: int = PAGE) -> list[SessionEvent]:
    """The next events above the cursor. Deltas come merged, and without the text up to the cursor."""
    entries = await _entries(store, info, after, limit)
    sizes = list(accumulate(len(entry.data) for entry in entries))
    entries, base = entries[: bisect_right(sizes, PAGE_BYTES) + 1], id_base(info)
    with _reading(info.session_id):
        return [_to_event(entry, base, after) for entry in entries]


async def read_events(
    store: Store, info: SessionInfo, after: int = 0, only: Sequence[SessionEventType] = ()
) -> AsyncIterator[SessionEvent]:
    """With `only`, events of other types are not even decoded."""
    base, start = id_base(info), tuple(b'{"type":"%b"' % kind.value.encode() for kind in only) or b""
    while entries := await _entries(store, info, after, PAGE):
        with _reading(info.session_id):
            events = [_to_event(entry, base, after) for entry in entries if entry.data.startswith(start)]
        after = entries[-1].cursor
        for event in events:
            yield event


async def _take_each(take: Callable[[SessionRecord], None], session_id: str, records: list[bytes]) -> None:
    with _reading(session_id):
        for count, record in enumerate(records, 1):
            take(_decode_record(record))
            if not count % PAGE:
                await asyncio.sleep(0)  # A long session must not stall the streams of others.


async def read_records(store: Store, session_id: str) -> list[SessionRecord]:
    records: list[SessionRecord] = []
    await _take_each(records.append, session_id, await store.history(session_id))
    return records


async def ledger_of(session_id: str, records: list[bytes]) -> Ledger:
    await _take_each((ledger := Ledger()).apply, session_id, records)
    return ledger


async def read_ledger(store: Store, session_id: str) -> Ledger:
    return await ledger_of(session_id, await store.history(session_id))
