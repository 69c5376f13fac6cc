"""Which sessions a caller reaches, and what they are shown of them. Every route goes through here."""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import TypeVar

from ..core.store import SessionInfo, not_found
from ..exceptions import SessionNotFound, StoreError
from ..sessions.events import SessionEvent
from ..sessions.feed import Feed
from ..sessions.unattended import checked_id
from .auth import Caller
from .hub import Hub
from .privacy import for_users
from .refusals import logger

T = TypeVar("T")


def _own_id(caller: Caller, chat_id: str) -> str:
    """The id of a chat whose name another user had first. No caller can choose one that starts so."""
    return "chat:" + hashlib.sha256(repr((caller.user, chat_id)).encode()).hexdigest()[:40]


async def find(hub: Hub, caller: Caller, id: str, *, staff_too: bool = False) -> SessionInfo:
    """Another user's session looks like none. For staff it comes before a chat of their own of that name."""
    with suppress(SessionNotFound):
        info = await hub.info(id)
        if info.user == caller.user or (staff_too and caller.staff and info.user is not None):
            return info
    with suppress(SessionNotFound):
        if (own := await hub.info(_own_id(caller, id))).user == caller.user:
            return own
    raise not_found(id)


async def find_or_create(hub: Hub, caller: Caller, chat_id: str) -> SessionInfo:
    for session_id in [
        *([] if chat_id.startswith("chat:") else [checked_id(chat_id)]),
        _own_id(caller, chat_id),
    ]:
        with suppress(SessionNotFound):
            return await find(hub, caller, chat_id)
        try:
            await hub.create(caller.user, None if session_id == chat_id else chat_id, session_id=session_id)
        except StoreError as error:
            try:  # It may be another user's, or another request may have made it meanwhile.
                await hub.store.info(session_id)
            except SessionNotFound:
                raise error from None
    return await find(hub, caller, chat_id)


async def batches(
    hub: Hub, caller: Caller, feed: Feed, after: int, encode: Callable[[list[SessionEvent]], T]
) -> AsyncGenerator[T]:
    """What the caller may see, until the session is deleted or the server stops. It outwaits an outage.

    Each batch is encoded once, however many viewers take it.
    """
    form, ended = (encode, caller.owner), hub.has_closed
    while not ended():
        try:
            while batch := await feed.read(after, ended):
                after = batch.cursor
                if (encoded := batch.forms.get(form)) is None:
                    encoded = encode(batch.events if caller.owner else for_users(batch.events))
                    batch.forms[form] = encoded
                if encoded:
                    yield encoded
                del batch, encoded  # A viewer that waits must not keep a page of the past in memory.
        except SessionNotFound:
            return
        except StoreError as error:
            logger.warning("%s", error)
            await asyncio.sleep(0.5)
