"""A server with many users, and staff who answer for them."""

import asyncio
import base64
import logging
import re
from contextlib import aclosing

import aiohttp
import pytest

from headrace import Agent, Client, Hooks, RunContext, Tool
from headrace.exceptions import SessionBusy
from headrace.server import OWNER, Staff, bearer_token
from tests.loopback import Loopback, text
from tests.server.support import data, serving, streamed, until
from tests.session.support import prompts_in, results_in
from tests.support import STALL, Script, call

PASSWORD = "postgres://app:hunter2@db"


def authenticate(connection):
    token = bearer_token(connection)
    return {"owner": OWNER, "staff": Staff("staff-1")}.get(token, token)


def served(agent, **options):
    return serving(None, agent, **{"authenticate": authenticate} | options)


def refunding(ran, approver="staff"):
    async def refund(ctx: RunContext, amount: int) -> str:
        ran.append((ctx.user, ctx.deps, amount))
        return "Refunded."

    return Tool(refund, requires_approval=approver)


def chat(id, words):
    return {"id": id, "messages": [{"role": "user", "parts": [{"type": "text", "text": words}]}]}


async def request_of(caller, path):
    return (await caller.until(path, "permission.requested"))[-1]["data"]["request_id"]


@pytest.mark.parametrize("kind", ["sync", "async"])
async def test_each_user_has_their_own_agent_and_callbacks_know_who_asks(kind):
    def agent_for(user):
        def allow(name, arguments, context):
            seen.append((context.user, context.deps))
            return True

        hooks = Hooks(pre_tool_use=lambda ctx, input: seen.append((ctx.user, ctx.deps)))
        model, tools = Script(call("refund", amount=1), f"For {user}."), [refunding(ran)]
        return Agent(model, deps=f"{user}'s", tools=tools, can_use_tool=allow, capabilities=[hooks])

    async def later(user):
        return agent_for(user)

    ran, seen = [], []
    async with served(agent_for if kind == "sync" else later) as caller:
        for user in "ann", "bob":
            assert (
                streamed(await caller.named(user).until(await caller.named(user).start("Hi")))
                == f"For {user}."
            )
    assert ran == [("ann", "ann's", 1), ("bob", "bob's", 1)]
    assert seen == [("ann", "ann's")] * 2 + [("bob", "bob's")] * 2


async def test_a_function_that_fails_for_one_user_tells_only_the_log(caplog):
    async with served(lambda user: Agent(Script("Hi")) if user == "ann" else {}[PASSWORD]) as caller:
        status, reply = await caller.named("bob").call("POST", "/sessions")
        assert (status, "hunter2" in str(reply), "hunter2" in caplog.text) == (500, False, True)
        assert await caller.named("ann").start("Hi")


async def test_two_users_can_each_call_a_chat_by_one_name():
    async with served(Agent(model := Script("Yes."))) as caller:
        for user, words in [("ann", "a1"), ("bob", "b1"), ("ann", "a2"), ("bob", "b2")]:
            async with caller.named(user).request("POST", "/vercel", json=chat("chat", words)) as response:
                assert "Yes." in await response.text()
        for user in "ann", "bob":
            listed = (await caller.named(user).call("GET", "/sessions"))[1]["sessions"]
            assert [(each["session_id"], each["summary"]) for each in listed] == [("chat", f"{user[0]}1")]
    assert [prompts_in(request) for request in model.requests[2:]] == [["a1", "a2"], ["b1", "b2"]]


async def test_staff_approve_after_a_restart_and_the_user_cannot(tmp_path):
    ran, store = [], tmp_path / "s.db"
    agent = Agent(Script(call("refund", amount=5), "Done."), tools=[refunding(ran)])
    async with served(agent, store=store) as caller:
        ann = caller.named("ann")
        request = await request_of(ann, path := await ann.start("Refund me"))
        assert (await ann.call("POST", f"{path}/permissions/{request}", {"behavior": "allow"}))[0] == 403
        assert (await ann.call("POST", f"{path}/answers/{request}", {"result": True}))[0] == 403
    async with served(agent, store=store) as caller:
        staff = caller.named("staff")
        (question,) = (await staff.call("GET", "/questions"))[1]["questions"]
        assert (question["user"], question["request_id"]) == ("ann", request)
        assert (await caller.named("bob").call("GET", "/questions"))[1]["questions"] == []
        await staff.post(f"/sessions/{question['session_id']}/permissions/{request}", {"behavior": "allow"})
        events = await staff.until(path)
        assert (await staff.call("POST", f"{path}/messages", {"prompt": "As Ann"}))[0] == 404
    assert (ran, data(events, "permission.completed")[0]["answered_by"]) == ([("ann", None, 5)], "staff-1")
    assert not data(events, "session.error")


