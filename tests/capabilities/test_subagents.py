import asyncio

import pytest

from headrace import Agent, RunUsage, Tool
from headrace.capabilities import AbstractCapability, AgentDefinition, ProcessEventStream, Subagents
from headrace.exceptions import ModelError, UsageLimitExceeded
from headrace.messages import PartStartEvent, SubagentEvent, TextPart
from headrace.testing import FunctionModel, TestModel
from tests.capabilities.scripts import Script, results

TASK = {"description": "look", "prompt": "Look it up."}


def lookup() -> str:
    return "found"


def erase() -> str:
    return "erased"


def with_child(how, model, tools=(), parent_model=None, **options):
    """A parent that calls a child on `model`: as a definition, or as an agent of its own."""
    if how == "definition":
        agents = {"child": AgentDefinition("Helps.", "Help.", model=model)}
        return Agent(parent_model or Script(("Agent", TASK)), agents=agents, tools=tools, **options)
    child = Agent(model, name="Agent", tools=tools)
    return Agent(parent_model or Script(("Agent", {"prompt": TASK["prompt"]})), tools=[child], **options)


both_ways = pytest.mark.parametrize("how", ["definition", "as_tool"])


async def test_the_general_purpose_child_has_the_parents_tools_and_instructions_but_its_own_context():
    class Plugin(AbstractCapability):
        def get_tools(self):
            return [Tool(erase)]

        def get_instructions(self):
            return "From a plug-in."

    model = Script(("Agent", TASK), ("lookup", {}), "report", ("final_result", {"response": 7}))
    parent = Agent(
        model, instructions="Be kind.", tools=[lookup], capabilities=[Plugin(), Subagents()], output_type=int
    )
    run = await parent.run("A private prompt")

    assert run.output == 7
    assert results(run.all_messages())[0].content == "report"
    assert model.offered(0) == ["lookup", "erase", "Agent"]
    assert model.offered(1) == ["lookup", "erase"] and not model.infos[1].output_tools
    assert "Be kind." in model.infos[1].instructions and "From a plug-in." in model.infos[1].instructions
    assert [part.content for message in model.requests[1] for part in message.parts] == ["Look it up."]


async def test_a_defined_child_has_its_own_prompt_model_and_tools(caplog):
    child = Script(("erase", {}))
    agents = {"reader": AgentDefinition("Only reads.", "You read.", ["lookup", "Missing"], child)}
    model = Script(
        ("Agent", TASK | {"subagent_type": "writer"}), ("Agent", TASK | {"subagent_type": "reader"})
    )
    run = await Agent(model, instructions="Be kind.", tools=[lookup, erase], agents=agents).run("go")

    assert "- reader: Only reads." in model.infos[0].function_tools[-1].description
    assert "Choose from: reader" in results(run.all_messages())[0].content
    assert child.offered() == ["lookup"] and child.infos[0].instructions == "You read."
    assert "Unknown tool" in results(child.requests[1])[0].content
    assert "Missing" in caplog.text


async def test_a_childs_requests_pass_the_parents_wrappers():
    class Warm(AbstractCapability):
        async def wrap_model_request(self, ctx, *, request_context, handler):
            request_context.model_settings["temperature"] = 1
            return await handler(request_context)

    child = Script()
    await with_child("definition", child, capabilities=[Warm()]).run("go")
    assert child.infos[0].model_settings == {"temperature": 1}


@both_ways
async def test_a_childs_events_are_live_and_marked(how):
    seen, calls, heard = [], [], asyncio.Event()

    async def speak(messages, info):
        yield "child "
        await heard.wait()
        yield "text"

    async def watch(ctx, events):
        calls.append(ctx.run_id)
        async for event in events:
            seen.append(event)
            if isinstance(event, SubagentEvent):
                heard.set()

    parent = with_child(
        how, FunctionModel(stream_function=speak), parent_model=TestModel(custom_output_text="parent")
    )
    run = await parent.run("go", capabilities=[ProcessEventStream(watch)])

    (result,) = results(run.all_messages())
    marked = [event for event in seen if isinstance(event, SubagentEvent)]
    assert result.content == "child text" and run.output == "parent" and len(calls) == 1
    assert marked[0].event == PartStartEvent(0, TextPart("child "))
    assert {event.parent_tool_use_id for event in marked} == {result.tool_call_id}
    assert not any("child" in repr(event) for event in seen if isinstance(event, PartStartEvent))


@both_ways
async def test_usage_and_limits_are_shared(how):
    usage = RunUsage()
    await with_child(how, Script(("lookup", {})), [lookup]).run("go", usage=usage)
    assert (usage.requests, usage.tool_calls) == (4, 2)
    with pytest.raises(UsageLimitExceeded):
        await with_child(how, Script(*[("lookup", {})] * 9), [lookup], max_turns=3).run("go")


@both_ways
@pytest.mark.parametrize(
    ("options", "outcome"),
    [({}, "denied"), ({"allowed_tools": ["erase"]}, "success"), ({"disallowed_tools": ["erase"]}, "denied")],
)
async def test_the_parents_permissions_decide(how, options, outcome):
    child = Script(("erase", {}))
    await with_child(how, child, [Tool(erase, requires_approval=True)], **options).run("go")
    assert results(child.requests[1])[0].outcome == outcome


@both_ways
async def test_cancelling_the_parent_stops_the_child(how):
    started = asyncio.Event()

    async def wait() -> None:
        started.set()
        await asyncio.Future()

    task = asyncio.create_task(with_child(how, Script(("wait", {})), [wait]).run("go"))
    await started.wait()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and asyncio.all_tasks() == {asyncio.current_task()}


@both_ways
async def test_a_childs_failure_is_a_tool_error(how):
    def fail(messages, info):
        raise ModelError("no capacity")

    run = await with_child(how, FunctionModel(fail)).run("go")
    (result,) = results(run.all_messages())
    assert result.outcome == "failed" and "no capacity" in result.content
