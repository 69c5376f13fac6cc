"""The rules that every store must keep, as tests."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable

from msgspec.structs import replace

from ..core.store import Entry, SessionInfo, Store
from ..exceptions import SessionBusy, SessionNotFound, StoreError


def _info(
    session_id: str = "a", modified: float = 1.0, cwd: str = "/p", user: str | None = None
) -> SessionInfo:
    return SessionInfo(session_id, cwd, 1.0, modified, user=user)


async def _refused(error: type[Exception], attempt: Awaitable[object]) -> bool:
    try:
        await attempt
    except error:
        return True
    return False


class StoreConformance:
    """Subclass it as `TestMyStore` under pytest-asyncio, with two fixtures.

    `store` is empty and open. `other` is the same data as another process would open it.
    """

    async def test_events_are_read_by_cursor(self, store: Store, other: Store) -> None:
        await store.create(info := _info())
        entries = [Entry(cursor, b"\x00\xff%d" % cursor) for cursor in (1, 2, 9, 10, 2**40)]
        await store.append(info, entries[:2], [])
        await store.append(info, entries[2:], [])
        assert await other.events("a", 0, 100) == entries
        assert await other.events("a", 2, 2) == entries[2:4]
        assert await other.events("a", 5, 1) == entries[2:3]
        assert await other.events("a", 2**40, 100) == []

    async def test_history_and_info_are_kept(self, store: Store, other: Store) -> None:
        await store.create(info := _info())
        records = [b"%d" % number for number in range(3000)]
        await store.append(info, [], records[:1])
        await store.append(info := replace(info, summary="é 潮", cursor=7, closed=False), [], records[1:])
        assert await other.history("a") == records
        assert await other.info("a") == info

    async def test_sessions_are_kept_apart(self, store: Store) -> None:
        names = "a", "a:events", "A"
        for name in names:
            await store.create(_info(name))
            await store.append(_info(name), [Entry(1, name.encode())], [name.encode()])
        for name in names:
            assert await store.events(name, 0, 9) == [Entry(1, name.encode())]
            assert await store.history(name) == [name.encode()]

    async def test_an_id_is_taken_once(self, store: Store, other: Store) -> None:
        await store.create(_info())
        await store.release("a")
        assert await _refused(StoreError, other.create(_info(cwd="/other")))
        assert (await store.info("a")).cwd == "/p"

    async def test_one_holder_at_a_time(self, store: Store, other: Store) -> None:
        await store.create(info := _info())
        assert await other.is_claimed("a")
        assert await _refused(SessionBusy, other.claim("a"))
        assert await _refused(SessionBusy, store.claim("a"))
        await store.release("a")
        assert not await other.is_claimed("a")
        assert await _refused(SessionBusy, store.append(info, [Entry(1, b"late")], [b"late"]))
        assert await other.claim("a") == info
        assert await other.events("a", 0, 9) == []
        assert await other.history("a") == []

    async def test_a_race_for_a_claim_has_one_winner(self, store: Store, other: Store) -> None:
        await store.create(_info())
        await store.release("a")
        lost = await asyncio.gather(*(_refused(SessionBusy, each.claim("a")) for each in [store, other] * 4))
        assert lost.count(False) == 1

    async def test_listing_is_newest_first_and_filtered(self, store: Store) -> None:
        for info in _info("a", 1), _info("b", 2, cwd="/q"), _info("c", 3, user="ann"):
            await store.create(info)
        await store.append(_info("a", 4), [], [])
        assert [info.session_id for info in await store.sessions()] == ["a", "c", "b"]
        assert [info.session_id for info in await store.sessions(cwd="/q", limit=1)] == ["b"]
        assert [info.session_id for info in await store.sessions(user="ann")] == ["c"]
        assert [info.session_id for info in await store.sessions(limit=2)] == ["a", "c"]

    async def test_deleting_leaves_nothing(self, store: Store, other: Store) -> None:
        await store.create(info := _info())
        await store.append(info, [Entry(1, b"x")], [b"x"])
        assert await _refused(SessionBusy, other.delete("a"))
        await store.release("a")
        await other.delete("a")
        assert await store.sessions() == []
        await store.create(info)
        assert await store.events("a", 0, 9) == []
        assert await store.history("a") == []

    async def test_an_unknown_session_is_not_found(self, store: Store) -> None:
        for method in store.info, store.claim, store.delete:
            assert await _refused(SessionNotFound, method("nobody"))

    async def test_a_waiting_reader_is_woken(self, store: Store, other: Store) -> None:
        await store.create(info := _info())
        waiting = asyncio.create_task(other.wait("a", 0))
        await asyncio.sleep(0.01)
        await store.append(replace(info, cursor=1), [Entry(1, b"x")], [])
        await waiting
        assert await other.events("a", 0, 9) == [Entry(1, b"x")]
