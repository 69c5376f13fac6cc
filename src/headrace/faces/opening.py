"""Finds, makes or copies the stored session that the options ask for, and opens it."""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextlib import AsyncExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ..core.journal import mended
from ..core.loading import warm_up
from ..core.store import SessionInfo, SessionQuery, Store, not_found
from ..exceptions import SessionBusy, UserError
from ..messages.record import to_plain
from ..sessions import unattended
from ..sessions.driver import Driver
from ..sessions.rewinding import locate_cut, rewind
from ..sessions.stored import read_ledger
from .access import access_of, within_access
from .assemble import assemble, cwd_of, has_builtin_tools
from .options import AgentOptions, overlay


async def open_session(
    store: Store,
    options: AgentOptions,
    *,
    listened: bool,
    host: str | None = None,
    chat_id: str | None = None,
    **settings: Any,
) -> Driver:
    """`host` names a server's agent. `settings` are fields of `RunConfig` that no option gives."""
    if isinstance(options.output_format, Mapping):
        await warm_up(import_module, "jsonschema")
    async with AsyncExitStack() as exits:
        await exits.enter_async_context(store)
        # The options are checked first, so that a mistake in them leaves no empty session behind.
        if earlier := await earlier_session(store, options):
            _leave_a_servers_prompt_alone(earlier, options, host)
            config, adopted = await within_access(store, earlier, _in_its_folder(options, earlier), host)
            recorder = await unattended.claim(store, await _id_to_resume(store, earlier, options))
        else:
            config, adopted, now = assemble(options), False, time.time()
            history = mended(options.message_history or ())
            id = unattended.checked_id(options.session_id)
            info = SessionInfo(id, str(config.cwd), now, now, user=options.user, chat_id=chat_id)
            recorder = await unattended.create(store, info)
        exits.push_async_callback(recorder.close)
        config = replace(config, user=recorder.info.user, **{"reports_cost": listened} | settings)
        metadata = recorder.info.metadata | (to_plain(dict(options.metadata)) if options.metadata else {})
        recorder.update(cwd=str(config.cwd), host=host, access=access_of(config, adopted), metadata=metadata)
        writer = await unattended.writer_for(recorder, deltas=listened and config.streaming)
        for message in () if earlier else history:
            writer.enter(message)
        await _begin(driver := Driver(config, writer, listened=listened), options, exits)
        driver.exits = exits.pop_all()
    return driver


def _leave_a_servers_prompt_alone(info: SessionInfo, options: AgentOptions, host: str | None) -> None:
    if (
        info.host
        and info.status != "idle"
        and not (host or options.fork_session or options.continue_pending_work)
    ):
        raise SessionBusy(
            f"A server has a prompt of the session {info.session_id!r} under way. "
            "Resuming would give that up. Stop it on the server, or fork the session."
        )


async def _begin(driver: Driver, options: AgentOptions, exits: AsyncExitStack) -> None:
    exits.push_async_callback(driver.conversation.close)
    recorder, at = driver.recorder, None if options.fork_session else options.resume_session_at
    if at:  # A wrong id must change nothing.
        await locate_cut(recorder.store, recorder.info, driver.ledger, at, keep=True)
    await driver.begin(continue_pending_work=options.continue_pending_work and not at)
    if at:
        rewind(driver.writer, await locate_cut(recorder.store, recorder.info, driver.ledger, at, keep=True))
        await recorder.save()


async def earlier_session(store: Store, options: AgentOptions) -> SessionInfo | None:
    if options.resume and options.message_history:
        raise UserError("message_history starts a new session, so it cannot go with `resume`.")
    if options.resume_session_at and not (options.resume or options.continue_conversation):
        raise UserError("resume_session_at needs `resume`, to say which session the message is in.")
    if options.resume:
        info = await store.info(options.resume)
        if options.user not in (None, info.user):
            raise not_found(options.resume)  # Another user's session looks like none.
        return info
    if options.continue_conversation:
        own = SessionQuery(cwd=str(cwd_of(options)), user=options.user, ownerless=options.user is None)
        for info in await store.find(own):
            if info.summary and await _has_history(store, info):
                return info
    return None


async def _has_history(store: Store, info: SessionInfo) -> bool:
    ledger = await read_ledger(store, info.session_id)
    return bool(ledger.journal.messages or ledger.pending or ledger.carried)


async def _id_to_resume(store: Store, earlier: SessionInfo, options: AgentOptions) -> str:
    if not options.fork_session:
        return earlier.session_id
    return await unattended.fork(store, earlier.session_id, options.session_id, options.resume_session_at)


def _in_its_folder(options: AgentOptions, info: SessionInfo) -> AgentOptions:
    """A session goes on where it was, unless it is told otherwise."""
    if options.cwd is None and Path(info.cwd).is_dir():
        return overlay(options, {"cwd": info.cwd})
    if options.cwd is None and has_builtin_tools(options):
        raise UserError(
            f"The session's folder {info.cwd} no longer exists. Give `cwd` to say where it goes on."
        )
    return options
