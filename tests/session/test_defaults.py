"""What a careful user would take for granted, where several features meet."""

import json

import pytest
from pydantic import BaseModel

from headrace import (
    Agent,
    AgentOptions,
    Client,
    HookResult,
    Hooks,
    ProcessEventStream,
    Redact,
    Tool,
    UserError,
    query,
)
from headrace.capabilities import AbstractCapability, AuditLog, Compaction
from headrace.exceptions import SessionNotFound
from headrace.messages import ModelResponse, TextPart, messages_from_json, messages_to_json
from headrace.sessions import rewinding
from headrace.stores import MemoryStore
from headrace.testing import FunctionModel
from tests.session.support import data, prompts_in, results_in
from tests.support import STALL, Script, call


@pytest.fixture
async def client():
    async with Client(store="memory", tools=[]) as client:
        yield client


class Scrub(AbstractCapability):
    async def wrap_model_request(self, ctx, *, request_context, handler):
        scrubbed = messages_to_json(request_context.messages).replace(b"hunter2", b"***")
        request_context.messages = messages_from_json(scrubbed)
        return await handler(request_context)


@pytest.mark.parametrize("capabilities", [[Scrub()], [Compaction(), Scrub()]])
async def test_a_summary_is_not_made_of_what_a_capability_keeps_from_the_provider(client, capabilities):
    session = await client.create_session(model=(model := Script("Fine.")), capabilities=capabilities)
    for prompt in "It is hunter2", "b", "c":
        await session.send_and_wait(prompt)
    await session.compact()
    (asked,) = prompts_in(model.requests[-1])
    assert "It is ***" in asked and "Summarise" in asked
    assert "hunter2" not in repr(model.requests)


async def drop(ctx, events):
    async for event in events:
        yield event


async def watch(ctx, events):
    pass


@pytest.mark.parametrize(
    ("capability", "missed"),
    [
        (Scrub(), "what the model is sent"),
        (Hooks(user_prompt_submitted=lambda prompt: None), "what the model is sent"),
        (ProcessEventStream(drop), "stream processors"),
        (AuditLog("never written"), "an audit log"),
        (ProcessEventStream(watch), None),
        (Hooks(stop=lambda stop: None), None),
    ],
)
async def test_resuming_does_not_quietly_drop_a_safeguard(client, capability, missed):
    await (session := await client.create_session(capabilities=[capability])).disconnect()
    if missed:
        with pytest.raises(UserError, match=missed):
            await client.resume_session(session.session_id)
    assert await client.resume_session(session.session_id, capabilities=[] if missed else None)


async def test_a_client_with_a_user_reaches_no_other_users_session():
    store = MemoryStore()
    for user in "alice", "bob":
        async with Client(store=store, user=user) as client:
            await client.create_session(session_id=user)
    async with Client(store=store, user="alice") as client:
        assert [info.session_id for info in await client.list_sessions()] == ["alice"]
        for name in "stored_events", "get_session_metadata", "fork_session", "delete_session", "usage":
            with pytest.raises(SessionNotFound):
                await getattr(client, name)("bob")
        with pytest.raises(SessionNotFound):
            await anext(client.watch("bob"))
        with pytest.raises(UserError, match="alice"):
            await client.delete_user("bob")
        with pytest.raises(SessionNotFound):
            await client.resume_session("bob", user=None)
        with pytest.raises(UserError, match="alice"):
            await client.resume_session("bob", user="bob")
    assert await Client(store=store).list_sessions(user="") == []
    for nobody in "", 0:
        with pytest.raises(UserError, match="not empty"):
            Client(store=store, user=nobody)


@pytest.mark.parametrize(
    ("reason", "cause"), [("length", "token limit"), ("content_filter", "content filter")]
)
async def test_an_answer_that_was_cut_never_looks_whole(reason, cause):
    cut = FunctionModel(lambda *_: ModelResponse([TextPart("The dose is 1")], finish_reason=reason))
    child = Agent(cut, name="child")
    assert (await child.run("go")).truncated
    await Agent(parent := Script(call("child", prompt="go"), "Done."), tools=[child]).run("go")
    ((_, report),) = results_in(parent.requests[1])
    assert report.startswith("The dose is 1") and f"{cause} cut this answer short" in report


async def test_an_agent_ignores_neither_its_history_nor_a_session_to_resume():
    earlier = (await Agent(Script("A.")).run("first")).all_messages()
    await Agent(model := Script("B."), message_history=earlier).run("second")
    assert prompts_in(model.requests[0]) == ["first", "second"]
    with pytest.raises(UserError, match="no stored session"):
        await Agent(model, resume="some-id").run("go")


class Login(BaseModel):
    password: str


async def test_a_structured_answer_is_redacted_in_its_line():
    model, redact = Script(call("final_result", password="hunter2")), Redact(secrets=["hunter2"])
    options = AgentOptions(model, store="memory", tools=[], output_type=Login, capabilities=[redact])
    *_, result = [message async for message in query(prompt="go", options=options)]
    assert result.structured_output == Login(password="hunter2")
    assert result.to_wire()["structured_output"] == {"password": "[REDACTED]"}


@pytest.mark.parametrize("matcher", ["Refund_order", "Read|refund-order"])
async def test_a_guard_that_misspells_its_tool_is_an_error(matcher):
    def refund_order() -> str:
        return "Refunded"

    def guarded(matcher):
        hooks = Hooks(pre_tool_use=lambda call: HookResult(decision="deny"), matcher=matcher)
        return Agent(Script("Done."), tools=[refund_order], capabilities=[hooks])

    with pytest.raises(UserError, match="Did you mean 'refund_order'"):
        await guarded(matcher).run("go")
    assert (await guarded("a_tool_of_another_agent").run("go")).output == "Done."


async def test_the_audit_log_keeps_a_reply_that_was_stopped(tmp_path):
    capabilities = [Redact(secrets=["hunter2"]), AuditLog(path := tmp_path / "audit.jsonl")]
    agent = Agent(Script(["Shown ", "so far. hunt", STALL]), capabilities=capabilities)
    async with agent.run_stream("go") as result:
        async for text in result.stream_text(debounce_by=None):
            if "far" in text:
                break
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert [line["part"]["content"] for line in lines if "part" in line] == ["Shown so far. "]


@pytest.mark.parametrize("back", [1, 2, 5, 6])
async def test_a_rewind_is_the_same_however_little_of_the_session_it_reads(client, back, monkeypatch):
    seen = []
    for page in 1, 10_000:
        monkeypatch.setattr(rewinding, "PAGE", page)
        session = await client.create_session(model=Script("Fine."))
        ids = []
        for prompt in "abcdefg":
            ids.append(await session.send(prompt))
            await session.wait()
            if prompt == "d":
                await session.rewind(ids.pop())
        await session.rewind(ids[-back])
        rewound = data(await client.stored_events(session.session_id), "session.snapshot_rewind")[-1]
        assert rewound.message_ids == ids[-back:]
        summary = (await client.get_session_metadata(session.session_id)).summary
        seen.append(
            (rewound.up_to_cursor, rewound.events_removed, prompts_in(session.all_messages()), summary)
        )
    assert seen[0] == seen[1]


async def test_a_tool_of_your_own_asks_for_approval_even_under_a_built_in_name():
    tool = Tool(lambda file_path: "Read.", name="Read", requires_approval=True)
    await Agent(model := Script(call("Read", file_path="notes.txt"), "Done."), tools=[tool]).run("go")
    assert results_in(model.requests[1])[0][0] == "denied"
