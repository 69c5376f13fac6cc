"""Servers that die, forget their sessions or refuse us, and what sessions and `query()` say of them."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from aiohttp import web

from headrace import Agent, AgentClient, AgentOptions, Client
from headrace.capabilities import MCP, AbstractCapability
from headrace.capabilities.mcp import connection, opened, server
from headrace.core.conversation import Conversation
from headrace.messages import McpStatusChanged
from tests.capabilities.mcp_stub import HttpStub, stub
from tests.capabilities.scripts import Script, results
from tests.capabilities.test_mcp import assert_ended, call

pytestmark = pytest.mark.usefixtures("no_leaks")


@pytest.fixture(autouse=True)
def _quick_and_in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(server, "FIRST_BACKOFF", 0)
    monkeypatch.setattr(opened, "SECONDS_BEFORE_RETRY", 0)


class Chat:
    """A session whose model calls the tools that the test names."""

    def __init__(self):
        self.model, self.events = Script(), []

    async def call(self, *names):
        self.model.replies = [[(f"mcp__s__{name}", {}) for name in names]]
        await self.session.send_and_wait("go")
        return results(self.session.all_messages())[-len(names) :]

    def of_type(self, type):
        return [event.data for event in self.events if event.type.value == type]

    async def statuses(self, count):
        async with asyncio.timeout(20):
            while len(changes := self.of_type("session.mcp_server_status_changed")) < count:
                await asyncio.sleep(0.005)
        self.error = changes[-1].error
        return [each.status for each in changes]


@asynccontextmanager
async def chat_with(settings, **options):
    chat = Chat()
    options |= {"mcp_servers": {"s": settings}, "allowed_tools": ["mcp__s"], "on_event": chat.events.append}
    async with Client(store="memory") as client:
        chat.session = await client.create_session(model=chat.model, **options)
        yield chat


def kill():
    os.kill(pid := int(Path("pid").read_text()), signal.SIGKILL)
    return pid


async def test_a_server_that_dies_in_a_call_is_started_again_and_the_call_is_not_repeated():
    died, after = await call(stub("die", "a"), ("die", {}), ("a", {}))
    assert died.outcome == "failed" and "may have had some of its effects" in died.content
    assert after.content == "a"
    assert Path("calls").read_text().split() == ["die", "a"]
    assert_ended(Path("pid").read_text())


async def test_a_death_is_noticed_while_a_child_of_the_server_holds_its_stdout(monkeypatch):
    monkeypatch.setattr(connection, "SECONDS_BETWEEN_PINGS", 0.02)
    died, after = await call(stub("orphan", "a", call_timeout=5), ("orphan", {}), ("a", {}))
    assert "It closed the connection" in died.content and after.content == "a"
    assert Path("calls").read_text().split() == ["orphan", "a"]


async def test_a_busy_server_may_leave_pings_unanswered_while_its_call_has_time(monkeypatch):
    monkeypatch.setattr(connection, "SECONDS_BETWEEN_PINGS", 0.02)
    monkeypatch.setattr(connection, "PING_TIMEOUT", 0.02)
    (result,) = await call(stub("block"), ("block", {"seconds": 0.15}))
    assert result.content == "unblocked"


async def test_a_server_that_answers_neither_a_call_nor_a_ping_is_started_again(monkeypatch):
    monkeypatch.setattr(connection, "PING_TIMEOUT", 0.05)
    monkeypatch.setattr("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", 0.4)  # Longer than a call may take.
    hung, after = await call(stub("block", "a", call_timeout=0.3), ("block", {"seconds": 60}), ("a", {}))
    assert "within 0.3 seconds" in hung.content and "may have had some of its effects" in hung.content
    assert after.content == "a"
    assert Path("calls").read_text().split() == ["block", "a"]


async def test_a_server_that_answers_a_ping_is_kept_after_a_call_times_out():
    async with chat_with(stub("hang", "a", call_timeout=0.3)) as chat:
        assert "within 0.3 seconds" in (await chat.call("hang"))[0].content
        assert (await chat.call("a"))[0].content == "a"
        assert not chat.of_type("session.mcp_server_status_changed")


async def test_an_http_session_that_hangs_is_replaced(monkeypatch):
    monkeypatch.setattr(connection, "PING_TIMEOUT", 0.05)
    async with HttpStub("a") as http, chat_with(http.settings | {"call_timeout": 0.3}) as chat:
        http.hung_sessions = set(http.sessions)
        assert "within 0.3 seconds" in (await chat.call("a"))[0].content
        assert (await chat.call("a"))[0].content == "a"
        assert await chat.statuses(2) == ["pending", "connected"]
        assert "ping" in chat.of_type("session.mcp_server_status_changed")[0].error
        assert http.calls == ["a", "a"]


async def test_a_session_hears_of_a_death_between_prompts():
    async with chat_with(stub("a")) as chat:
        await chat.call("a")
        assert [each.status for each in chat.of_type("session.mcp_servers_loaded")[0].servers] == [
            "connected"
        ]
        kill()
        assert await chat.statuses(2) == ["pending", "connected"]
        assert (await chat.call("a"))[0].content == "a"


async def test_query_tells_of_changes_with_their_secrets_masked():
    class Hide(AbstractCapability):
        def mask(self, text):
            return text.replace("out of memory", "[REDACTED]")

    model = Script(("mcp__s__die", {}), ("mcp__s__a", {}))
    options = AgentOptions(
        model,
        mcp_servers={"s": stub("die", "a")},
        allowed_tools=["mcp__s"],
        capabilities=[Hide()],
        store="memory",
    )
    async with AgentClient(options) as client:
        await client.query("go")
        changes = [
            m.data async for m in client.receive_response() if getattr(m, "subtype", "") == "mcp_status"
        ]
        assert [(each["name"], each["status"]) for each in changes] == [("s", "pending"), ("s", "connected")]
        assert changes[0]["error"] == "It closed the connection.\n[REDACTED]"
        assert await client.get_mcp_status() == {
            "mcpServers": [{"name": "s", "status": "connected", "error": None}]
        }


async def test_a_server_that_stays_down_is_left_alone_until_it_is_wanted(monkeypatch, caplog):
    monkeypatch.setattr(server, "MAX_RECONNECTS", 2)
    async with chat_with(stub("a")) as chat:
        Path("broken").touch()
        kill()
        assert await chat.statuses(2) == ["pending", "failed"]
        assert "the database is down" in chat.error
        (refused,) = await chat.call("a")
        assert "the call was not made" in refused.content and "is not connected" in caplog.text
        Path("broken").unlink()
        assert (await chat.call("a"))[0].content == "a"
        assert await chat.statuses(3) == ["pending", "failed", "connected"]


async def test_a_server_that_did_not_start_joins_at_a_later_prompt():
    Path("broken").touch()
    async with chat_with(stub("a", hello={"instructions": "In pence."})) as chat:
        Path("broken").unlink()
        assert (await chat.call("a"))[0].content == "a"
        assert chat.of_type("session.mcp_servers_loaded")[0].servers[0].status == "failed"
        assert await chat.statuses(1) == ["connected"]
        assert "In pence." in chat.model.infos[0].instructions


def test_the_waits_double_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(server, "FIRST_BACKOFF", 1)
    for failures, longest in [(1, 0), (2, 1), (3, 2), (4, 4), (10_000, server.MAX_BACKOFF)]:
        assert 0.75 * longest <= server._backoff(failures) <= longest


@pytest.mark.parametrize("status", [404, 400])
async def test_calls_that_meet_an_expired_session_are_made_once_in_a_new_one(status):
    async with HttpStub("a", "b", "c", stale_status=status) as http, chat_with(http.settings) as chat:
        http.sessions.clear()
        assert [each.content for each in await chat.call("a", "b", "c")] == ["a", "b", "c"]
        assert sorted(http.calls) == ["a", "b", "c"] and len(http.sessions) == 1
        assert await chat.statuses(2) == ["pending", "connected"]


@pytest.mark.parametrize("status", [400, 403, 404, 429, 500])
async def test_one_refused_call_is_not_repeated_and_keeps_the_session(status):
    async def refuse(request):
        return web.Response(status=status)

    async with HttpStub("a") as http, chat_with(http.settings) as chat:
        http.interfere, sessions = refuse, set(http.sessions)
        assert f"HTTP {status}" in (await chat.call("a"))[0].content
        http.interfere = None
        assert (await chat.call("a"))[0].content == "a"
        assert http.calls == ["a", "a"] and http.sessions == sessions


@pytest.mark.parametrize("begins_to_answer", [False, True])
async def test_a_call_whose_answer_is_lost_is_not_repeated(begins_to_answer):
    async def hang_up(request):
        if begins_to_answer:  # With an id, the client tries to pick the stream up again.
            response = web.StreamResponse(headers={"content-type": "text/event-stream"})
            await response.prepare(request)
            await response.write(b"id: 1\nretry: 1\ndata:\n\n")
        http.sessions.clear()
        request.transport.close()
        return web.Response()

    async with HttpStub("a") as http, chat_with(http.settings) as chat:
        http.interfere = hang_up
        assert "may have had some of its effects" in (await chat.call("a"))[0].content
        http.interfere = None
        assert await chat.statuses(2) == ["pending", "connected"]
        assert http.calls == ["a"]


async def test_an_http_server_that_goes_away_and_comes_back():
    http = await HttpStub("a").__aenter__()
    async with chat_with(http.settings) as chat:
        await http.__aexit__()
        (down,) = await chat.call("a")
        assert "the call was not made. It cannot be reached" in down.content
        async with http:
            assert (await chat.call("a"))[0].content == "a"
    assert await chat.statuses(3) == ["pending", "failed", "connected"] and http.calls == ["a"]


async def test_a_401_says_so_at_the_start_and_later():
    async with HttpStub("a") as http:
        http.refusal = 401
        async with chat_with(http.settings) as chat:
            http.refusal = None
            await chat.call("a")
            (loaded,) = chat.of_type("session.mcp_servers_loaded")[0].servers
            assert loaded.status == "needs-auth" and "401" in loaded.error
            http.refusal = 401
            assert "401" in (await chat.call("a"))[0].content
            http.refusal = None
            assert (await chat.call("a"))[0].content == "a"
            assert await chat.statuses(3) == ["connected", "needs-auth", "connected"]


async def test_runs_that_share_the_opened_servers_each_hear_of_changes(tmp_path):
    heard, both_run, back = {}, asyncio.Barrier(2), asyncio.Event()

    class Listen(AbstractCapability):
        async def wrap_run(self, ctx, *, handler):
            events = heard[ctx.prompt] = []
            ctx.conversation.sink = lambda e: isinstance(e, McpStatusChanged) and events.append(e.status)
            if ctx.prompt != "earlier":
                await both_run.wait()
            if ctx.prompt == "bystander":
                await back.wait()
            return await handler()

    async with MCP({"s": stub("die", "a")}).for_conversation(Conversation("id", tmp_path)) as shared:

        async def run(prompt, *names):
            model = Script(*((f"mcp__s__{name}", {}) for name in names))
            run = await Agent(model, capabilities=[shared, Listen()], allowed_tools=["mcp__s"]).run(prompt)
            if prompt == "killer":
                back.set()
            return results(run.all_messages())[-1].content

        assert await run("earlier", "a") == "a"
        assert await asyncio.gather(run("killer", "die", "a"), run("bystander", "a")) == ["a", "a"]
    assert heard == {"earlier": [], "killer": ["pending", "connected"], "bystander": ["pending", "connected"]}
