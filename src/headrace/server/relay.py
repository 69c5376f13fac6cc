"""Carries a command through Redis to the worker that runs the session, and its outcome back."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any
from uuid import uuid4

import msgspec

from ..core.store import SessionInfo, busy
from ..exceptions import StoreError
from ..stores.redis import RedisStore
from .commands import Command, Refusal, Result, logger

REPLY_TIMEOUT = 15
RECONNECT = 1


class Call(msgspec.Struct, tag=True):
    id: str
    sender: str
    info: SessionInfo
    command: Command


class Outcome(msgspec.Struct, tag=True):
    id: str
    result: Result | None = None
    refusal: tuple[int, str] | None = None


class Relay:
    """Each worker listens on the channel of its name. Nothing is queued, so nothing is done long after."""

    def __init__(
        self, store: RedisStore, obey: Callable[[SessionInfo, Command], Awaitable[Result | None]]
    ) -> None:
        self._store = store
        self._obey = obey
        self._channel: Any = store.redis.pubsub()
        self._awaited: dict[str, asyncio.Future[Outcome]] = {}

    async def subscribe(self) -> None:
        async with self._store.reporting():
            await self._channel.subscribe(self._store.key("worker", self._store.holder))
            await self._channel.get_message(timeout=None)  # The confirmation.

    async def listen(self) -> None:
        try:
            async with asyncio.TaskGroup() as answers:
                while True:
                    message = await self._next()
                    if isinstance(message, Call):
                        answers.create_task(self._answer(message))
                    elif message and (awaited := self._awaited.get(message.id)) and not awaited.done():
                        awaited.set_result(message)
        finally:
            await self._channel.aclose()

    async def _next(self) -> Call | Outcome | None:
        try:
            async with self._store.reporting():
                message = await self._channel.get_message(ignore_subscribe_messages=True, timeout=1)
                return msgspec.msgpack.decode(message["data"], type=Call | Outcome) if message else None
        except StoreError as error:
            logger.warning("%s", error)
            await asyncio.sleep(RECONNECT)  # The next read connects and subscribes again.
            return None

    async def _answer(self, call: Call) -> None:
        try:
            outcome = Outcome(call.id, await self._obey(call.info, call.command))
        except Exception as error:
            refusal = Refusal.of(error)
            outcome = Outcome(call.id, refusal=(refusal.status, str(refusal)))
        try:
            await self._publish(call.sender, outcome)
        except StoreError as error:
            logger.warning("%s", error)

    async def _publish(self, worker: str, message: Call | Outcome) -> bool:
        """Whether anyone was listening."""
        async with self._store.reporting():
            channel = self._store.key("worker", worker)
            return bool(await self._store.redis.publish(channel, msgspec.msgpack.encode(message)))

    async def forward(self, info: SessionInfo, command: Command) -> Result | None:
        """None if it was not done, because the session has changed hands."""
        call = Call(uuid4().hex, self._store.holder, info, command)
        self._awaited[call.id] = asyncio.get_running_loop().create_future()
        try:
            if not await self._deliver(call):
                return None
            async with asyncio.timeout(REPLY_TIMEOUT):
                outcome = await self._awaited[call.id]
        except TimeoutError:
            raise Refusal(504, "The worker that runs this session did not answer in time.") from None
        finally:
            del self._awaited[call.id]
        if outcome.refusal:
            raise Refusal(*outcome.refusal)
        return outcome.result

    async def _deliver(self, call: Call) -> bool:
        """A holder that does not listen is dead or reconnecting. If it goes on renewing, it is no server."""
        redis, claim = self._store.redis, self._store.key("claim", call.info.session_id)
        began, least, renewed = time.monotonic(), float("inf"), False
        while not (renewed and time.monotonic() - began > 2 * RECONNECT):
            async with self._store.reporting():
                if not (holder := await redis.get(claim)):
                    return False
                if await self._publish(holder.decode(), call):
                    return True
                left = await redis.pttl(claim)
            renewed, least = renewed or left > least, left
            await asyncio.sleep(0.1)
        raise busy(call.info.session_id)
