import asyncio
import time

import pytest

from headrace.exceptions import SessionBusy, StoreError, UserError
from headrace.stores import Entry, SessionInfo, open_store
from headrace.stores.redis import RedisStore
from headrace.testing import StoreConformance
from tests.server.redis_server import RedisServer

INFO = SessionInfo("a", "/p", 1.0, 1.0)


@pytest.mark.external
class TestRedis(StoreConformance):
    @pytest.fixture
    def redis(self, tmp_path):
        with RedisServer(tmp_path) as redis:
            yield redis

    @pytest.fixture
    async def store(self, redis):
        async with open_store(redis.url) as store:
            yield store

    @pytest.fixture
    async def other(self, redis):
        async with open_store(redis.url) as other:
            yield other

    async def test_a_lease_is_renewed_while_its_holder_lives(self, store, other):
        store.lease = 0.5
        await store.create(INFO)
        await asyncio.sleep(1.2)
        assert await other.is_claimed("a")

    async def test_a_holder_that_stalled_is_fenced_off_and_told(self, store, other):
        store.lease, lost = 0.1, asyncio.Queue()
        store.on_lost = lost.put_nowait
        await store.create(INFO)
        time.sleep(0.15)
        await other.claim("a")
        with pytest.raises(SessionBusy):
            await store.append(INFO, [Entry(1, b"late")], [b"late"])
        assert await lost.get() == "a"
        await store.release("a")
        assert await other.is_claimed("a")
        assert await other.events("a", 0, 9) == await other.history("a") == []

    async def test_what_was_appended_survives_the_death_of_redis(self, redis, store):
        await store.create(INFO)
        await store.append(INFO, [Entry(1, b"x")], [b"y"])
        redis.__exit__()
        with pytest.raises(StoreError, match="Redis store"):
            await store.info("a")
        redis.__enter__()
        assert await store.events("a", 0, 9) == [Entry(1, b"x")]
        assert await store.history("a") == [b"y"]

    async def test_errors_do_not_show_the_password(self, redis):
        async with RedisStore(redis.url.replace("//", "//nobody:hunter2@")) as store:
            with pytest.raises(StoreError) as error:
                await store.info("a")
        assert "hunter2" not in str(error.value)


def test_a_malformed_url_is_refused():
    with pytest.raises(UserError, match="Redis URL"):
        open_store("redis://127.0.0.1:port")
