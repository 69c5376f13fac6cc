"""Sessions in Redis or Valkey, for many processes. Events are a stream whose ids are the cursors."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, Self
from urllib.parse import urlsplit

import msgspec

from ..core.store import Entry, SessionInfo, Store, busy, not_claimed, not_found, taken
from ..core.tasks import stop
from ..exceptions import StoreError, UserError, needs_extra

with needs_extra("redis"):
    from redis.asyncio import BlockingConnectionPool, Redis
    from redis.exceptions import RedisError

logger = logging.getLogger("headrace")
_decode_info = msgspec.json.Decoder(SessionInfo).decode

TIMEOUT = 10
WAIT = 1

# A script gets a session's keys, then our name as a holder of claims, the lease and the session's id.
_HEAD = """
local info, claim, events, history = unpack(KEYS)
local holder, lease, id = ARGV[1], ARGV[2], ARGV[3]
local function describe()
    redis.call('SET', info, ARGV[4])
    for i = 5, #KEYS do redis.call('ZADD', KEYS[i], ARGV[5], id) end
end
"""
_UNCLAIMED = """
if redis.call('EXISTS', info) == 0 then return 'not_found' end
if redis.call('EXISTS', claim) == 1 then return 'busy' end
"""
_CREATE = """
if redis.call('EXISTS', info) == 1 then return 'taken' end
describe()
redis.call('SET', claim, holder, 'PX', lease)
"""
_CLAIM = f"""{_UNCLAIMED}
redis.call('SET', claim, holder, 'PX', lease)
return redis.call('GET', info)
"""
_RELEASE = "if redis.call('GET', claim) == holder then redis.call('DEL', claim) end"
_APPEND = """
if redis.call('GET', claim) ~= holder then return 'not_claimed' end
local first_record = 7 + 2 * ARGV[6]
for i = 7, first_record - 1, 2 do redis.call('XADD', events, ARGV[i] .. '-0', 'data', ARGV[i + 1]) end
for i = first_record, #ARGV do redis.call('RPUSH', history, ARGV[i]) end
describe()
"""
_DELETE = f"""{_UNCLAIMED}
redis.call('UNLINK', info, events, history)
for i = 5, #KEYS do redis.call('ZREM', KEYS[i], id) end
"""
_RENEW = """
local kept = {}
for i, claim in ipairs(KEYS) do
    kept[i] = redis.call('GET', claim) == ARGV[1] and redis.call('PEXPIRE', claim, ARGV[2]) or 0
