"""A server asks the user something in the middle of a call."""

import asyncio
import json
from typing import Annotated

import pytest
from mcp.server.mcpserver import Elicit, MCPServer, Resolve
from pydantic import BaseModel

from headrace import Agent, AgentClient, AgentOptions, Client, query
from headrace.capabilities import MCP, PermissionResultDeny
from headrace.core.conversation import Conversation
from tests.capabilities.mcp_stub import stub
from tests.capabilities.scripts import Script, results
from tests.capabilities.test_mcp import call

pytestmark = pytest.mark.usefixtures("no_leaks")


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def form(required=(), **fields):
    schema = {"type": "object", "properties": fields, "required": list(required)}
    return {"message": "About your order.", "requestedSchema": schema}


NAME = form(["name"], name={"type": "string"})


async def answered(request, *answers, **settings):
    """What the server gets, and the questions that the user saw."""
    asked, left = [], list(answers)

    async def user(question, _):
        asked.append(question)
        await asyncio.sleep(settings.get("call_timeout", 0) * 1.5)
        return left.pop(0)

    (result,) = await call(stub("ask", **settings), ("ask", request), on_user_input_request=user)
    assert not left
    return json.loads(result.content.splitlines()[0]), asked


async def test_each_field_is_a_question_and_gets_a_value_of_its_type():
    request = form(
        ["name", "count"],
        name={"type": "string", "title": "Name", "description": "As on the door."},
        count={"type": "integer", "minimum": 1},
        price={"type": "number"},
        gift={"type": "boolean"},
        size={
            "type": "string",
            "oneOf": [{"const": "s", "title": "Small"}, {"const": "l", "title": "Large"}],
        },
        extras={"type": "array", "items": {"type": "string", "enum": ["lid", "box"]}},
        note={"type": "string"},
        speed={"type": "string", "enum": ["slow", "fast"], "default": "slow"},
    )
    typed = ["Zoë", "many", "0", " 3 ", "1.5", "NO", "large ", "Lid, box", "", "skip"]
    given, asked = await answered(request, *typed)
    content = {"name": "Zoë", "count": 3, "price": 1.5, "gift": False, "size": "l", "extras": ["lid", "box"]}
    assert given == {"action": "accept", "content": content | {"speed": "slow"}}
    assert asked[0]["question"] == "The MCP server 's' asks: About your order.\nName: As on the door."
    assert "whole number" in asked[2]["question"] and "at least 1" in asked[3]["question"]
    assert asked[6]["choices"] == ["Small", "Large", "Skip", "Decline"]


LINK = {"mode": "url", "message": "Pay.", "url": "https://shop.example/pay", "elicitationId": "1"}


@pytest.mark.parametrize(
    ("asking", "answers", "action"),
    [
        (form(), ["yes"], "accept"),
        (form(), ["why?"], "decline"),
        (NAME, ["decline"], "decline"),
        (form(["n"], n={"type": "number"}), ["nan", "x", ""], "cancel"),
        (form(**{f"f{n}": {"type": "string"} for n in range(51)}), [], "cancel"),
        (LINK, ["Done"], "accept"),
        (LINK | {"url": "javascript:alert(1)"}, [], "cancel"),
    ],
)
async def test_only_a_clear_answer_accepts(asking, answers, action):
    given, asked = await answered(asking, *answers)
    assert given["action"] == action
    assert all(asking.get("url", "") in each["question"] for each in asked)


async def test_thinking_does_not_count_against_the_time_limit():
    given, _ = await answered(NAME, "Zoë", call_timeout=0.4)
    assert given["content"] == {"name": "Zoë"}


async def test_with_nobody_to_ask_the_server_and_the_model_are_told():
    (result,) = await call(stub("ask"), ("ask", NAME))
    assert (
        result.content == '{"action": "cancel"}\n[The server had a question for the user, and got no answer.]'
    )
    assert (await answered(NAME, elicitation=False)) == (None, [])


async def test_only_a_face_that_can_take_the_answer_waits_for_it():
    def options(**more):
        model = Script(("mcp__s__ask", NAME))
        return {"model": model, "mcp_servers": {"s": stub("ask")}, "allowed_tools": ["mcp__s"], **more}

    def answer_in(options):
        return results(options["model"].requests[-1])[0].content

    async with (
        Client(store="memory") as client,
        await client.create_session(**(plain := options())) as session,
    ):
        await session.send_and_wait("go", timeout=20)
    assert "cancel" in answer_in(plain)

    waiting = options(wait_for_answers=True, store="memory")
    *_, result = [message async for message in query(prompt="go", options=AgentOptions(**waiting))]
    assert result.subtype == "success" and "cancel" in answer_in(waiting)

    async with AgentClient(
        AgentOptions(**(live := options(wait_for_answers=True, store="memory")))
    ) as client:
        await client.query("go")
        async for message in client.receive_response():
            if getattr(message, "subtype", "") == "question":
                await client.answer(message.request_id, "Zoë")
    assert json.loads(answer_in(live))["content"] == {"name": "Zoë"}