async def test_a_session_that_only_waits_is_put_away(monkeypatch):
    monkeypatch.setattr("headrace.server.hub.LINGER", 0)
    agent = Agent(Script(call("refund", amount=5), "Done."), tools=[refunding([], True)])
    async with served(agent, limits={"idle_timeout": 0.5}) as caller:
        ann, hub = caller.named("ann"), caller.app._hub
        request = await request_of(ann, path := await ann.start("Refund me"))
        while hub.sessions:
            await asyncio.sleep(0.01)
        assert not await hub.store.is_claimed(path.rpartition("/")[2])
        await ann.post(f"{path}/permissions/{request}", {"behavior": "allow"})
        assert streamed(await ann.until(path)) == "Done."


@pytest.mark.parametrize(
    ("approver", "caller_name", "status"),
    [("owner", "ann", None), ("staff", "ann", 403), ("user", "ann", 200), ("owner", "owner", 200)],
)
async def test_who_may_approve_a_built_in_tool(tmp_path, approver, caller_name, status):
    agent = Agent(Script(call("Bash", command="touch made"), "Done."), tools=["Bash"], cwd=tmp_path)
    async with served(agent, builtin_approver=approver) as server:
        caller = server.named(caller_name)
        request = await request_of(caller, path := await caller.start("Go"))
        given, _ = await caller.call("POST", f"{path}/permissions/{request}", {"behavior": "allow"})
        assert given == (status or 409)
        if given != 403:
            await caller.until(path)
    assert (tmp_path / "made").exists() == (status == 200)


async def test_a_user_is_told_nothing_of_the_servers_insides(tmp_path, caplog):
    def look() -> str:
        raise ConnectionError(PASSWORD)

    agent = Agent(Script(call("look")), tools=[look], instructions="The secret rule.", cwd=tmp_path)
    async with served(agent) as caller:
        seen = {
            name: str(await caller.named(name).until(await caller.named(name).start("Hi")))
            for name in ("ann", "staff", "owner")
        }
    for private in "hunter2", "The secret rule.", str(tmp_path):
        assert [private in each for each in seen.values()] == [False, False, True]
    reference = re.search(r"Reference: ([\w-]+)", seen["ann"])[1]
    (logged,) = [each for each in caplog.records if reference in each.getMessage()]
    assert (logged.levelno, PASSWORD in str(logged.exc_info[1])) == (logging.ERROR, True)


BODIES = {
    "messages": {"prompt": "Hi"},
    "rewind": {"message_id": "{message_id}"},
    "rewind_files": {"message_id": "{message_id}"},
    "permissions": {"behavior": "allow"},
    "answers": {"result": True},
}
PUBLIC = {"/", "/static/{file:path}", "/health/live", "/health/ready"}


