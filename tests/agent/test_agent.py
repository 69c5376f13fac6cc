"""Running an agent: answers, models, limits and history."""

import asyncio
from dataclasses import dataclass
from typing import TypedDict

import pydantic
import pytest

from headrace import (
    Agent,
    ModelRetry,
    RunContext,
    SkipModelRequest,
    UsageLimitExceeded,
    UsageLimits,
    UserError,
)
from headrace.capabilities import AbstractCapability, ProcessEventStream
from headrace.exceptions import OutputRetriesExceeded, OutputTruncated, RunCancelled
from headrace.messages import ModelResponse, TextPart, ToolCallPart, messages_from_json
from headrace.models import Model
from headrace.testing import FunctionModel, TestModel
from tests import loopback
from tests.support import STALL, Script, assert_valid_history, call, kinds

pytestmark = pytest.mark.usefixtures("no_leaks")


def lookup() -> str:
    return "low tide"


async def ignore(ctx, events):
    pass


def refuse_no(text):
    if text == "no":
        raise ModelRetry("Not that.")
    return text


class Whole(Model):
    model_name, system = "whole", "test"

    async def request(self, messages, model_settings, model_request_parameters):
        return ModelResponse([TextPart("whole")])


async def test_text_before_a_tool_call_is_not_the_answer():
    agent = Agent(Script(["Let me ", "see.", call("lookup")], ["Low ", "tide."]), tools=[lookup])
    async with agent.run_stream("go") as result:
        texts = [text async for text in result.stream_text(debounce_by=None)]
        assert texts == ["Let me ", "Let me see.", "Low ", "Low tide."]
        assert await result.get_output() == "Low tide."
        assert (result.usage.requests, result.usage.tool_calls) == (2, 1)


@pytest.mark.parametrize(("delta", "expected"), [(False, ["no", "y", "yes"]), (True, ["yes"])])
async def test_run_stream_carries_on_through_a_validators_retry(delta, expected):
    async with Agent(Script("no", ["y", "es"]), output_validators=[refuse_no]).run_stream("go") as result:
        assert [text async for text in result.stream_text(delta=delta, debounce_by=None)] == expected
        assert await result.get_output() == "yes"


async def test_text_can_be_read_after_the_output():
    async with Agent(Script(["a", "b"])).run_stream("go") as result:
        await result.get_output()
        assert [text async for text in result.stream_text(delta=True)] == ["ab"]


async def test_a_model_node_streams_text():
    async with Agent(Script(["a", "b"])).iter("go") as run:
        node = await run.next(run.next_node)
        assert node.request.parts[0].content == "go"
        async with node.stream(run.ctx) as stream:
            assert [text async for text in stream.stream_text(debounce_by=None)] == ["a", "ab"]
        with pytest.raises(UserError, match="already taken"):
            await node.stream(run.ctx).__aenter__()
        assert (await run.next(node)).model_response.text == "ab"


def test_run_sync_with_deps_and_instructions():
    model = Script(call("whose"), "done")
    agent = Agent(model, deps_type=str, system_prompt="First.", instructions="Second.")

    @agent.instructions
    def third(ctx: RunContext[str]):
        return f"For {ctx.deps}."

    @agent.tool(name="whose")
    def owner(ctx: RunContext[str]):
        return ctx.deps

    assert agent.run_sync("go", deps="Ann", instructions="Last.").all_messages()[2].parts[0].content == "Ann"
    assert model.infos[0].instructions == "First.\n\nSecond.\n\nFor Ann.\n\nLast."


async def test_history_goes_through_json_and_continues():
    first = await Agent(Script(call("lookup"), "one"), tools=[lookup]).run("go")
    history = messages_from_json(first.all_messages_json())
    assert history == first.all_messages()
    second = await Agent(Script("two")).run("again", message_history=history)
    assert (len(history), len(second.all_messages()), len(second.new_messages())) == (4, 6, 2)


async def test_a_dangling_call_in_the_history_is_answered_and_not_run():
    model = Script("done")
    await Agent(model, tools=[lookup]).run("go", message_history=[ModelResponse([ToolCallPart("lookup")])])
    assert_valid_history(model.requests[0])
    assert model.requests[0][1].parts[0].outcome == "interrupted"


