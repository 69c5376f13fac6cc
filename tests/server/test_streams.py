# ruff: noqa: SIM117
import asyncio
import random
import signal
from contextlib import aclosing

from headrace import Client
from tests.loopback import STALL, Loopback, Pause, deltas, text
from tests.server.support import (
    Caller,
    client,
    data,
    serve_process,
    serving,
    slowly,
    streamed,
    until,
    view_fitfully,
)

WORDS = [f"w{number}é\n " for number in range(60)]


async def test_a_viewer_with_no_cursor_gets_the_session_from_its_start(no_leaks):
    async with Loopback(text("Hel", "lo")) as provider, serving(provider) as caller:
        events = await caller.until(path := await caller.start("Hi"))
        assert events[0]["type"] == "session.start"
        assert streamed(events) == streamed(await caller.until(path)) == "Hello"
        _, listed = await caller.call("GET", "/sessions")
        assert [each["summary"] for each in listed["sessions"]] == ["Hi"]


async def test_every_cursor_gives_exactly_the_rest_also_after_a_restart(tmp_path):
    store = tmp_path / "s.db"
    async with Loopback(slowly(WORDS[:12]) + text()) as provider:
        async with serving(provider, store=store) as caller:
            async with aclosing(caller.events(path := await caller.start())) as viewer:
                live = await until(viewer, "session.tools_updated")
                await caller.post(f"{path}/messages", {"prompt": "Hi"})
                live += await until(viewer)
        async with serving(provider, store=store) as caller:
            for index, event in enumerate(live[:-1]):
                rest = await caller.until(path, after=event["cursor"])
                assert streamed(live[: index + 1] + rest) == "".join(WORDS[:12])


async def test_viewers_that_reconnect_at_random_get_exact_text():
    async with Loopback(slowly(WORDS) + text()) as provider, serving(provider) as caller:
        path = await caller.start("Hi")
        texts = await asyncio.gather(
            *(view_fitfully([caller], path, random.Random(seed)) for seed in range(10))
        )
        assert set(texts) == {"".join(WORDS)}


async def test_a_stalled_viewer_holds_nobody_back_and_loses_nothing():
    words = [f"{number:>20000}" for number in range(300)]  # More than the sockets hold.
    async with Loopback(text(*words)) as provider, serving(provider) as caller:
        async with aclosing(caller.events(path := await caller.start())) as stalled:
            await anext(stalled)
            await caller.post(f"{path}/messages", {"prompt": "Hi"})
            assert streamed(await caller.until(path, "assistant.usage")) == "".join(words)
            assert streamed(await until(stalled, "assistant.usage")) == "".join(words)


async def test_abort_keeps_the_partial_reply_and_the_session_goes_on():
    async with Loopback([*deltas("Hel"), STALL], text("Again")) as provider, serving(provider) as caller:
        await caller.until(path := await caller.start("Hi"), "assistant.message_delta")
        await caller.post(f"{path}/abort")
        events = await caller.until(path)
        assert [(each["content"], each["finish_reason"]) for each in data(events, "assistant.message")] == [
            ("Hel", "interrupted")
        ]
        await caller.post(f"{path}/messages", {"prompt": "More"})
        assert streamed(await caller.until(path, after=events[-1]["cursor"])) == "Again"


async def test_a_quiet_stream_has_heartbeats():
    async with Loopback() as provider, serving(provider, limits={"heartbeat": 0.01}) as caller:
        async with caller.request("GET", f"{await caller.start()}/events") as response, asyncio.timeout(5):
            for _ in range(3):
                await response.content.readuntil(b":\n\n")
            assert not response.content.at_eof()


async def test_a_stream_outlasts_the_unloading_of_its_session(no_leaks):
    async with Loopback(text("One"), text("Two")) as provider:
        async with serving(provider, limits={"idle_timeout": 0.03}) as caller:
            async with aclosing(caller.events(path := await caller.start("Hi"))) as viewer:
                assert streamed(await until(viewer, "session.shutdown")) == "One"
                await caller.post(f"{path}/messages", {"prompt": "More"})
                assert streamed(await until(viewer)) == "Two"
        assert [each["content"] for each in provider.requests[1].json["messages"]] == ["Hi", "One", "More"]


async def test_shutdown_tells_viewers_and_ends_their_streams(no_leaks):
    async with Loopback([*deltas("Hel"), STALL]) as provider, serving(provider) as caller:
        viewer = caller.events(path := await caller.start("Hi"))
        await until(viewer, "assistant.message_delta")
        await caller.app.__aexit__()
        rest = [event async for event in viewer]
        assert data(rest, "abort") == [{"reason": "shutdown"}]
        assert data(rest, "session.shutdown")
        assert (await caller.call("POST", f"{path}/messages", {"prompt": "More"}))[0] == 503


async def test_a_session_held_by_another_program_is_shown_live_but_takes_no_commands(tmp_path):
    from headrace.stores import SQLiteStore

    theirs = SQLiteStore(tmp_path / "s.db")
    theirs.write_delay = 0.01
    async with Loopback([*deltas("Hel"), STALL]) as provider, serving(provider, store=theirs.path) as caller:
        async with Client(store=theirs, model=provider.model(), builtin_tools=False) as other:
            session = await other.create_session(streaming=True)
            await session.send("Hi")
            path = f"/sessions/{session.session_id}"
            assert streamed(await caller.until(path, "assistant.message_delta")) == "Hel"
            assert (await caller.call("POST", f"{path}/messages", {"prompt": "More"}))[0] == 409
            assert (await caller.call("POST", f"{path}/abort"))[0] == 409


async def test_deleting_stops_the_run_and_ends_the_stream():
    async with Loopback([*deltas("Hel"), STALL]) as provider, serving(provider) as caller:
        viewer = caller.events(path := await caller.start("Hi"))
        await until(viewer, "assistant.message_delta")
        assert await caller.call("DELETE", path) == (200, {})
        assert data([event async for event in viewer], "abort")
        assert (await caller.call("GET", path))[0] == 404


async def test_serve_prints_a_link_and_a_signal_lets_the_run_finish():
    go_on = asyncio.Event()
    async with Loopback([*deltas("Hel"), Pause(go_on), *text("lo")]) as provider, client() as http:
        with serve_process(provider, token=None) as process:
            assert process.url.startswith("http://127.0.0.1:")
            assert (await Caller(http, process.url).call("GET", "/sessions"))[0] == 401
            caller = Caller(http, process.url, process.link.partition("#token=")[2])
            viewer = caller.events(await caller.start("Hi"))
            seen = await until(viewer, "assistant.message_delta")
            process.send_signal(signal.SIGINT)
            go_on.set()
            assert streamed(seen + [event async for event in viewer]) == "Hello"
            assert await asyncio.to_thread(process.wait) == 0
