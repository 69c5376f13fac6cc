import asyncio
import os
import random
import traceback
from itertools import count

import asyncpg
import pytest

from headrace import Client
from headrace.core.tasks import stop
from headrace.exceptions import HeadraceError, StoreError
from headrace.stores import Entry, SessionInfo, open_store
from headrace.stores.postgres import LARGE_BYTES, PostgresStore
from headrace.stores.postgres_connections import POOL_SIZE
from tests.postgres_server import PASSWORD, PostgresServer
from tests.stores.suites import RemoteStore, SharedStore
from tests.stores.support import INFO, Holder, until_unclaimed
from tests.support import Script

pytestmark = pytest.mark.external
numbers = count()
BACKENDS = "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'"


@pytest.fixture(scope="module")
def cluster():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def server(cluster):
    cluster.start()
    return cluster


@pytest.fixture
def schema():
    return f"test_{next(numbers)}"


@pytest.fixture
def url(server, schema):
    # The tests' network has to see what passes through it.
    return f"{server.url}?schema={schema}&sslmode=disable"


@pytest.fixture
async def db(server, schema):
    async with server.connect() as db:
        await db.execute(f"SET search_path = {schema}")
        yield db


async def until_blocked_by(db):
    async with asyncio.timeout(8):
        while not await db.fetch("SELECT FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))"):
            await asyncio.sleep(0.01)


