"""Answers a durable run's questions, and stops it, from any process that reaches its store and its engine.

The session's claim puts the commands in order. An answer travels by the engine. A stop is left in the
session's mark, where the run's units find it and record it, so that the workflow itself goes on.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

import msgspec

from ..core.deferred import fitted
from ..core.store import SessionInfo, Store
from ..exceptions import HeadraceError, HolderSilent, NotAllowed, SessionBusy
from ..messages.questions import Answerer
from ..sessions.commands import Respond
from ..sessions.ledger import Ledger, not_waiting
from ..sessions.shown import Shown
from ..sessions.writer import SessionWriter
from .approvals import encode_stop
from .claims import CLAIM_SECONDS, Mark, claimed
from .jobs import Address, Ended

if TYPE_CHECKING:
    from .durability import Durability

T = TypeVar("T")

READ_SECONDS = 30
# A message is sent under the claim, for which units may be waiting.
SEND_SECONDS = CLAIM_SECONDS / 2
# How long a stop waits for a worker to end the run.
STOP_SECONDS = 3

logger = logging.getLogger("headrace.durable")


async def answer(
    engine: Durability, store: Store, info: SessionInfo, command: Respond, builtin_approver: Answerer | None
) -> None:
    id, mark = command.answer.request_id, Mark.of(info)
    waiting = mark.questions.get(id) if id in info.questions else None
    if not (waiting and mark.address):
        raise not_waiting(id)
    question = waiting.question
    message = msgspec.json.encode(fitted(command.answer, question)).decode()
    answerer = builtin_approver if waiting.builtin else question.answerer
    if answerer is None:
        raise NotAllowed(f"Nobody can answer for {question.tool_name} in a user's session on this server.")
    if answerer == "staff" and not command.staff:
        raise NotAllowed(f"Only staff can answer for this call to {question.tool_name}.")
    over = waiting.deadline is not None and time.time() > waiting.deadline
    over = over or await _from_engine(engine.has_message(mark.address, id), READ_SECONDS)
    async with claimed(store, info.session_id) as claim:
        over |= claim.questions.pop(id, None) is None
        if not over:
            await _from_engine(engine.send_message(mark.address, id, message), SEND_SECONDS)
    if over:
        raise not_waiting(id)


async def stop(engine: Durability, store: Store, info: SessionInfo) -> None:
    mark = Mark.of(info)
    if not (address := mark.address):
        raise SessionBusy("An earlier Headrace began this durable run. Stop it through its engine.")
    ended = await _from_engine(engine.has_ended(address), READ_SECONDS)
    async with claimed(store, info.session_id) as claim:
        if claim.mark.run_id != mark.run_id or not claim.under_way:
            return
        claim.mark.stop = True
        with suppress(WorkflowGone):
            for id in reversed(claim.questions):
                await _from_engine(engine.send_message(address, id, encode_stop(id)), SEND_SECONDS)
        claim.questions.clear()
        if ended:  # No worker will say so.
            await claim.end_run(SessionWriter(claim.recorder, Ledger(), Shown()), Ended("aborted"))
    deadline = time.monotonic() + STOP_SECONDS
    while time.monotonic() < deadline and (await store.info(info.session_id)).idle_cursor == info.idle_cursor:
        await asyncio.sleep(store.poll_interval)


class WorkflowGone(SessionBusy):
    def __init__(self, address: Address, otherwise: str) -> None:
        super().__init__(
            f"The workflow {address.workflow_id!r} takes no answers. Either it has ended, and stopping the "
            f"run will close its session, or {otherwise}."
        )


async def _from_engine(call: Awaitable[T], seconds: float) -> T:
    try:
        return await asyncio.wait_for(call, seconds)
    except HeadraceError:
        raise
    except Exception as error:
        logger.error("The durable engine could not be reached", exc_info=error)
        raise HolderSilent(f"The durable engine could not be reached ({type(error).__name__}).") from error
