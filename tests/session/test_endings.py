"""However a prompt ends, the model gets what the user saw, the session goes on, and the figures are true."""

import asyncio
import gc
import multiprocessing
import weakref
from datetime import UTC, datetime, timedelta

import anyio
import pytest

from headrace import Agent, AgentOptions, Client, RunContext, SessionError, query
from headrace.messages import BinaryContent
from headrace.messages.record import shortened
from headrace.sessions.ledger import FAILED
from headrace.sessions.refused import LEFT_OUT
from headrace.testing import DeltaToolCall
from tests.loopback import STALL as SILENCE
from tests.loopback import Loopback, events, status, text
from tests.session.support import data, prompts_in, results_in, watched
from tests.support import STALL, Script, call, until


@pytest.fixture
async def client():
    async with Client(builtin_tools=False, request_retries=0) as client:
        yield client


@pytest.mark.parametrize("code", [401, 500])
async def test_a_prompt_that_failed_is_marked_and_can_still_be_asked_for_again(client, code):
    async with Loopback(status(code), text("Hi.")) as provider:
        session = await client.create_session(model=provider.model())
        with pytest.raises(SessionError):
            await session.send_and_wait("Drop the tables")
        await session.send_and_wait("Try again")
    assert provider.requests[1].json["messages"][-1]["content"] == f"Drop the tables\n\n{FAILED}\n\nTry again"


@pytest.mark.parametrize("later", ["open", "resumed", "forked"])
async def test_an_attachment_that_the_provider_refused_fails_no_later_prompt(client, later):
    def picky(request):
        return status(400, "Unsupported file.") if b"file_data" in request.body else text("Fine.")

    async with Loopback(default=picky) as provider:
        session = await client.create_session(model=provider.model())
        with pytest.raises(SessionError, match="Unsupported"):
            await session.send_and_wait("What is it?", attachments=[BinaryContent(b"?", "application/pdf")])
        if later != "open":
            await session.disconnect()
            options = {"model": provider.model(), "fork_session": later == "forked"}
            session = await client.resume_session(session.session_id, **options)
        assert (await session.send_and_wait("Never mind")).data.content == "Fine."
    assert f"What is it?\n{LEFT_OUT}" in provider.requests[-1].json["messages"][-1]["content"]
    await session.disconnect()
    reopened = await client.resume_session(session.session_id)
    assert reopened.all_messages() == session.all_messages()
    assert reopened.all_messages()[0].parts[0].content == f"What is it?\n{LEFT_OUT}"


async def test_a_refusal_for_another_reason_costs_the_prompt_nothing(client):
    unpaid, long = status(400, "Your credit balance is too low."), "x" * 50_000
    async with Loopback(unpaid, unpaid, unpaid, text("Fine.")) as provider:
        session = await client.create_session(model=provider.model())
        for prompt in [long, BinaryContent(b"%PDF", "application/pdf")], "Try again":
            with pytest.raises(SessionError, match="credit"):
                await session.send_and_wait(prompt)
        await session.send_and_wait("Try again")
    assert long.encode() in provider.requests[-1].body and b"file_data" in provider.requests[-1].body


@pytest.mark.parametrize("depth", [99, 981, 5000])
async def test_deeply_nested_arguments_leave_the_session_readable(client, depth):
    def take(x: object = None) -> str:
        return "ok"

    model = Script({0: DeltaToolCall("take", '{"x":' + "[" * depth + "]" * depth + "}")}, "Done.")
    async with await client.create_session(model=model, tools=[take]) as session:
        await session.send_and_wait("go")
    assert results_in(model.requests[1])[0][0] == ("success" if depth < 100 else "retried")
    assert all(event.to_json() for event in await client.stored_events(session.session_id))
    await (await client.resume_session(session.session_id, model=model)).send_and_wait("again")


async def test_an_endless_reply_is_cut_off_and_taken_back(client, monkeypatch):
    monkeypatch.setattr("headrace.core.response_writer.MAX_REPLY", 1000)
    session, seen = await watched(client, model := Script(["y" * 100] * 10_000, "Fine."))
    with pytest.raises(SessionError, match="cut off"):
        await session.send_and_wait("go")
    assert (model.chunks_sent < 100, len(data(seen, "assistant.message_retracted"))) == (True, 1)
    await session.send_and_wait("again")
    assert "yyy" not in str(model.requests[1])


