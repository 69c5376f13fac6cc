"""An MCP server asks the user something, and the answer comes through the HTTP server."""

import json
from contextlib import aclosing, asynccontextmanager

import pytest

from tests.capabilities.mcp_stub import stub
from tests.capabilities.test_mcp_elicitation import NAME, form
from tests.loopback import Loopback, calls, text
from tests.server.support import data, serving, until
from tests.server.test_protocols import npm_client

ORDER = form(["name", "count"], name={"type": "string"}, count={"type": "integer"})
ACCEPTED = {"action": "accept", "content": {"name": "Zoë", "count": 2}}


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@asynccontextmanager
async def asking(*forms, **options):
    """The model calls the MCP server once with each form."""
    replies = [calls(("mcp__s__ask", each)) for each in forms]
    async with (
        Loopback(*replies, text("Done")) as provider,
        serving(provider, mcp_servers={"s": stub("ask")}, **options) as caller,
    ):
        yield provider, caller


def what_the_server_got(provider):
    sent = provider.requests[-1].json["messages"]
    return [json.loads(each["content"]) for each in sent if each["role"] == "tool"]


async def test_the_native_routes_list_answer_and_decline_its_questions():
    async with asking(ORDER, NAME, allowed_tools=["mcp__s"]) as (provider, caller):
        path, asked = await caller.start("Hi"), []
        async with aclosing(caller.events(path)) as events:
            for answer in {"result": "Zoë"}, {"result": "many"}, {"result": 2}, {"result": "Decline"}:
                (question,) = data(await until(events, "user_input.requested"), "user_input.requested")
                _, listed = await caller.call("GET", "/questions")
                assert [each["request_id"] for each in listed["questions"]] == [question["request_id"]]
                for earlier in asked:  # A late answer does not pass for that of the next field.
                    late = await caller.call("POST", f"{path}/answers/{earlier['request_id']}", {"result": 7})
                    assert late[0] == 409
                await caller.post(f"{path}/answers/{question['request_id']}", answer)
                asked.append(question)
            await until(events)
    assert asked[0]["question"] == "The MCP server 's' asks: About your order.\nname"
    assert "whole number" in asked[2]["question"]
    assert what_the_server_got(provider) == [ACCEPTED, {"action": "decline"}]


async def test_an_error_is_not_taken_for_the_value_of_a_field():
    async with asking(NAME, allowed_tools=["mcp__s"]) as (provider, caller):
        asked = await caller.until(path := await caller.start("Hi"), "user_input.requested")
        await caller.post(f"{path}/answers/{asked[-1]['data']['request_id']}", {"error": "No."})
        await caller.until(path)
    assert "accept" not in provider.requests[-1].json["messages"][-1]["content"]


async def test_a_late_answer_from_a_chat_client_does_not_fill_the_next_field():
    async with asking(ORDER, allowed_tools=["mcp__s"]) as (provider, caller):
        first = (await caller.until(path := await caller.start("Hi"), "user_input.requested"))[-1]
        await caller.post(f"{path}/answers/{first['data']['request_id']}", {"result": "Zoë"})
        second = (await caller.until(path, "user_input.requested", first["cursor"]))[-1]["data"]
        part = {"type": "tool-AskUser", "state": "output-available", "toolCallId": second["tool_call_id"]}
        for question, output in (first["data"]["question"], "7"), (second["question"], "2"):
            parts = [part | {"input": {"question": question}, "output": output}]
            body = {"id": path.rpartition("/")[2], "messages": [{"role": "assistant", "parts": parts}]}
            async with caller.request("POST", "/vercel", json=body) as response:
                await response.read()
    assert what_the_server_got(provider) == [ACCEPTED]


@pytest.mark.external
@pytest.mark.usefixtures("node_modules")
@pytest.mark.parametrize("protocol", ["vercel", "ag-ui"])
async def test_a_chat_client_approves_the_call_and_then_answers_each_question(protocol):
    async with asking(ORDER, NAME) as (provider, caller), npm_client(protocol, caller) as step:
        await step("send", "Hi")
        assert "asks: About your order.\\nname" in json.dumps(await step("answer", True))
        assert "asks: About your order.\\ncount" in json.dumps(await step("give", "Zoë"))
        assert "whole number" in json.dumps(await step("give", "many"))
        await step("give", "2")
        await step("answer", True)
        shown = json.dumps((await step("give", "Decline"))["messages"])
    assert what_the_server_got(provider) == [ACCEPTED, {"action": "decline"}]
    assert [shown.count(each) for each in ("accept", "decline", "Done")] == [1, 1, 1]