end
return kept
"""
_REFUSALS = {refusal.__name__.encode(): refusal for refusal in (busy, not_claimed, not_found, taken)}


class RedisStore(Store):
    """A claim is a lease that this process renews. Once it has lapsed, `append` fails."""

    write_delay = 0.05

    def __init__(self, url: str, *, prefix: str = "headrace:", lease: float = 10) -> None:
        """For `lease` seconds a dead process keeps its sessions, and a live one may stall."""
        self.prefix = prefix
        self.lease = lease
        self.holder = os.urandom(12).hex()
        self.on_lost: Callable[[str], object] | None = None
        """Called with the id of a session whose lease has lapsed."""
        try:
            self.redis: Any = _connect(url, 64)
            self._waiting: Any = _connect(url, 10_000)  # A blocking read has a connection to itself.
        except ValueError as error:
            raise UserError(f"Cannot read the Redis URL: {error}") from None
        self._address = urlsplit(url).netloc.rpartition("@")[2]
        self._held: dict[str, object] = {}
        self._renewing: asyncio.Task[None] | None = None
        self._users = 0

    async def __aenter__(self) -> Self:
        self._users += 1
        return self

    async def __aexit__(self, *_: object) -> None:
        self._users -= 1
        if not self._users:
            renewing, self._renewing = self._renewing, None
            await stop([renewing] if renewing else [])
            for client in self.redis, self._waiting:
                await client.connection_pool.disconnect(inuse_connections=False)

    def key(self, kind: str, name: str = "") -> str:
        return f"{self.prefix}{kind}:{name}"

    @asynccontextmanager
    async def reporting(self) -> AsyncIterator[None]:
        """Around every use of Redis."""
        try:
            async with asyncio.timeout(TIMEOUT):
                yield
        except (RedisError, OSError, msgspec.DecodeError) as error:
            raise StoreError(
                f"The Redis store at {self._address} failed: {str(error) or 'no answer'}"
            ) from error

    def _index(self, user: str | None) -> str:
        return self.key("sessions") if user is None else self.key("sessions-of", user)

    async def _run(self, script: str, session_id: str, *arguments: object, user: str | None = None) -> Any:
        keys = [self.key(kind, session_id) for kind in ("info", "claim", "events", "history")]
        keys += {self._index(None), self._index(user)}
        async with self.reporting():
            result = await self.redis.eval(
                _HEAD + script, len(keys), *keys, self.holder, int(self.lease * 1000), session_id, *arguments
            )
        if refusal := _REFUSALS.get(result):
            raise refusal(session_id)
        return result

    async def _write(self, script: str, info: SessionInfo, *more: object) -> None:
        await self._run(
            script, info.session_id, msgspec.json.encode(info), info.modified, *more, user=info.user
        )

    # Claims.

    async def create(self, info: SessionInfo) -> None:
        await self._write(_CREATE, info)
        self._hold(info.session_id)

    async def claim(self, session_id: str) -> SessionInfo:
        async with self.reporting():
            info = _decode_info(await self._run(_CLAIM, session_id))
        self._hold(session_id)
        return info

    async def release(self, session_id: str) -> None:
        self._held.pop(session_id, None)
        await self._run(_RELEASE, session_id)

    async def is_claimed(self, session_id: str) -> bool:
        async with self.reporting():
            return bool(await self.redis.exists(self.key("claim", session_id)))

    def _hold(self, session_id: str) -> None:
        self._held[session_id] = object()  # Tells this claim from a later one on the same session.
        self._renewing = self._renewing or asyncio.create_task(self._renew())

    async def _renew(self) -> None:
        while self._held:
            await asyncio.sleep(self.lease / 5)
            held = dict(self._held)
            keys = [self.key("claim", session_id) for session_id in held]
            try:
                async with self.reporting():
                    kept = await self.redis.eval(
                        _RENEW, len(keys), *keys, self.holder, int(self.lease * 1000)
                    )
            except StoreError as error:
                logger.warning("%s", error)
                continue
            for (session_id, claim), renewed in zip(held.items(), kept, strict=True):
                if not renewed and self._held.get(session_id) is claim:
                    del self._held[session_id]
                    if self.on_lost:
                        self.on_lost(session_id)
        self._renewing = None

    # Contents.

    async def append(self, info: SessionInfo, events: Sequence[Entry], history: Sequence[bytes]) -> None:
        fields = [field for entry in events for field in (entry.cursor, entry.data)]
        await self._write(_APPEND, info, len(events), *fields, *history)

    async def events(self, session_id: str, after: int, limit: int) -> list[Entry]:
        async with self.reporting():
            rows = await self.redis.xrange(self.key("events", session_id), after + 1, count=limit)
        return [Entry(int(id.partition(b"-")[0]), fields[b"data"]) for id, fields in rows]

    async def wait(self, session_id: str, after: int) -> None:
        async with self.reporting():
            await self._waiting.xread({self.key("events", session_id): after}, count=1, block=WAIT * 1000)

    async def history(self, session_id: str) -> list[bytes]:
        async with self.reporting():
            return list(await self.redis.lrange(self.key("history", session_id), 0, -1))

    async def info(self, session_id: str) -> SessionInfo:
        async with self.reporting():
            if (info := await self.redis.get(self.key("info", session_id))) is None:
                raise not_found(session_id)
            return _decode_info(info)

    async def sessions(
        self, *, cwd: str | None = None, user: str | None = None, limit: int | None = None
    ) -> list[SessionInfo]:
        last = limit - 1 if limit and cwd is None else -1
        async with self.reporting():
            ids = await self.redis.zrange(self._index(user), 0, last, desc=True)
            found = await self.redis.mget([self.key("info", id.decode()) for id in ids]) if ids else []
            return [info for info in map(_decode_info, filter(None, found)) if cwd in (None, info.cwd)][
                :limit
            ]

    async def delete(self, session_id: str) -> None:
        await self._run(_DELETE, session_id, user=(await self.info(session_id)).user)


def _connect(url: str, most: int) -> Redis:
    # No retries, as a write whose reply was lost would be made twice. No socket timeout either: it uses
    # `asyncio.wait_for`, which can swallow a cancellation before Python 3.12.
    pool = BlockingConnectionPool.from_url(url, max_connections=most, timeout=None, socket_timeout=None)
    return Redis(connection_pool=pool)
