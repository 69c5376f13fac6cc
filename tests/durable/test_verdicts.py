"""The permission rules' verdicts on built-in tools, on the engine of in_memory.py."""

import asyncio
import os
import random

import pytest

from headrace import DeferredToolRequests, HookResult, Hooks, RunContext, Tool
from headrace.capabilities import AbstractCapability
from headrace.capabilities.permissions import PermissionResultAllow, Permissions
from headrace.durable import unit
from headrace.durable.approvals import encode_decision
from headrace.exceptions import ApprovalRequired, CallDeferred
from headrace.tools import builtin_tools
from tests.durable.in_memory import Steps
from tests.durable.viewing import data
from tests.session.grammar import assert_legal
from tests.support import Script, call

pytestmark = pytest.mark.usefixtures("no_leaks")
FORBIDDEN = "A rule forbids this path."


@pytest.fixture
def link(tmp_path):
    def point(**targets):
        for name, target in targets.items():
            (tmp_path / target).write_text(f"It is {target!a}.")
            (tmp_path / name).unlink(missing_ok=True)
            (tmp_path / name).symlink_to(target)

    return point


@pytest.fixture(params=["with the request", "in a unit"])
def judged(request, monkeypatch):
    async def none(*_):
        return {}

    if request.param == "in a unit":
        monkeypatch.setattr(unit, "verdicts_ahead", none)
    return request.param


@pytest.fixture
def agent_for(world, tmp_path, judged):
    def make(calls, *capabilities, tools=("Read", "Bash"), **options):
        options = {"disallowed_tools": ["Read(private*)"], "cwd": tmp_path} | options
        return world.agent(Script(calls, "Done."), *capabilities, tools=tools, **options)

    return make


def read(name):
    return call("Read", name, file_path=name)


def results_of(result):
    return [part.content for part in result.all_messages()[2].parts]


def units(world):
    return [label for label in world.labels if "." in label]


async def answer(world, decision):
    async with asyncio.timeout(10):
        while (question := await world.question()).request_id in world.messages:
            await asyncio.sleep(0.002)
    world.send(question.request_id, encode_decision(question.request_id, decision))


async def test_a_replay_sees_the_verdicts_of_the_first_life(world, agent_for, link, judged):
    link(a="public", b="private", c=".env")
    agent = agent_for(
        [*map(read, "abc"), call("Read", "d", file_path="\0")],
        can_use_tool=lambda *_: PermissionResultAllow(),
    )
    first, labels, events = await world.run(agent), units(world), await world.events()
    a, b, c, d = results_of(first)
    assert ("'public'" in a, b, "'.env'" in c) == (True, FORBIDDEN, True)
    assert [part.outcome for part in first.all_messages()[2].parts] == [
        "success",
        "denied",
        "success",
        "failed",
    ]
    assert "no NUL" in d

    link(a="private", b="public", c="public")
    again = await world.run(agent)
    assert (again.all_messages(), await world.events()) == (first.all_messages(), events)
    assert sorted(units(world)) == sorted(labels)
    verdicts = [f"1.{place} verdict" for place in range(1, 5) if judged == "in a unit"]
    assert sorted(labels) == sorted(["1.1 Read", "1.3 approval", "1.3 Read", *verdicts])
    assert_legal(events)


@pytest.mark.parametrize("judged", ["with the request"], indirect=True)
async def test_a_call_is_judged_once_those_before_it_have_changed_the_disk(world, agent_for, link):
    async def move() -> None:
        link(a="private", b="public")

    link(a="public", b="private")
    calls = [call("Read", "x", file_path="a"), call("move", "y"), read("a"), read("b")]
    agent = agent_for(calls, tools=["Read", Tool(move, sequential=True)])
    for _ in range(2):
        before, _, a, b = results_of(await world.run(agent))
        assert ("'public'" in before, a, b) == (True, FORBIDDEN, before)
        assert units(world) == ["1.1 Read", "1.2 move", "1.3 verdict", "1.4 verdict", "1.4 Read"]


async def test_calls_that_make_no_sense_fail_as_in_any_run(world, agent_for):
    calls = [call("Read", "a"), call("Bash", "b", command=[1]), call("Raed", "c")]
    result = await world.run(agent_for(calls))
    assert [part.outcome for part in result.all_messages()[2].parts] == 3 * ["retried"]


async def test_other_tools_need_no_verdict(world, agent_for):
    async def pay() -> str:
        return "Paid."

    tools = ["Bash", Tool(pay, requires_approval=True)]
    calls = [call("pay", "a"), call("TaskOutput", "b", task_id="none")]
    await world.run(agent_for(calls, tools=tools, can_use_tool=lambda *_: PermissionResultAllow()))
    assert sorted(units(world)) == ["1.1 approval", "1.1 pay", "1.2 TaskOutput"]


@pytest.mark.parametrize(("target", "said"), [("private", FORBIDDEN), ("id_rsa", "The files changed")])
async def test_an_approval_does_not_cover_what_a_link_leads_to_later(world, agent_for, link, target, said):
    link(a=".env")
    running = world.start(agent_for([read("a")]))
    await world.question()
    link(a=target)
    await answer(world, True)
    [result] = (await running).all_messages()[2].parts
    assert (result.outcome, result.content[: len(said)]) == ("denied", said)