@pytest.mark.parametrize("stranger", [None, "bob", "owner"])
async def test_every_route_gives_a_stranger_nothing_of_a_users(stranger):
    """The routes come from the app itself, so a new one is tried too."""
    ran = []
    model = Script(["Private", call("refund", amount=5)], "Other")
    async with served(Agent(model, tools=[refunding(ran, True)])) as server:
        ann, other = server.named("ann"), server.named(stranger)
        request = await request_of(ann, path := await ann.start("Private"))
        queued = (await ann.post(f"{path}/messages", {"prompt": "Private"}))["message_id"]
        id, before = path.rpartition("/")[2], await ann.call("GET", path)
        values = {"id": id, "request_id": request, "message_id": queued, "user:path": "ann"}
        approval = {"type": "tool-refund", "state": "approval-responded"}
        approval["approval"] = {"id": request, "approved": True}
        resume = [{"interruptId": request, "status": "resolved", "payload": {"approved": True}}]
        special = {
            "/vercel": [{"id": id, "messages": [{"role": "assistant", "parts": [approval]}]}],
            "/ag-ui": [{"threadId": id, "runId": "1", "messages": [], "resume": resume}],
        }
        routes = [route for route in server.app._app.routes if route.path not in PUBLIC]
        assert len(routes) > 20
        for route in routes:
            url = re.sub(r"{(.*?)}", lambda name: values[name[1]], route.path)
            if not (methods := getattr(route, "methods", None)):
                with pytest.raises(aiohttp.WSServerHandshakeError):
                    await other.http.ws_connect(other.url + url, headers=other.headers)
                continue
            (method,) = methods - {"HEAD"}
            body = next((BODIES[word] for word in url.split("/") if word in BODIES), None)
            body = body and {key: queued if value == "{message_id}" else value for key, value in body.items()}
            bodies = special.get(url) or [{"title": "Mine"} if method == "PATCH" else body]
            for query in "", "?user=ann", "?user=*":
                async with other.request(method, url + query, json=bodies[0]) as response:
                    said, about_ann = await response.text(), "{" in route.path or url in special
                    assert response.status in ((403, 404, 204) if about_ann else (200, 201, 403)) or (
                        response.status == 401 and not stranger
                    ), (method, url)
                    assert stranger or response.status == 401
                    assert not re.search(f'Private|{id}|{request}|"ann"', said), (method, url)
        assert (await ann.call("GET", path), ran, len(model.requests)) == (before, [], 1)


async def test_a_stream_ends_once_its_credentials_no_longer_pass():
    tokens = {"t": "ann"}
    check = {"authenticate": lambda connection: tokens.get(bearer_token(connection))}
    async with served(Agent(Script("Hi")), limits={"heartbeat": 0.02}, **check) as server:
        caller = server.named("t")
        path = await caller.start("Hi")
        socket = await caller.http.ws_connect(f"{caller.url}{path}/ws", headers=caller.headers)
        async with aclosing(caller.events(path)) as events, socket:
            await until(events)
            tokens.clear()
            assert [event async for event in events] == []
            assert [frame async for frame in socket] and socket.close_code == 1008


async def test_sessions_are_searched_paged_added_up_and_deleted_for_each_user():
    async with (
        Loopback(default=text("Yes.")) as provider,
        serving(provider, authenticate=authenticate) as server,
    ):
        ann, bob, staff = map(server.named, ("ann", "bob", "staff"))
        for caller, prompt in [(ann, "Tides 1"), (ann, "Bees"), (ann, "TIDES 2"), (bob, "Tides 3")]:
            await caller.until(path := await caller.start(prompt))
        _, page = await ann.call("GET", "/sessions?search=tides&limit=1")
        _, rest = await ann.call("GET", f"/sessions?search=tides&before={page['next']}")
        assert [each["summary"] for each in page["sessions"] + rest["sessions"]] == ["TIDES 2", "Tides 1"]

        await bob.post(f"{path}/fork")
        _, used = await staff.call("GET", "/usage?user=*")
        assert {each["user"]: each["input_tokens"] for each in used["users"]} == {"ann": 30, "bob": 10}
        assert (await bob.call("GET", f"{path}/usage"))[1]["output_tokens"] == 5
        assert (await ann.call("GET", "/usage?until=2020-01-01"))[1]["requests"] == 0
        assert (await ann.call("GET", "/usage?since=soon"))[0] == 400

        assert await ann.call("DELETE", "/users/ann") == (200, {"deleted": 3})
        _, left = await staff.call("GET", "/sessions?user=*")
        assert [each["user"] for each in left["sessions"]] == ["bob", "bob"]