class TestPostgres(RemoteStore):
    @pytest.fixture
    def open_at(self, server, url):
        return lambda port, **options: PostgresStore(url.replace(f":{server.port}/", f":{port}/"), **options)

    @pytest.fixture
    def opening(self, url):
        return "postgres:PostgresStore", url, "1"

    @pytest.fixture
    def forget_last_write(self, db):
        return lambda: db.execute("UPDATE sessions SET serial = serial - 1")

    async def test_many_claims_and_viewers_share_a_few_connections(self, store, other, db):
        infos = [SessionInfo(f"s{number}", "/", 1, 1) for number in range(1000)]
        await asyncio.gather(*map(store.create, infos))

        async def view(session_id):
            while not (entries := await other.events(session_id, 0, 9)):
                await other.wait(session_id, 0)
            return entries

        viewers = asyncio.gather(*(view(info.session_id) for info in infos * 2))
        await other.info("s0")
        await asyncio.gather(
            *(store.append(info, [Entry(1, info.session_id.encode())], []) for info in infos)
        )
        assert await viewers == [[Entry(1, info.session_id.encode())] for info in infos * 2]
        assert await db.fetchval(BACKENDS) <= 13

    async def test_one_sessions_bad_append_fails_no_other(self, store):
        for info in (infos := [INFO, SessionInfo("b", "/", 1, 1)]):
            await store.create(info)
        await store.append(INFO, [Entry(1, b"x")], [])
        appends = [store.append(info, [Entry(1, b"x")], [b"y"]) for info in infos]
        refused, written = await asyncio.gather(*appends, return_exceptions=True)
        assert (type(refused), written) == (StoreError, None)
        assert (await store.history("a"), await store.history("b")) == ([], [b"y"])

    async def test_large_appends_hold_up_no_small_one(self, store, db):
        large = [SessionInfo(f"large{number}", "/", 1, 1) for number in range(POOL_SIZE)]
        for info in INFO, *large:
            await store.create(info)
        record = b"x" * (LARGE_BYTES + 1)
        async with db.transaction():  # The large ones last as long as this does.
            await db.execute("SELECT FROM sessions WHERE id != 'a' FOR UPDATE")
            slow = asyncio.gather(*(store.append(info, [], [record]) for info in large))
            await until_blocked_by(db)
            await store.append(INFO, [], [b"small"])
            assert not slow.done()
        await slow
        assert [await store.history(info.session_id) for info in large] == [[record]] * POOL_SIZE

    async def test_deleting_takes_the_rows_of_an_append_that_it_waited_for(self, store, db):
        for info in INFO, SessionInfo("b", "/", 1, 1):
            await store.create(info)
            await store.append(info, [Entry(1, info.session_id.encode())], [info.session_id.encode()])
        await store.release("a")
        async with db.transaction():  # The last append of a holder that has died.
            number = await db.fetchval("UPDATE sessions SET serial = 9 WHERE id = 'a' RETURNING number")
            await db.execute("INSERT INTO events VALUES ($1, 2, 'late')", number)
            await db.execute("INSERT INTO history (session, data) VALUES ($1, 'late')", number)
            deleting = asyncio.create_task(store.delete("a"))
            await until_blocked_by(db)
        await deleting
        left = await db.fetch("SELECT data FROM events UNION ALL SELECT data FROM history")
        assert [data for (data,) in left] == [b"b", b"b"]

    async def test_a_claim_that_arrives_after_it_was_given_up_is_given_back(self, server, open_at, other, db):
        async with open_at(server.port, lease=1) as store:
            await store.create(INFO)
            await store.release("a")
            await db.execute(f"UPDATE sessions SET holder = {store.holder}")
            await until_unclaimed(other)

    async def test_a_read_only_database_is_reported_until_it_is_writable(self, server, open_at, db):
        await db.execute("SET default_transaction_read_only = off")
        async with open_at(server.port) as store:
            await store.create(INFO)
        await db.execute("ALTER DATABASE postgres SET default_transaction_read_only = on")
        async with store:
            try:
                with pytest.raises(StoreError, match="read-only"):
                    await store.claim("a")
                assert await store.info("a") == INFO
            finally:
                await db.execute("ALTER DATABASE postgres RESET default_transaction_read_only")
            assert await store.claim("a") == INFO

    async def test_a_full_disk_is_reported_until_it_has_room(self, server, store, db):
        async def limit_files(size):
            backends = await db.fetch("SELECT pid FROM pg_stat_activity WHERE datname = 'postgres'")
            server.limit_files(size, [pid for (pid,) in backends])

        await store.create(INFO)
        await limit_files(2**21)
        try:
            with pytest.raises(StoreError, match="File too large"):
                await store.append(INFO, [Entry(1, b"x")], [random.randbytes(2**22)])
        finally:
            await limit_files("unlimited")
        await store.append(INFO, [Entry(1, b"x")], [b"fits"])
        assert await store.history("a") == [b"fits"]

    async def test_a_newer_format_is_refused_even_by_a_running_worker(self, server, open_at, other, db):
        async with open_at(server.port, lease=0.5) as store:
            await store.create(INFO)
            await store.listen("a", holder := Holder())
            await db.execute("UPDATE headrace_format SET version = 3")
            await holder.lost.wait()
            for each in store, other:
                with pytest.raises(StoreError, match="version 3, from a newer Headrace"):
                    await each.delete("a")
            await db.execute("UPDATE headrace_format SET version = 2")
            assert await store.claim("a") == INFO

    async def test_reclaiming_space_shrinks_the_files(self, store, db):
        for info in (infos := [INFO, SessionInfo("b", "/", 1, 1)]):
            await store.create(info)
            await store.append(info, [], [os.urandom(2**22 if info is INFO else 2**15)])
            await store.release(info.session_id)
        await store.delete(infos[0].session_id)
        await store.reclaim_space()
        assert await db.fetchval("SELECT pg_total_relation_size('history')") < 2**20

    async def test_reclaiming_space_beside_a_run_frees_the_room_in_place(self, store, db):
        files = "SELECT pg_relation_filenode('history'), pg_total_relation_size('history') / 2^20"
        for info in (INFO, deleted := SessionInfo("b", "/", 1, 1)):
            await store.create(info)
        await store.append(deleted, [], [os.urandom(2**22)])
        file, _ = await db.fetchrow(files)
        await store.release("b")
        await store.delete("b")
        await store.reclaim_space()
        await store.append(INFO, [], [os.urandom(2**22)])
        assert tuple(await db.fetchrow(files)) == (file, pytest.approx(4.5, abs=0.5))