async def test_a_rule_denies_the_arguments_that_an_approval_gives(world, agent_for, link):
    link(a=".env", b="private")
    running = world.start(agent_for([read("a")]))
    await answer(world, PermissionResultAllow({"file_path": "b"}))
    assert results_of(await running) == [FORBIDDEN]
    assert [each.result.kind for each in data(await world.events(), "permission.completed")] == [
        "denied-by-rules"
    ]


@pytest.mark.parametrize(("target", "said"), [("private", FORBIDDEN), (".env", "The files changed")])
async def test_a_call_that_a_crash_cut_short_meets_the_disk_as_it_is_now(
    world, agent_for, link, target, said
):
    link(a="public")
    await world.run(agent := agent_for([read("a")]))
    del world.results[[*world.results][-3]]
    link(a=target)
    assert results_of(await world.run(agent))[0].startswith(said)


@pytest.mark.parametrize("seed", range(6))
async def test_calls_ask_in_one_order_however_their_verdicts_come(world, agent_for, link, monkeypatch, seed):
    async def late(self, job, attempt):
        await asyncio.sleep(delays.random() / 50 if job.kind == "verdict" else 0)
        return await step(self, job, attempt)

    async def deliver() -> str:
        raise CallDeferred

    async def pay() -> str:
        return "Paid."

    delays, step = random.Random(seed), Steps.step
    monkeypatch.setattr(Steps, "step", late)
    link(a=".env", b="private", c=".env", d=".env")
    calls = [call("deliver", "x"), read("a"), read("b"), call("pay", "y"), read("c"), read("d")]
    running = world.start(agent_for(calls, tools=["Read", deliver, Tool(pay, requires_approval=True)]))
    for _ in range(5):
        await answer(world, False)
    await running
    asked = [label for label in units(world) if label.endswith(("approval", "external"))]
    assert asked == ["1.2 approval", "1.4 approval", "1.5 approval", "1.6 approval", "1.1 external"]


async def test_the_verdict_is_on_what_a_hook_made_of_the_call(world, agent_for, link):
    def hook(input):
        changes = {"a": HookResult(args={"file_path": "private"}), "b": HookResult(decision="ask")}
        return changes.get(input.args["file_path"], HookResult(decision="allow"))

    link(a="public", b="public", c=".env")
    agent = agent_for([*map(read, "abc")], Hooks(pre_tool_use=hook), durability={"store": None})
    a, b, c = results_of(await world.run(agent))
    assert (a, "A hook asks" in b, "'.env'" in c) == (FORBIDDEN, True, True)


async def test_a_new_mode_applies_to_a_call_that_waits_for_its_turn(world, agent_for, link):
    link(a=".env", b=".env")
    policy = Permissions()
    running = world.start(agent_for([read("a"), read("b")], policy, disallowed_tools=[]))
    await world.question()
    policy.mode = "bypassPermissions"
    await answer(world, False)
    assert "'.env'" in results_of(await running)[1]


async def test_an_approval_for_the_session_covers_the_next_call(world, agent_for):
    running = world.start(agent_for([call("Bash", id, command="echo hi") for id in "ab"]))
    await answer(world, PermissionResultAllow(for_session=True))
    assert [each.strip() for each in results_of(await running)] == ["hi", "hi"]


async def test_a_tool_of_a_built_in_name_can_ask_for_approval(world, agent_for):
    async def fetch(ctx: RunContext, command: str) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        return "Fetched."

    running = world.start(agent_for([call("Bash", command="fetch")], tools=[Tool(fetch, name="Bash")]))
    await answer(world, True)
    assert results_of(await running) == ["Fetched."]


async def test_a_run_that_ends_with_its_questions_and_one_that_goes_on(world, agent_for, link):
    async def both():
        first = await agent.run("Go.")
        results = first.output.build_results(approve_all=True)
        return await agent.run(message_history=first.all_messages(), deferred_tool_results=results)

    link(a=".env", b=".env")
    options = {"output_type": [str, DeferredToolRequests], "durability": {"store": None}}
    agent = agent_for([read("a"), read("b")], **options)
    first = await world.workflow(both)
    assert all("'.env'" in each for each in results_of(first))
    link(a="private", b="public")
    assert results_of(await world.workflow(both)) == results_of(first)


async def test_a_tool_that_a_capability_adds_for_the_run_gets_a_verdict(world, agent_for, link):
    class Reader(AbstractCapability):
        def get_tools(self):
            return builtin_tools(["Read"])

    class Late(AbstractCapability):
        async def for_run(self, ctx):
            return Reader()

    link(a="public")
    first = await world.run(agent := agent_for([read("a")], Late(), tools=[]))
    link(a="private")
    assert results_of(await world.run(agent)) == results_of(first) != [FORBIDDEN]


async def test_a_link_to_a_name_that_is_not_utf_8(world, agent_for, link):
    link(a=os.fsdecode(b"\xff.pem"))
    agent = agent_for([read("a")], can_use_tool=lambda *_: PermissionResultAllow())
    assert "It is" in results_of(await world.run(agent))[0]


async def test_a_workflow_from_before_verdicts_gets_no_new_unit(world, agent_for, link, monkeypatch):
    async def has_unit(self, name):
        return False

    monkeypatch.setattr(Steps, "has_unit", has_unit)
    link(a="public", b="private")
    assert results_of(await world.run(agent_for([read("a"), read("b")])))[1] == FORBIDDEN
    assert units(world) == ["1.1 Read"]