async def test_a_session_keeps_the_apps_metadata_and_a_key_runs_a_prompt_once():
    async with served(Agent(model := Script("Yes."))) as server:
        ann = server.named("ann")
        path = "/sessions/" + (await ann.post("/sessions", {"metadata": {"order": 7}}))["session_id"]
        twice = [
            ann.call("POST", f"{path}/messages", {"prompt": "Hi"}, headers={"idempotency-key": "k"})
            for _ in range(2)
        ]
        first, second = await asyncio.gather(*twice)
        await ann.until(path)
        assert (first, len(model.requests)) == (second, 1)
        assert (await ann.call("GET", path))[1]["metadata"] == {"order": 7}


@pytest.mark.parametrize(
    ("name", "media_type", "content", "status"),
    [
        ("notes.csv", "application/vnd.ms-excel", b"\xef\xbb\xbfa,b\r\n", 202),
        ("scan.pdf", "Application/PDF", b"%PDF", 202),
        ("all.zip", "application/zip", b"PK\xff", 400),
        ("call.ogg", "audio/ogg", b"OggS", 400),
    ],
)
async def test_an_upload_that_the_model_cannot_take_is_refused_when_posted(name, media_type, content, status):
    async with Loopback(default=text("Seen.")) as provider, serving(provider) as caller:
        file = {"name": name, "media_type": media_type, "data": base64.b64encode(content).decode()}
        path = await caller.start()
        given, reply = await caller.call(
            "POST", f"{path}/messages", {"prompt": "Look", "attachments": [file]}
        )
        told = reply["error"] if status == 400 else str(data(await caller.until(path), "user.message"))
        assert (given, name in told, len(provider.requests)) == (status, True, status == 202)


async def test_a_server_goes_on_only_with_its_own_agents_runs(tmp_path):
    store, stalling = tmp_path / "s.db", Script([STALL])
    async with served(Agent(stalling, name="support"), store=store) as server:
        path = await server.named("ann").start("Served")
        await stalling.stalled.wait()
    async with Client(store=store) as client:
        session = await client.create_session(agent=Agent(Script([STALL]), name="support"))
        await session.send("From a script")
        await session.suspend()
    async with served(Agent(other := Script("Wrong."), name="sales"), store=store) as server:
        ann = server.named("ann")
        assert (await ann.call("POST", f"{path}/messages", {"prompt": "More"}))[0] == 409
        async with served(Agent(own := Script("Right."), name="support"), store=store):
            assert streamed(await ann.until(path)) == "Right."
    assert (other.requests, [prompts_in(request) for request in own.requests]) == ([], [["Served"]])


@pytest.mark.parametrize(
    ("before", "tools", "instructions", "is_the_same"),
    [
        ("Help.", "ab", "Help.", True),
        ("Help.", "a", "Help more.", True),
        ("Help.", "ab", "Sell.", False),
        ("Help.", "b", "Help.", False),
        (None, "ab", None, False),
    ],
)
@pytest.mark.parametrize("by_lambda", [False, True])
async def test_an_unnamed_agent_outlasts_one_change(
    tmp_path, by_lambda, before, tools, instructions, is_the_same
):
    def agent(model, tools, instructions):
        made = Agent(model, tools=[Tool(lambda: "", name=name) for name in tools], instructions=instructions)
        return (lambda user: made) if by_lambda else made

    async with served(agent(stalling := Script([STALL]), "a", before), store=tmp_path / "s.db") as server:
        path = await server.named("ann").start("Hi")
        await stalling.stalled.wait()
    async with served(agent(Script("Hello."), tools, instructions), store=tmp_path / "s.db") as server:
        assert ("change" in (await server.named("ann").call("GET", path))[1]["can"]) == is_the_same
        assert not is_the_same or streamed(await server.named("ann").until(path)) == "Hello."


async def test_one_agents_approval_timeout_leaves_anothers_questions_alone(tmp_path):
    model, store = Script(call("refund", amount=1), "Done."), tmp_path / "s.db"
    async with served(Agent(model, name="patient", tools=[refunding([], True)]), store=store) as server:
        id = await request_of(ann := server.named("ann"), path := await ann.start("Refund"))
        async with served(Agent(model, name="hasty"), store=store, limits={"approval_timeout": 0}):
            await asyncio.sleep(0.3)
        await ann.post(f"{path}/permissions/{id}", {"behavior": "allow"})
        assert streamed(await ann.until(path)) == "Done."


