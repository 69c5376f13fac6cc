"""Finding, making or copying the stored session that the options ask for."""

from __future__ import annotations

import asyncio
import dataclasses
import re
import time
from pathlib import Path
from typing import Any
from uuid import uuid4

from msgspec.structs import replace

from ...core.store import SessionInfo, Store
from ...core.tasks import join
from ...exceptions import SessionBusy, UserError
from ..assemble import cwd_of, has_builtin_tools
from ..options import AgentOptions
from .stored import PAGE, read_history

_SESSION_ID = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9_.:@-]{0,127}")
_closing: set[asyncio.Task[Any]] = set()


def checked_id(chosen: str | None) -> str:
    if chosen is not None and not _SESSION_ID.fullmatch(chosen):
        raise UserError(
            f"The session id {chosen[:200]!r} must be 1 to 128 letters, digits or any of _ - . : @"
        )
    return chosen or str(uuid4())


def note_closing(task: asyncio.Task[Any]) -> None:
    _closing.add(task)
    task.add_done_callback(_closing.discard)


async def claim_session(store: Store, options: AgentOptions, user: str | None = None) -> SessionInfo:
    """The caller must release it."""
    if not isinstance(user, str | None):
        raise UserError(f"user must be a str, not {type(user).__name__}")
    claiming = asyncio.create_task(_claim_once_closed(store, options, user))
    try:
        await join([claiming])
    except asyncio.CancelledError:
        if not claiming.cancelled() and not claiming.exception():
            await store.release(claiming.result().session_id)
        raise
    return claiming.result()


async def _claim_once_closed(store: Store, options: AgentOptions, user: str | None) -> SessionInfo:
    try:
        return await _claim(store, options, user)
    except SessionBusy:
        # After a `break`, asyncio closes a `query()` a few turns of the loop later. Let that finish.
        for _ in range(3):
            await asyncio.sleep(0)
        if closing := [task for task in list(_closing) if task.get_loop() is asyncio.get_running_loop()]:
            await asyncio.wait(closing)
        return await _claim(store, options, user)


async def _latest_with_history(store: Store, cwd: str, user: str | None) -> str | None:
    for info in await store.sessions(cwd=cwd, user=user):
        if info.summary and any(await read_history(store, info.session_id)):
            return info.session_id
    return None


async def _claim(store: Store, options: AgentOptions, user: str | None) -> SessionInfo:
    earlier = options.resume
    if not earlier and options.continue_conversation:
        earlier = await _latest_with_history(store, str(cwd_of(options)), user)
    if earlier and options.fork_session:
        return await store.claim(await fork(store, earlier, options.session_id))
    if earlier:
        info = await store.claim(earlier)
        if info.in_durable_run:
            await store.release(earlier)
            raise SessionBusy(f"A durable run is driving the session {earlier!r}. Watch it, or fork it.")
        return info
    now = time.time()
    info = SessionInfo(checked_id(options.session_id), str(cwd_of(options)), now, now, user=user)
    await store.create(info)
    return info


def in_its_folder(options: AgentOptions, info: SessionInfo) -> AgentOptions:
    """A session goes on where it was, unless it is told otherwise."""
    if options.cwd is None and Path(info.cwd).is_dir():
        return dataclasses.replace(options, cwd=info.cwd)
    if options.cwd is None and has_builtin_tools(options):
        raise UserError(
            f"The session's folder {info.cwd} no longer exists. Give `cwd` to say where it goes on."
        )
    return options


async def fork(store: Store, session_id: str, new_id: str | None = None) -> str:
    """Copy a session. One that is under way reads, in the copy, as if its process had died."""
    while True:
        source, history = await store.info(session_id), await store.history(session_id)
        events = []
        after = 0
        while page := await store.events(session_id, after, PAGE):
            events += page
            after = page[-1].cursor
        # Deltas that came meanwhile do not matter, but the history must be that of these events.
        if await store.info(session_id) == source or await store.history(session_id) == history:
            break
    now = time.time()
    copy = replace(
        source,
        session_id=checked_id(new_id),
        created=now,
        modified=now,
        cursor=max(source.cursor, after),
        closed=source.closed and not source.under_way,
        mark=None,
    )
    await store.create(copy)
    try:
        await store.append(copy, events, history)
    finally:
        await store.release(copy.session_id)
    return copy.session_id
