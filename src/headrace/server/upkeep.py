"""What a server does unasked: goes on with runs that were left, and puts away sessions that rest."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress

from ..core.journal import Answer
from ..core.store import SessionInfo, SessionQuery
from ..exceptions import HeadraceError, NotWaiting, SessionBusy
from ..sessions import unattended
from ..sessions.commands import Respond
from ..sessions.takeover import MAX_SECONDS_LEFT, TOO_LATE
from .hub import Hub
from .refusals import logger

INTERVAL = 0.5
# A session that is another agent's, or whose agent cannot be made, is looked at again ever more rarely.
LONGEST_PAUSE = 30


class Upkeep:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._not_before: dict[str, float] = {}

    async def run(self) -> None:
        hub, problem = self._hub, ""
        while True:
            hub.put_away_what_rests()
            try:
                await self._take_over_runs()
                await self._deny_what_nobody_answered()
                problem = ""
            except Exception as error:
                if problem != (problem := str(error)):  # A store that is down is reported once.
                    logger.error("%s", error, exc_info=not isinstance(error, HeadraceError))
            await asyncio.sleep(min(INTERVAL, hub.limits.idle_timeout / 10))

    async def _take_over_runs(self) -> None:
        hub, now = self._hub, time.monotonic()
        self._not_before = {id: moment for id, moment in self._not_before.items() if moment > now}
        for info in reversed(await hub.store.find(SessionQuery(status="running", unclaimed=True))):
            if info.host and info.session_id not in self._not_before:
                self._not_before[info.session_id] = now + min(time.time() - info.modified, LONGEST_PAUSE)
                hub.in_background(self._take_over(info))

    async def _take_over(self, info: SessionInfo) -> None:
        if await self._hub.take_over(info.session_id):
            self._not_before.pop(info.session_id, None)
        elif time.time() - info.modified > MAX_SECONDS_LEFT:
            with suppress(HeadraceError):
                await unattended.give_up(self._hub.store, info.session_id, "failed", TOO_LATE)

    async def _deny_what_nobody_answered(self) -> None:
        hub = self._hub
        if (timeout := hub.limits.approval_timeout) is None:
            return
        failure = None
        for info in await hub.store.find(SessionQuery(status="waiting", before=(time.time() - timeout, ""))):
            try:
                await self._deny(info)
            except Exception as error:  # One user's agent that cannot be made must not hold up the rest.
                failure = error
        if failure:
            raise failure

    async def _deny(self, info: SessionInfo) -> None:
        if info.questions and info.host and (await self._hub.agents.for_user(info.user)).has_run(info):
            id = next(iter(info.questions))
            no = Answer(id, "Nobody answered in time.", "denied", interrupt=True, expired=True)
            with suppress(SessionBusy, NotWaiting):
                await self._hub.do(info, Respond(no))
