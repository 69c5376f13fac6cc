"""Viewers of a session that opens and closes, in their own client or in another."""

import asyncio
import random

import pytest

from headrace import Client
from headrace.core.tasks import stop
from headrace.exceptions import SessionNotFound
from headrace.sessions.stored import read_events
from headrace.stores import MemoryStore
from tests.session.support import data
from tests.support import Script, until


@pytest.fixture
def store():
    store = MemoryStore()
    store.poll_interval = store.write_delay = 0.001
    return store


def view(client, id):
    async def read():
        async for batch in client.watch(id):
            events.extend(batch)

    events = []
    return asyncio.create_task(read()), events


def text_of(events):
    return "".join(each.delta_content for each in data(events, "assistant.message_delta"))


async def say(client, chunks, **options):
    async with await client.create_session(model=Script(chunks), streaming=True, **options) as session:
        await session.send_and_wait("Go")
    return session


@pytest.mark.parametrize("seed", range(8))
async def test_viewers_come_and_go_while_the_session_changes_hands(store, seed, no_leaks):
    rng, said = random.Random(seed), "Hello."
    async with Client(store=store) as here, Client(store=store) as there:
        id = (await say(there, [said])).session_id
        viewers = [view(here, id) for _ in range(3)]
        for turn in range(6):
            chunks = [f" {turn}.{number}" for number in range(rng.choice([1, 20, 400]))]
            saying = asyncio.create_task(say(rng.choice([here, there]), chunks, resume=id))
            for _ in range(rng.randrange(60)):
                await asyncio.sleep(0)
            # The oldest viewer is the likeliest to be reading the store for the others.
            await stop([viewers.pop(0)[0]])
            viewers.append(view(here, id))
            last, said = await saying, said + "".join(chunks)
        await until(lambda: all(events and events[-1].cursor == last.cursor for _, events in viewers))
        await stop(task for task, _ in viewers)
    for _, events in viewers:
        cursors = [event.cursor for event in events]
        assert (text_of(events), cursors) == (said, sorted(set(cursors)))


async def test_a_closed_session_is_read_to_its_own_end_only(store):
    async with Client(store=store) as client:
        first = await say(client, ["One."])
        await first.read(0)
        await say(client, ["Two."], resume=first.session_id)
        assert text_of([event async for event in first]) == "One."


async def test_an_id_that_is_used_again_shows_nothing_of_the_deleted_session(store):
    async with Client(store=store) as client:
        deleted = await say(client, ["Private."], session_id="chat")
        await deleted.read(0)
        await client.delete_session("chat")
        new = await say(client, ["New."], session_id="chat")
        task, events = view(client, "chat")
        await until(lambda: events and events[-1].cursor == new.cursor)
        await stop([task])
    assert text_of(events) == "New."


@pytest.mark.parametrize("chunks", [1, 400])
@pytest.mark.parametrize("made_here", [True, False])
async def test_viewers_of_a_deleted_session_all_end_and_see_nothing_of_the_next(store, made_here, chunks):
    async def wait(*_):
        waits.append(1)
        await woken.wait()

    store.wait, waits, woken = wait, [], asyncio.Event()
    async with Client(store=store) as here, Client(store=store) as there:
        await say(there, ["Ann's."], session_id="chat", user="ann")
        viewers = [view(here, "chat") for _ in range(5)]
        await until(lambda: waits and all(events for _, events in viewers))
        await there.delete_session("chat")
        maker = here if made_here else there
        new = await maker.create_session(
            model=Script(["Bob's."] * chunks), streaming=True, session_id="chat", user="bob"
        )
        await new.send_and_wait("Go")
        woken.set()
        async with asyncio.timeout(10):
            ends = await asyncio.gather(*(task for task, _ in viewers), return_exceptions=True)
    assert [type(end) for end in ends] == [SessionNotFound] * 5
    assert ([text_of(events) for _, events in viewers], len(waits)) == (["Ann's."] * 5, 1)


async def test_a_long_replay_stops_where_its_session_was_deleted(store):
    async with Client(store=store) as client:
        await say(client, ["Ann's."], session_id="chat")
        info = await client.get_session_metadata("chat")
        await client.delete_session("chat")
        await say(client, ["Bob's."], session_id="chat")
        with pytest.raises(SessionNotFound):
            await anext(read_events(store, info))