async def test_enqueue_makes_the_run_go_on():
    class Insists(AbstractCapability):
        async def before_stop(self, ctx, *, output):
            if output == "draft":
                ctx.enqueue("Check it.")

    assert (await Agent(Script("draft", "checked"), capabilities=[Insists()]).run("go")).output == "checked"


@pytest.mark.parametrize(
    ("limits", "name"),
    [
        (UsageLimits(request_limit=3), "request_limit"),
        (UsageLimits(tool_calls_limit=2), "tool_calls_limit"),
        (UsageLimits(output_tokens_limit=2), "output_tokens_limit"),
    ],
)
async def test_limits_end_a_run_with_a_valid_history(limits, name):
    model = Script(call("lookup"))
    async with Agent(model, tools=[lookup]).run_stream_events("go", usage_limits=limits) as events:
        with pytest.raises(UsageLimitExceeded, match=name):
            [event async for event in events]
    assert len(model.requests) == 3
    assert_valid_history(events.all_messages())


async def test_a_budget_that_cannot_be_kept_is_refused():
    with pytest.raises(UserError, match="no known price"):
        await Agent(Script("a"), max_budget_usd=1).run("go")


# Models.


async def test_a_model_that_cannot_stream_says_so():
    assert (await Agent(Whole()).run("go")).output == "whole"
    with pytest.raises(UserError, match=r"does not support streamed requests.*capability"):
        await Agent(Whole(), capabilities=[ProcessEventStream(ignore)]).run("go")
    with pytest.raises(UserError, match="does not support streamed requests") as caught:
        await Agent(Whole()).run_stream("go").__aenter__()
    assert "capability" not in str(caught.value)


@pytest.mark.parametrize("how", ["return", "skip", "swap", "get_model", "selector"])
async def test_only_the_model_really_called_must_stream(how):
    class Diverts(AbstractCapability):
        def get_model(self):
            return {"get_model": Script("other"), "selector": lambda selection: Script("other")}.get(how)

        async def wrap_model_request(self, ctx, *, request_context, handler):
            if how == "return":
                return ModelResponse([TextPart("other")])
            if how == "skip":
                raise SkipModelRequest(ModelResponse([TextPart("other")]))
            if how == "swap":
                request_context.model = Script("other")
            return await handler(request_context)

    async with Agent(Whole(), capabilities=[Diverts()]).run_stream_events("go") as events:
        assert kinds([event async for event in events]) == [
            "PartStart",
            "FinalResult",
            "PartEnd",
            "AgentRunResult",
        ]
    assert events.result.output == "other"


async def test_a_response_that_a_wrapper_replaces_is_retracted():
    class Replaces(AbstractCapability):
        async def wrap_model_request(self, ctx, *, request_context, handler):
            await handler(request_context)
            return ModelResponse([TextPart("better")])

    async with Agent(Script("first"), capabilities=[Replaces()]).run_stream_events("go") as stream:
        events = [event async for event in stream]
    assert kinds(events)[2:5] == ["PartEnd", "ModelResponseRejected", "PartStart"]
    assert events[4].origin.supersedes(events[0].origin)


async def test_one_agent_serves_many_runs_at_once():
    async def echo(messages, info):
        for letter in messages[0].parts[0].content:
            await asyncio.sleep(0)
            yield letter

    agent = Agent(FunctionModel(stream_function=echo), capabilities=[ProcessEventStream(ignore)])
    prompts = [f"prompt {number}" for number in range(50)]
    assert [result.output for result in await asyncio.gather(*map(agent.run, prompts))] == prompts


# Structured output.


class City(pydantic.BaseModel):
    name: str


@dataclass
class Port:
    name: str


SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}


@pytest.mark.parametrize(
    ("output_type", "expected"),
    [
        (City, City(name="Cork")),
        (Port, Port("Cork")),
        (SCHEMA, {"name": "Cork"}),
        (City | str, City(name="Cork")),
    ],
)
async def test_structured_output_is_validated_and_retried(output_type, expected):
    model = Script(call("final_result", name=3), call("final_result", name="Cork"))
    result = await Agent(model, output_type=output_type).run("go")
    assert result.output == expected
    assert "name" in model.requests[1][-1].parts[0].content
    assert_valid_history(result.all_messages())