async def test_an_error_in_the_handler_fails_the_run():
    with pytest.raises(ZeroDivisionError):
        await call(stub("ask"), ("ask", NAME), on_user_input_request=lambda *_: 1 / 0)


class Viewer:
    """A session with stored questions."""

    def __init__(self, *replies):
        self.replies, self.events = replies, asyncio.Queue()

    async def __aenter__(self):
        self.client = await Client(store="memory").__aenter__()
        self.session = await self.client.create_session(
            model=Script(*self.replies),
            mcp_servers={"s": stub("ask", "a")},
            allowed_tools=["mcp__s"],
            wait_for_answers=True,
            on_event=self.events.put_nowait,
        )
        await self.session.send("go")
        return self

    async def __aexit__(self, *raised):
        await self.client.__aexit__(*raised)

    async def next(self, type="user_input.requested"):
        async with asyncio.timeout(20):
            while (event := await self.events.get()).type.value != type:
                pass
        return event.data

    async def results(self):
        await self.session.wait(20)
        return [each.content for each in results(self.session.all_messages())]


async def test_a_viewer_answers_or_refuses_a_stored_question():
    two = form(["a", "b"], a={"type": "string"}, b={"type": "integer"})
    async with Viewer(("mcp__s__ask", two), ("mcp__s__ask", NAME)) as viewer:
        for answer in "one", 2, PermissionResultDeny():
            question = await viewer.next()
            assert question.question.startswith("The MCP server 's' asks")
            assert viewer.session.waiting_for == [question.request_id]
            await viewer.session.answer(question.request_id, answer)
        accepted, declined = map(json.loads, await viewer.results())
    assert accepted["content"] == {"a": "one", "b": 2} and declined == {"action": "decline"}


async def test_two_calls_at_once_ask_one_question_each():
    async with Viewer([("mcp__s__ask", NAME), ("mcp__s__ask", NAME)]) as viewer:
        questions = [await viewer.next(), await viewer.next()]
        for question, name in zip(questions, ["Ann", "Bo"], strict=True):
            await viewer.session.answer(question.request_id, name)
        assert [json.loads(each)["content"]["name"] for each in await viewer.results()] == ["Ann", "Bo"]


async def test_aborting_closes_the_question_and_the_server_stays_usable():
    async with Viewer(("mcp__s__ask", NAME), ("mcp__s__a", {})) as viewer:
        question = await viewer.next()
        await viewer.session.abort()
        assert (await viewer.next("user_input.completed")).request_id == question.request_id
        await viewer.session.send("again")
        assert (await viewer.results())[-1] == "a" and not viewer.session.waiting_for


@pytest.mark.parametrize("how", ["withdraw", "die"])
async def test_a_question_ends_when_the_server_no_longer_waits_for_it(how, tmp_path):
    async with Viewer(("mcp__s__ask", NAME | {"then": how})) as viewer:
        question = await viewer.next()
        (tmp_path / "seen").touch()
        assert (await viewer.next("user_input.completed")).request_id == question.request_id
        assert not viewer.session.waiting_for


class Name(BaseModel):
    name: str


async def who() -> Elicit[Name]:
    return Elicit("Who is it?", Name)


async def greet(person: Annotated[Name, Resolve(who)]) -> str:
    return f"Hello, {person.name}."


@pytest.mark.parametrize("knows_its_caller", [True, False])
async def test_overlapping_runs_never_get_each_others_questions(knows_its_caller, tmp_path):
    real = MCPServer("own", log_level="WARNING")
    real.tool("ask")(greet)
    settings = {"instance": real} if knows_its_caller else stub("ask", "hang")
    async with MCP({"s": settings}).for_conversation(Conversation("id", tmp_path)) as shared:

        async def run(name, tool="ask"):
            async def user(*_):
                asked.append(name)
                await asyncio.sleep(0.01)
                return name

            model = Script((f"mcp__s__{tool}", NAME))
            agent = Agent(model, capabilities=[shared], allowed_tools=["mcp__s"], on_user_input_request=user)
            return results((await agent.run("go")).all_messages())[0].content

        asked = []
        if knows_its_caller:
            assert await asyncio.gather(run("Ann"), run("Bo")) == ["Hello, Ann.", "Hello, Bo."]
            return
        other = asyncio.create_task(run("Ann", "hang"))
        while not (tmp_path / "calls").exists():
            await asyncio.sleep(0.005)
        assert "cancel" in await run("Bo") and not asked
        other.cancel()
        await asyncio.wait([other])
        assert "Bo" in await run("Bo")
