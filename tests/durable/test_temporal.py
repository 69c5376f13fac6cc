"""What only Temporal asks of an agent. The worker runs in this process."""

import asyncio
import shutil
import uuid
from dataclasses import dataclass

import pytest

pytest.importorskip("temporalio", reason="It needs the temporal extra")
from temporalio import workflow
from temporalio.client import Client, WorkflowFailureError
from temporalio.worker import Worker

from benchmarks.durable import engine_server
from headrace import Agent, Hooks, Redact, RunContext, UserError
from headrace.capabilities import AuditLog
from headrace.durable.jobs import Address
from headrace.durable.temporal import AgentPlugin, TemporalDurability, activities
from headrace.exceptions import SessionBusy
from tests.durable.test_stand_ins import Shop
from tests.durable.viewing import audited
from tests.support import Script, call

pytestmark = pytest.mark.external
bodies = {}


@workflow.defn(sandboxed=False)
class Body:
    @workflow.run
    async def run(self, id: str):
        return await bodies[id]()


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    if not shutil.which("temporal"):
        pytest.skip("It needs the `temporal` program on PATH")
    with engine_server("temporal", tmp_path_factory.mktemp("temporal")) as env:
        yield env["TEMPORAL_ADDRESS"]


@pytest.fixture
async def in_workflow(address):
    async def run(agent, body, **options):
        bodies[id := uuid.uuid4().hex] = body
        client, plugins = await Client.connect(address), [AgentPlugin(agent)]
        async with Worker(client, task_queue=id, workflows=[Body], plugins=plugins, **options):
            return await client.execute_workflow(Body.run, id, id=id, task_queue=id)

    return run


@dataclass
class Account:
    number: int


async def whose(ctx: RunContext) -> str:
    return type(ctx.deps).__name__


def asking():
    return Script([call("whose")], "Done.")


@pytest.mark.parametrize(
    ("options", "given", "arrives"),
    [
        ({"deps_type": Account}, {"deps": Account(1)}, "Account"),
        ({}, {"deps": {"a": [1]}}, "dict"),
        ({"deps": asyncio.Lock()}, {}, "Lock"),
    ],
)
async def test_deps_reach_a_tool(in_workflow, options, given, arrives):
    agent = Agent(asking(), tools=[whose], capabilities=[TemporalDurability()], **options)

    async def body():
        return (await agent.run("Go.", **given)).all_messages()[2].parts[0].content

    assert await in_workflow(agent, body) == arrives


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ({"deps": Account(1)}, "deps_type"),
        ({"deps": object()}, "deps_type"),
        ({"model": Script("Other.")}, "models="),
        ({"capabilities": [Redact(secrets="x")]}, "Give it to the Agent"),
    ],
)
async def test_what_an_activity_could_not_see_fails_the_workflow(in_workflow, given, advice):
    agent = Agent(model := asking(), capabilities=[TemporalDurability()])
    with pytest.raises(WorkflowFailureError) as failure:
        await in_workflow(agent, lambda: agent.run("Go.", **given))
    assert (failure.value.cause.type, model.requests) == ("UserError", [])
    assert advice in failure.value.cause.message


async def test_runs_side_by_side_in_a_workflow_that_is_never_cached(in_workflow):
    other = Script("Other.")
    durability = TemporalDurability(models=[other], store="memory")
    agent = Agent(model := asking(), tools=[whose], capabilities=[durability])

    async def body():
        return [each.output for each in await asyncio.gather(agent.run("1"), agent.run("2", model=other))]

    assert await in_workflow(agent, body, max_cached_workflows=0) == ["Done.", "Other."]
    assert (len(model.requests), len(other.requests)) == (2, 1)
    assert [info.under_way for info in await durability.store.sessions()] == [False, False]


async def test_a_workflow_task_that_fails_does_not_repeat_its_audit_lines(in_workflow, tmp_path):
    capabilities = [AuditLog(path := tmp_path / "audit.jsonl"), TemporalDurability()]
    agent, bugs = Agent(asking(), tools=[whose], capabilities=capabilities), [KeyError()]

    async def body():
        await agent.run("Go.")
        if bugs:
            raise bugs.pop()

    await in_workflow(agent, body, max_cached_workflows=0)
    kinds = [line["event_kind"] for line in audited(path)]
    assert (bugs, kinds.count("turn_end"), kinds.count("run_end")) == ([], 2, 1)


async def test_a_worker_lets_go_of_mcp_servers_while_a_run_waits(in_workflow, monkeypatch):
    async def nap(input):
        await asyncio.sleep(0.5)

    monkeypatch.setattr(activities, "CONNECTED_SECONDS", 0.1)
    capabilities = [shop := Shop(), Hooks(pre_tool_use=nap), durability := TemporalDurability()]
    agent = Agent(Script([call("buy")], "Done."), capabilities=capabilities)

    async def body():
        return (await agent.run("Go.")).all_messages()[2].parts[0].content

    assert await in_workflow(agent, body) == "Bought."
    assert shop.story == ["opened", "closed", "opened", "bought", "closed"]
    assert isinstance(durability.client, Client)


async def test_a_call_meets_the_workflows_rules_and_the_activitys_disk(in_workflow, tmp_path):
    for machine, target in ("workflow", "public"), ("activity", "private"):
        (tmp_path / machine).mkdir()
        (tmp_path / machine / "a").symlink_to(target)
    model = Script([call("Read", file_path="a")], "Done.")
    options = {"tools": ["Read"], "capabilities": [TemporalDurability()]}
    strict = Agent(model, cwd=tmp_path / "workflow", disallowed_tools=["Read(private)"], **options)

    async def body():
        return (await strict.run("Go.")).all_messages()[2].parts[0].content

    served = Agent(model, cwd=tmp_path / "activity", **options)
    assert await in_workflow(served, body, max_cached_workflows=0) == "A rule forbids this path."


async def test_a_process_without_a_client_is_told_what_to_give():
    with pytest.raises(SessionBusy, match=r"TemporalDurability\(client="):
        await TemporalDurability().has_ended(Address("temporal", "order-17"))


def test_a_worker_refuses_what_cannot_work():
    durable = [TemporalDurability()]
    with pytest.raises(UserError, match="TemporalDurability"):
        AgentPlugin(Agent("openai-chat:test"))
    with pytest.raises(UserError, match="Two agents"):
        AgentPlugin(
            Agent("openai-chat:a", capabilities=durable), Agent("openai-chat:b", capabilities=durable)
        )