@pytest.mark.parametrize(("route", "body"), [("messages", b'{"prompt": "From Ann"}'), ("fork", b"{}")])
async def test_a_slow_request_does_not_reach_the_next_owner_of_its_sessions_id(route, body):
    async def slowly():
        yield body[:1]
        await asyncio.sleep(0.05)
        assert (await ann.call("DELETE", "/sessions/chat"))[0] == 200
        await server.app._hub.create("bob", session_id="chat")
        yield body[1:]

    async with served(Agent(Script("Hi."))) as server:
        ann = server.named("ann")
        await server.app._hub.create("ann", session_id="chat")
        async with ann.request("POST", f"/sessions/chat/{route}", data=slowly()) as response:
            assert response.status == 404


async def test_a_message_id_over_the_limit_is_refused_unread():
    async with served(Agent(Script("Hi."))) as server:
        path, id = await server.named("ann").start(), "x" * 257
        for method, route, body in [
            ("POST", "rewind", {"message_id": id}),
            ("POST", "rewind_files", {"message_id": id}),
            ("DELETE", f"messages/{id}", None),
        ]:
            status, reply = await server.named("ann").call(method, f"{path}/{route}", body)
            assert (status, "length <= 256" in reply["error"]) == (400, True)


async def test_one_users_broken_agent_keeps_no_other_question_from_expiring(tmp_path):
    def agent_for(user):
        if user in broken:
            raise LookupError(user)
        return Agent(Script(call("refund", amount=1), "Done."), name="shop", tools=[refunding([], True)])

    broken, paths = set(), {}
    async with served(agent_for, store=tmp_path / "s.db") as server:
        for user in ("ann", "bob"):
            paths[user] = await server.named(user).start("Refund")
            await request_of(server.named(user), paths[user])
    broken.add("bob")
    async with served(agent_for, store=tmp_path / "s.db", limits={"approval_timeout": 0}) as server:
        events = await server.named("ann").until(paths["ann"])
    assert data(events, "assistant.idle")[0]["outcome"] == "aborted"


@pytest.mark.parametrize(
    ("user", "cwd", "reads"), [("ann", None, False), ("ann", ".", True), ("owner", None, True)]
)
async def test_users_get_no_tools_for_the_servers_own_folder_unasked(user, cwd, reads):
    async with served(None, model=Script("Hi."), builtin_tools=None, cwd=cwd) as server:
        events = await server.named(user).until(await server.named(user).start("Hi"))
    assert ("Read" in data(events, "session.tools_updated")[0]["tools"]) == reads


async def test_a_store_that_the_server_would_not_use_is_refused():
    async with served(lambda user: Agent(Script("Hi."), store="memory"), store=None) as server:
        assert (await server.named("ann").call("POST", "/sessions"))[0] == 400


async def test_a_run_that_was_left_for_over_an_hour_ends_in_an_error(tmp_path, monkeypatch):
    store, model = tmp_path / "s.db", Script([STALL], "Too late.")
    async with served(Agent(model), store=store) as server:
        path = await server.named("ann").start("Hi")
        await model.stalled.wait()
    monkeypatch.setattr("headrace.sessions.takeover.MAX_SECONDS_LEFT", 0)
    async with served(Agent(model), store=store) as server:
        (error,) = data(await server.named("ann").until(path), "session.error")
    assert ("within an hour" in error["message"], len(model.requests)) == (True, 1)


async def test_the_client_runs_a_declared_tool_and_edits_a_prompt():
    model = Script(call("locate"), "In Cork.", "Edited.")
    async with served(Agent(model, tools=[Tool(name="locate")])) as server:
        ann = server.named("ann")
        events = await ann.until(path := await ann.start("Where?"), "external_tool.requested")
        await ann.post(f"{path}/answers/{events[-1]['data']['request_id']}", {"result": {"city": "Cork"}})
        events = await ann.until(path)
        edit = {"prompt": "When?", "replaces": data(events, "user.message")[0]["message_id"]}
        await ann.post(f"{path}/messages", edit)
        assert data(await ann.until(path, after=events[-1]["cursor"]), "session.snapshot_rewind")
    assert results_in(model.requests[1]) == [("success", {"city": "Cork"})]
    assert (prompts_in(model.requests[2]), len(model.requests[2])) == (["When?"], 1)