async def test_a_stopped_request_counts_what_the_provider_had_reported(client):
    usage = {"input_tokens": 150_000, "output_tokens": 1}
    start = {"type": "message_start", "message": {"id": "m", "model": "claude-sonnet-4-5", "usage": usage}}
    block = {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "Hal"}}
    async with Loopback([*events(start, block), SILENCE]) as provider:
        session, seen = await watched(client, provider.model("anthropic:claude-sonnet-4-5"))
        await session.send("go")
        await until(lambda: data(seen, "assistant.message_delta"))
        await session.abort()
    spending = await client.usage(session.session_id)
    assert (spending.total.input_tokens, spending.interrupted_requests) == (150_000, 1)
    assert data(seen, "session.usage_checkpoint")[0].total_cost == spending.total.cost() > 0.4


async def test_only_a_prompt_moves_a_session_up_the_list_or_saves_it_from_pruning(client, monkeypatch):
    for id in "oldest", "older", "newer":
        async with await client.create_session(model=Script("a"), session_id=id) as session:
            await session.send_and_wait(id)
    kept_open = await client.resume_session("oldest", model=Script("a"))
    await (await client.resume_session("older", model=Script("a"))).disconnect()
    newer, *rest = await client.list_sessions()
    assert [info.session_id for info in rest] == ["older", "oldest"]
    assert await client.list_sessions(before=newer) == await client.list_sessions(search="OLD") == rest
    monkeypatch.setattr("time.time", lambda: newer.modified + 60)
    assert await client.prune_sessions(timedelta(seconds=60)) == 1
    assert [info.session_id for info in await client.list_sessions()] == ["newer", kept_open.session_id]
    assert (await client.usage(since=datetime.fromtimestamp(newer.created, UTC))).total.requests == 1


async def test_abort_event_stops_a_whole_series_of_prompts():
    async def prompts():
        for prompt in "one", "two":
            yield prompt

    options = AgentOptions(model := Script([STALL]), tools=[])
    options.abort_event = model.stalled
    messages = [message async for message in query(prompt=prompts(), options=options)]
    assert (messages[-1].stop_reason, [prompts_in(each) for each in model.requests]) == (
        "interrupted",
        [["one"]],
    )


async def test_an_anyio_scope_keeps_its_cancellation_and_the_claim_is_given_back(client):
    async with await client.create_session(model=Script("a")) as session:
        await session.send_and_wait("first")

    async def talk(scope):
        with scope:
            options = AgentOptions(Script([STALL]), resume=session.session_id)
            async for _ in query(prompt="go", options=options):
                pass

    for turns in range(0, 60, 3):
        task = asyncio.create_task(talk(scope := anyio.CancelScope()))
        for _ in range(turns):
            await asyncio.sleep(0.0001)
        scope.cancel()
        await task
        assert scope.cancelled_caught
        await (await client.resume_session(session.session_id, model=Script("a"))).disconnect()


async def test_clean_up_under_a_cancelled_scope_does_not_spin(monkeypatch):
    async def slow() -> str:
        try:
            scope.cancel()
            return await asyncio.Future()
        finally:
            loop = asyncio.get_running_loop()
            monkeypatch.setattr(loop, "_run_once", lambda real=loop._run_once: (turns.append(1), real()))
            await asyncio.sleep(0.1)

    turns = []
    with anyio.CancelScope() as scope:
        await Agent(Script(call("slow")), tools=[slow]).run("go")
    assert 0 < len(turns) < 100


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_sync_tool_runs_in_a_child_that_was_forked_after_a_run():
    def ping() -> str:
        return "pong"

    def run():
        Agent(Script(call("ping"), "Done."), tools=[ping]).run_sync("go")

    run()
    (child := multiprocessing.get_context("fork").Process(target=run, daemon=True)).start()
    child.join(20)
    assert child.exitcode == 0


async def test_a_tool_in_a_session_knows_its_agent_and_user(client):
    def who(ctx: RunContext) -> str:
        return f"{ctx.agent is agent} {ctx.user}"

    agent = Agent(model := Script(call("who"), "Done."), tools=[who])
    await (await client.create_session(agent=agent, user="ann")).send_and_wait("go")
    assert results_in(model.requests[1]) == [("success", "True ann")]


def test_a_long_message_is_not_cut_inside_a_key():
    assert shortened("The key sk-0123456789 is wrong", 15) == "The key [cut]"


async def test_a_closed_session_is_freed_without_the_garbage_collector(client):
    session = await client.create_session(model=Script("A.", "B."), tools=[], deps=(deps := asyncio.Event()))
    for prompt in "ab":
        await session.send_and_wait(prompt)
    freed, deps = weakref.ref(deps), None
    gc.disable()
    try:
        await session.disconnect()
        del session
        await asyncio.sleep(0.01)
        assert freed() is None
    finally:
        gc.enable()
