"""What any process can do to a stored session, without its agent: claim, answer, give up and copy."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import asynccontextmanager
from uuid import uuid4

import msgspec
from msgspec.structs import replace

from ..core.store import Entry, SessionInfo, Store, released_if_cancelled
from ..core.tasks import to_the_end
from ..exceptions import SessionBusy, SessionNotFound, UserError
from ..messages import Outcome
from ..messages import payloads as p
from ..messages.record import Record
from .commands import Respond
from .driver import closing_tasks
from .ledger import Ledger
from .recorder import Recorder
from .rewinding import locate_cut
from .shown import Shown
from .stored import PAGE, ledger_of, read_events, read_ledger
from .takeover import DIED
from .writer import SessionWriter

_SESSION_ID = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9_.:@-]{0,127}")


def checked_id(chosen: str | None) -> str:
    if chosen is not None and not _SESSION_ID.fullmatch(chosen):
        raise UserError(
            f"The session id {chosen[:200]!r} must be 1 to 128 letters, digits or any of _ - . : @"
        )
    return chosen or str(uuid4())


async def claim(store: Store, session_id: str) -> Recorder:
    """The caller must close the recorder, which gives the claim back."""
    try:
        info = await released_if_cancelled(store, session_id, store.claim(session_id))
    except SessionBusy:
        # After a `break`, asyncio closes a `query()` a few turns of the loop later. Let that finish.
        for _ in range(3):
            await asyncio.sleep(0)
        if closing := [task for task in list(closing_tasks) if task.get_loop() is asyncio.get_running_loop()]:
            await asyncio.wait(closing)
        info = await released_if_cancelled(store, session_id, store.claim(session_id))
    if info.in_durable_run:
        await Recorder(store, info).close()
        raise SessionBusy(f"A durable run is driving the session {session_id!r}. Watch it, or fork it.")
    return Recorder(store, info)


async def create(store: Store, info: SessionInfo) -> Recorder:
    """Like `claim`, for a new session."""
    await released_if_cancelled(store, info.session_id, store.create(info))
    return Recorder(store, info)


async def writer_for(recorder: Recorder, *, deltas: bool = False) -> SessionWriter:
    """A writer that knows all that the session's last one knew."""
    store, found = recorder.store, recorder.found
    ledger = await read_ledger(store, found.session_id) if found.cursor else Ledger()
    open_events = [e async for e in read_events(store, found, found.idle_cursor)] if found.under_way else []
    recorder.update(mark=None)
    return SessionWriter(recorder, ledger, Shown(open_events), deltas=deltas)


@asynccontextmanager
async def _writing(store: Store, session_id: str) -> AsyncIterator[SessionWriter]:
    recorder = await claim(store, session_id)
    try:
        yield await writer_for(recorder)
        recorder.update(closed=True)
        await to_the_end(recorder.save())
    finally:
        await recorder.close()


async def answer(store: Store, session_id: str, command: Respond) -> None:
    """The next process to go on with the session finds the answer."""
    async with _writing(store, session_id) as writer:
        for record in writer.ledger.records_for(command.answer, staff=command.staff):
            writer.enter(record)
        writer.note_status(writer.ledger.journal.open_questions())


async def give_up(store: Store, session_id: str, outcome: Outcome = "failed", reason: Record = DIED) -> None:
    """End the prompts that no process is going on with. Nothing runs."""
    async with _writing(store, session_id) as writer:
        writer.hide = lambda text: "[Not shown.]"  # The agent's redaction is not here to apply.
        writer.abandon(outcome, reason)


async def delete_all(deletions: Iterable[Awaitable[object]], *unless: type[Exception]) -> int:
    """Side by side, so that a store that must rewrite a file does so once. One failure stops no other."""
    outcomes = await asyncio.gather(*deletions, return_exceptions=True)
    failures = [each for each in outcomes if isinstance(each, BaseException)]
    if failure := next((each for each in failures if not isinstance(each, (SessionNotFound, *unless))), None):
        raise failure
    return len(outcomes) - len(failures)


async def fork(store: Store, session_id: str, new_id: str | None, up_to: str | None = None) -> str:
    """Copy a session, or its start. Prompts that are under way go on only in the original."""
    source, entries, records = await _snapshot(store, session_id)
    now, cursor = time.time(), max([source.cursor, *(entry.cursor for entry in entries[-1:])])
    copy = replace(
        source,
        session_id=checked_id(new_id),
        created=now,
        modified=now,
        cursor=cursor,
        closed=True,
        mark=None,
        chat_id=None,
        status="idle",
        questions={},
    )
    if up_to:
        ledger = await ledger_of(session_id, records)
        cut = await locate_cut(store, source, ledger, up_to, keep=True)
        ledger.apply(cut.record)
        kept = {event.cursor for event in cut.kept if not isinstance(event.data, p.UserMessageQueuedData)}
        entries = [entry for entry in entries if entry.cursor in kept]
        records = [*map(msgspec.json.encode, ledger.journal.messages)]
        copy = replace(copy, idle_cursor=0)
    recorder = await create(store, replace(copy, cursor=0, idle_cursor=0))
    try:
        await store.append(copy, entries, records)
    finally:
        await recorder.close()
    if copy.under_way:
        await give_up(store, copy.session_id, "aborted", p.AbortData("user_initiated"))
    return copy.session_id


async def _snapshot(store: Store, session_id: str) -> tuple[SessionInfo, list[Entry], list[bytes]]:
    while True:
        source, records = await store.info(session_id), await store.history(session_id)
        entries: list[Entry] = []
        while page := await store.events(session_id, entries[-1].cursor if entries else 0, PAGE):
            entries += page
        # Deltas that came meanwhile do not matter, but the records must be those of these events.
        if await store.info(session_id) == source or await store.history(session_id) == records:
            return source, entries, records