async def test_health_needs_no_credentials_and_readiness_ends_first():
    async with served(Agent(Script("Hi"))) as server:
        nobody = server.named(None)
        assert [(await nobody.call("GET", f"/health/{kind}"))[0] for kind in ("live", "ready")] == [200, 200]
        await server.app.__aexit__()
        assert [(await nobody.call("GET", f"/health/{kind}"))[0] for kind in ("live", "ready")] == [200, 503]


async def test_staff_approve_one_call_in_a_chat_that_has_the_name_of_their_own(tmp_path):
    ran, store = [], tmp_path / "s.db"
    model = Script(call("refund", amount=1), "Staff's.", call("refund", amount=2))
    async with served(Agent(model, tools=[refunding(ran)]), store=store) as server:
        ann, staff = server.named("ann"), server.named("staff")
        async with ann.request("POST", "/vercel", json=chat("chat", "Refund me")):
            request = await request_of(ann, "/sessions/chat")
        async with staff.request("POST", "/vercel", json=chat("chat", "Mine")) as response:
            await response.text()
        with pytest.raises(SessionBusy, match="Stop it on the server"):
            await Client(store=store).resume_session("chat")
        await staff.post(f"/sessions/chat/permissions/{request}", {"behavior": "allow", "for_session": True})
        done = await ann.until("/sessions/chat", "tool.execution_complete")
        again = await ann.until("/sessions/chat", "permission.requested", after=done[-1]["cursor"])
    assert (ran, again[-1]["data"]["permission_request"]["session_scope"]) == ([("ann", None, 1)], "")


async def test_an_ag_ui_resume_is_an_answer_even_if_the_last_message_is_the_users():
    ran, body = (
        [],
        {"threadId": "t", "runId": "1", "messages": [{"id": "1", "role": "user", "content": "Go"}]},
    )
    async with served(
        Agent(Script(call("refund", amount=1), "Done."), tools=[refunding(ran, True)])
    ) as server:
        ann = server.named("ann")
        for _ in range(2):
            async with ann.request("POST", "/ag-ui", json=body) as response:
                said = await response.text()
            request = await request_of(ann, "/sessions/t")
            body["resume"] = [{"interruptId": request, "status": "resolved", "payload": {"approved": True}}]
    assert ("Done." in said, len(ran)) == (True, 1)


async def test_a_caller_is_told_who_they_are_and_what_they_can_do_with_a_session():
    async with served(Agent(Script(call("refund", amount=1)), tools=[refunding([])])) as caller:
        ann, staff = caller.named("ann"), caller.named("staff")
        _, me = await staff.call("GET", "/me")
        assert (me["user"], me["staff"], me["max_body_bytes"]) == ("staff-1", True, 2**24)
        request = await request_of(ann, path := await ann.start("Hi"))
        own, others = [(await each.call("GET", path))[1] for each in (ann, staff)]
        assert (own["can"], others["can"]) == (["fork", "answer", "abort", "change"], ["answer"])
        assert own["questions"] == [request]


async def test_a_prompt_is_sent_again_with_its_files_and_only_once_for_a_key():
    image = {"media_type": "image/png", "data": base64.b64encode(b"png").decode(), "name": "a.png"}
    async with Loopback(default=text("Ok.")) as provider, serving(provider) as caller:
        path = await caller.start()
        sent = await caller.post(f"{path}/messages", {"prompt": "Look", "attachments": [image]})
        seen = await caller.until(path)
        for key, change in ("a", {}), ("b", {"prompt": "Look again"}):
            again = f"{path}/messages/{sent['message_id']}/resend", {"idempotency_key": key, **change}
            sent = await caller.post(*again)
            seen = await caller.until(path, after=seen[-1]["cursor"])
            assert await caller.post(*again) == sent
        assert (await caller.call("POST", f"{path}/messages/none/resend"))[0] == 400
    first, same, edited = (request.json["messages"] for request in provider.requests)
    assert same == first
    assert edited[-1]["content"] == [{"type": "text", "text": "Look again"}, first[-1]["content"][1]]
