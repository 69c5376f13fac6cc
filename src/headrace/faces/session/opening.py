"""Finding, making or copying the stored session that the options ask for."""

from __future__ import annotations

import re
import time
from uuid import uuid4

from msgspec.structs import replace

from ...core.store import SessionInfo, Store
from ...exceptions import SessionBusy, UserError
from ..assemble import cwd_of
from ..options import AgentOptions
from .stored import PAGE

_SESSION_ID = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9_.:@-]{0,127}")


def checked_id(chosen: str | None) -> str:
    if chosen is not None and not _SESSION_ID.fullmatch(chosen):
        raise UserError(
            f"The session id {chosen[:200]!r} must be 1 to 128 letters, digits or any of _ - . : @"
        )
    return chosen or str(uuid4())


async def claim_session(store: Store, options: AgentOptions, user: str | None = None) -> SessionInfo:
    """The caller must release it."""
    earlier = options.resume
    if not earlier and options.continue_conversation:
        latest = await store.sessions(cwd=str(cwd_of(options)), user=user, limit=1)
        earlier = latest[0].session_id if latest else None
    if earlier and options.fork_session:
        return await store.claim(await fork(store, earlier, options.session_id))
    if earlier:
        info = await store.claim(earlier)
        if info.mark and info.closed and info.under_way:
            await store.release(earlier)
            raise SessionBusy(f"A durable run is driving the session {earlier!r}. Watch it, or fork it.")
        return info
    now = time.time()
    info = SessionInfo(checked_id(options.session_id), str(cwd_of(options)), now, now, user=user)
    await store.create(info)
    return info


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
        source, session_id=checked_id(new_id), created=now, modified=now, cursor=max(source.cursor, after)
    )
    copy = replace(copy, mark=None, closed=source.closed and not source.under_way)
    await store.create(copy)
    try:
        await store.append(copy, events, history)
    finally:
        await store.release(copy.session_id)
    return copy.session_id
