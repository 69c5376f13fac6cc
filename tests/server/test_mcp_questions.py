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