async def test_the_standard_librarys_typed_dict_is_an_output_type():
    class Place(TypedDict):
        name: str

    assert (await Agent(TestModel(), output_type=Place).run("go")).output == {"name": "a"}
    assert (await Agent(TestModel(), output_type=list[Place] | None).run("go")).output == []


@pytest.mark.parametrize("mode", ["tool", "native"])
async def test_json_text_is_accepted_and_prose_is_not(mode):
    model = Script("It is Cork.", '```json\n{"name": "Cork"}\n```')
    assert (await Agent(model, output_type=City, output_mode=mode).run("go")).output == City(name="Cork")
    assert bool(model.infos[0].output_tools) == (mode == "tool")
    with pytest.raises(OutputRetriesExceeded):
        await Agent(Script("It is Cork."), output_type=City, output_mode=mode).run("go")


async def test_an_answer_cut_by_the_token_limit_says_so(caplog):
    async with loopback.Loopback(default=loopback.text('{"name": "Co', reason="length")) as server:
        assert (await Agent(server.model()).run("go")).truncated
        assert "token limit" in caplog.text
        with pytest.raises(OutputTruncated):
            await Agent(server.model(), output_type=City).run("go")


async def test_mistakes_in_options_are_named():
    with pytest.raises(TypeError, match="toolz"):
        Agent(TestModel(), toolz=[])
    with pytest.raises(TypeError, match="modle"):
        await Agent(TestModel()).run("go", modle="x")
    with pytest.raises(UserError, match="ProcessEventStream"):
        await Agent(TestModel(), capabilities=[ignore]).run("go")
    with pytest.raises(UserError, match="JSON schema is not valid"):
        await Agent(TestModel(), output_type={"type": "thing"}).run("go")
    with pytest.raises(UserError, match="Two tools"):
        await Agent(TestModel(), tools=[lookup, Agent(name="lookup")]).run("go")


async def test_deltas_never_show_what_a_validator_did_not_pass():
    def censor(context, text):
        if "forbidden" in text:
            raise PermissionError
        return text.replace("42", "**")

    async with Agent(Script(["It is ", "42"]), output_validators=[censor]).run_stream("go") as result:
        assert [text async for text in result.stream_text(delta=True)] == ["It is **"]
    async with Agent(Script("forbidden"), output_validators=[censor]).run_stream("go") as result:
        with pytest.raises(PermissionError):
            await anext(result.stream_text(delta=True))


async def test_text_and_output_can_be_awaited_together():
    async def read(result):
        return "".join([text async for text in result.stream_text(delta=True, debounce_by=None)])

    async with Agent(Script(["x"] * 100)).run_stream("go") as result:
        assert await asyncio.gather(read(result), result.get_output()) == ["x" * 100] * 2


async def test_cancel_ends_the_text_quietly():
    async with Agent(Script(["a", STALL])).run_stream("go") as result:
        async for _ in result.stream_text(debounce_by=None):
            await result.cancel()
        with pytest.raises(RunCancelled):
            await result.get_output()


async def test_an_error_that_nobody_read_surfaces_on_leaving():
    with pytest.raises(KeyError):
        async with Agent(Script(["a", KeyError()])).run_stream_events("go") as events:
            await anext(events)


async def test_an_observer_finishes_its_last_event_before_a_limit_ends_the_run():
    saved = []

    async def save(ctx, events):
        async for event in events:
            await asyncio.sleep(0.001)
            saved.append(event)

    with pytest.raises(UsageLimitExceeded):
        await Agent(Script(call("lookup")), tools=[lookup], max_turns=1).run("go", event_stream_handler=save)
    assert kinds(saved)[-1] == "FunctionToolResult"


async def test_mistakes_in_tools_are_named():
    def weather(city: str):
        return next(iter(()))

    with pytest.raises(UserError, match="tool_plain"):
        Agent().tool(weather)
    with pytest.raises(RuntimeError, match="StopIteration"):
        await Agent(TestModel(), tools=[weather]).run("go")