class TestBehindPgBouncer(SharedStore):
    @pytest.fixture
    def bounced(self, server, schema):
        with server.pgbouncer("session") as url:
            yield f"{url}?schema={schema}"

    @pytest.fixture
    async def store(self, bounced):
        async with open_store(bounced) as store:
            yield store

    @pytest.fixture
    async def other(self, bounced):
        async with PostgresStore(bounced) as other:
            yield other

    @pytest.fixture
    def opening(self, bounced):
        return "postgres:PostgresStore", bounced, "1"

    test_a_frozen_worker = RemoteStore.test_a_frozen_worker_never_runs_a_command_that_was_withdrawn


@pytest.mark.parametrize("mode", ["transaction", "statement"])
@pytest.mark.parametrize("settings", [{}, {"server_round_robin": 1}, {"default_pool_size": 1}])
@pytest.mark.parametrize("other_clients", [0, 3])
async def test_a_pooler_that_shares_connections_is_refused(server, db, mode, settings, other_clients):
    async def keep_busy(url):
        connection = await asyncpg.connect(url)
        try:
            while True:
                await connection.execute("SELECT pg_sleep(0.002)")
        finally:
            connection.terminate()

    with server.pgbouncer(mode, **settings) as url:
        load = [asyncio.create_task(keep_busy(url)) for _ in range(other_clients)]
        async with open_store(url) as store:
            for _ in range(5):
                with pytest.raises(StoreError, match="pool_mode=session"):
                    await store.sessions()
        await stop(load)


async def test_workers_that_start_together_make_the_tables_once(server):
    async def start(number):
        async with PostgresStore(server.url, schema='Odd "name"; --') as store:
            await store.create(SessionInfo(str(number), "/", 1, 1))
            return len(await store.sessions())

    assert max(await asyncio.gather(*map(start, range(8)))) == 8


async def test_a_role_needs_no_more_than_a_schema_of_its_own(server, schema, db):
    await db.execute(
        f"CREATE ROLE {schema} LOGIN PASSWORD '{PASSWORD}'; CREATE SCHEMA AUTHORIZATION {schema}"
    )
    url = f"{server.url.replace('headrace:', f'{schema}:')}?schema={schema}"
    async with Client(store=url, model=Script("One", "Two"), tools=[]) as client:
        async with await client.create_session() as session:
            await session.send_and_wait("First")
        async with await client.resume_session(session.session_id) as again:
            assert (await again.send_and_wait("Second")).data.content == "Two"


async def test_clients_that_name_one_url_share_their_connections(url, db):
    async def ask():
        async with Client(store=url, model=Script("Yes"), tools=[]) as client:
            session = await client.create_session()
            await session.send_and_wait("Ready?")
            backends = await db.fetchval(BACKENDS) if await all_open.wait() == 0 else 0
            await all_open.wait()
            return backends

    all_open = asyncio.Barrier(120)
    assert max(await asyncio.gather(*(ask() for _ in range(120)))) <= 7


async def test_another_programs_tables_are_left_alone(url, schema, db):
    await db.execute(f"CREATE SCHEMA {schema}; CREATE TABLE events (theirs int)")
    async with open_store(url) as store:
        with pytest.raises(StoreError, match='"events" already exists'):
            await store.sessions()
    assert await db.fetchval("SELECT count(*) FROM pg_tables WHERE schemaname = $1", schema) == 1


@pytest.mark.parametrize("change", [("headrace:", "nobody:"), ("/postgres?", "/none?"), ("=disable", "=odd")])
async def test_errors_do_not_show_the_password(url, change):
    async with open_store(url.replace(*change)) as store:
        with pytest.raises(HeadraceError) as error:
            await store.info("a")
    assert PASSWORD not in "".join(traceback.format_exception(error.value))
