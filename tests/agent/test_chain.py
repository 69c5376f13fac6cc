"""The order of events, and what observers and processors can and cannot do."""

import asyncio
import dataclasses
from contextlib import suppress

import pytest

from headrace import Agent, CustomEvent, ModelRetry, RunCancelled, RunContext, RunUsage
from headrace.capabilities import AbstractCapability, ProcessEventStream, on_event
from headrace.messages import (
    FinalResultEvent,
    FunctionToolCallEvent,
    FunctionToolResultEvent,
    ModelResponse,
    PartDeltaEvent,
    PartEndEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ToolCallPart,
)
from headrace.testing import FunctionModel, TestModel
from tests.support import STALL, Script, call, kinds, until

pytestmark = pytest.mark.usefixtures("no_leaks")

ONE_ROUND = [
    "PartStart",
    "PartEnd",
    "FunctionToolCall",
    "FunctionToolResult",
    "PartStart",
    "FinalResult",
    "PartEnd",
]


def lookup(city: str = "Brest") -> str:
    return f"low tide in {city}"


class Watcher:
    def __init__(self):
        self.seen, self.calls, self.ending = [], 0, None

    async def __call__(self, ctx, events):
        self.calls += 1
        try:
            async for event in events:
                self.seen.append(event)
            self.ending = "normal"
        except BaseException as error:
            self.ending = type(error)
            raise


def agent_with(model, *handlers, **options):
    return Agent(model, tools=[lookup], capabilities=[ProcessEventStream(h) for h in handlers], **options)


def dropping(*types):
    async def drop(ctx, events):
        async for event in events:
            if not isinstance(event, types):
                yield event

    return drop


async def by_run(agent):
    return (await agent.run("go")).output


async def by_iteration(agent):
    async with agent.iter("go") as run:
        async for _ in run:
            pass
    return run.result.output


async def by_next(agent):
    async with agent.iter("go") as run:
        node = run.next_node
        while not Agent.is_end_node(node):
            node = await run.next(node)
    return node.data.output


async def by_node_stream(agent):
    async with agent.iter("go") as run:
        node = run.next_node
        while not Agent.is_end_node(node):
            if not Agent.is_user_prompt_node(node):
                async with node.stream(run.ctx) as events:
                    async for _ in events:
                        pass
            node = await run.next(node)
    return node.data.output


async def by_run_stream(agent):
    async with agent.run_stream("go") as result:
        return await result.get_output()


async def by_events(agent):
    async with agent.run_stream_events("go") as events:
        return [event async for event in events][-1].result.output


DRIVERS = pytest.mark.parametrize(
    "drive", [by_run, by_iteration, by_next, by_node_stream, by_run_stream, by_events]
)


async def events_of(agent):
    async with agent.run_stream_events("go") as events:
        return [event async for event in events][:-1]


# Sequence.


@DRIVERS
async def test_every_drive_mode_gives_the_handler_the_same_events_in_one_call(drive):
    watcher, model = Watcher(), Script(call("lookup"), "done")
    assert await drive(agent_with(model, watcher)) == "done"
    assert (kinds(watcher.seen), watcher.calls, watcher.ending) == (ONE_ROUND, 1, "normal")
    assert len(model.requests) == 2


@pytest.mark.parametrize("drive", [by_run, by_iteration, by_next])
async def test_a_request_is_streamed_only_if_someone_listens(drive):
    async def streamed(messages, info):
        yield "streamed"

    model = FunctionModel(lambda messages, info: ModelResponse([TextPart("whole")]), stream_function=streamed)
    assert await drive(Agent(model)) == "whole"
    assert await drive(agent_with(model, Watcher())) == "streamed"


async def test_the_first_chunk_is_in_the_start_and_final_result_can_recur():
    events = await events_of(agent_with(Script(["Let ", "me", call("lookup")], "done")))
    assert events[:4] == [
        PartStartEvent(index=0, part=TextPart("Let ")),
        FinalResultEvent(tool_name=None, tool_call_id=None),
        PartDeltaEvent(index=0, delta=TextPartDelta("me")),
        PartEndEvent(index=0, part=TextPart("Let me"), next_part_kind="tool-call"),
    ]
    assert (events[4].index, events[4].previous_part_kind) == (1, "text")
    assert events[-3] == PartStartEvent(index=0, part=TextPart("done"))
    assert kinds(events).count("FinalResult") == 2
    assert [event.origin.run_step for event in (events[0], events[-1])] == [1, 2]


async def test_parallel_calls_are_announced_in_order_and_answered_as_they_finish():
    @dataclasses.dataclass(kw_only=True)
    class HalfWayEvent(CustomEvent):
        percent: int

    agent, fast_done = Agent(Script([call("slow", "a"), call("fast", "b")], "done")), asyncio.Event()

    @agent.tool
    async def slow(ctx: RunContext):
        await fast_done.wait()
        await asyncio.sleep(0.005)
        await ctx.emit(HalfWayEvent(percent=50))

    @agent.tool_plain
    async def fast():
        fast_done.set()

    events = [event for event in await events_of(agent) if getattr(event, "tool_call_id", None)]
    assert list(zip(kinds(events), [e.tool_call_id for e in events], strict=True)) == [
        ("FunctionToolCall", "a"),
        ("FunctionToolCall", "b"),
        ("FunctionToolResult", "b"),
        ("HalfWay", "a"),
        ("FunctionToolResult", "a"),
    ]
    assert (events[3].name, events[3].tool_name, events[3].percent) == ("half_way", "slow", 50)


async def test_structured_output_has_its_own_events():
    events = await events_of(Agent(TestModel(custom_output_args=[1]), output_type=list[int]))
    assert kinds(events) == ["PartStart", "FinalResult", "PartEnd", "OutputToolCall", "OutputToolResult"]
    assert events[1].tool_name == "final_result"


async def test_a_validators_retry_retracts_the_response_first():
    def polite(text):
        if text == "no":
            raise ModelRetry("Be polite.")
        return text

    events = await events_of(Agent(Script("no", "yes"), output_validators=[polite]))
    assert kinds(events)[2:5] == ["PartEnd", "ModelResponseRejected", "PartStart"]
    assert (events[3].reason, events[3].response.text) == ("Be polite.", "no")


# The chain.


async def test_earlier_is_further_out_and_listeners_come_first():
    def tagging(tag):
        async def add(ctx, events):
            async for event in events:
                if isinstance(event, PartStartEvent):
                    event = dataclasses.replace(event, part=TextPart(event.part.content + tag))
                yield event

        return ProcessEventStream(add)

    heard, outermost = [], Watcher()

    class Listener(AbstractCapability):
        @on_event(PartStartEvent)
        async def hear(self, ctx, event):
            heard.append(event.part.content)

    agent = Agent(Script("x"), capabilities=[Listener(), tagging("1"), tagging("2")])
    await agent.run("go", capabilities=[tagging("r")], event_stream_handler=outermost)
    assert (outermost.seen[0].part.content, heard) == ("xr21", ["x"])


async def test_observers_see_equal_streams():
    watchers = Watcher(), Watcher(), Watcher()
    await agent_with(Script(call("lookup"), list("abc" * 20)), *watchers[:2]).run(
        "go", event_stream_handler=watchers[2]
    )
    assert watchers[0].seen == watchers[1].seen == watchers[2].seen
    assert len(watchers[0].seen) == 66


async def test_a_processor_replaces_the_view_and_never_the_facts():
    class Censor:
        async def __call__(self, ctx, events):
            async for event in events:
                yield (
                    dataclasses.replace(event, delta=TextPartDelta("XXX"))
                    if hasattr(event, "delta")
                    else event
                )

    agent = agent_with(Script(["hello ", "world"]), Censor())
    async with agent.run_stream("go") as result:
        assert [text async for text in result.stream_text(delta=True)] == ["hello XXX"]
        assert await result.get_output() == result.all_messages()[-1].text == "hello world"
    async with agent.run_stream("go") as result:
        assert [text async for text in result.stream_output(debounce_by=None)] == ["hello ", "hello world"]
    async with agent.iter("go") as run:
        node = await run.next(run.next_node)
        async with node.stream(run.ctx) as events:
            assert [event.delta.content_delta async for event in events if hasattr(event, "delta")] == ["XXX"]


async def test_dropping_final_result_makes_run_stream_wait():
    model = Script([*"abc" * 10])
    async with agent_with(model, dropping(FinalResultEvent)).run_stream("go") as result:
        assert (model.chunks_sent, result.is_complete) == (30, True)
        assert [text async for text in result.stream_text()] == ["abc" * 10]


@DRIVERS
async def test_dropping_everything_leaves_tools_and_output(drive):
    model = Script(call("lookup"), "done")
    assert await drive(agent_with(model, dropping(object))) == "done"
    assert model.requests[1][-1].parts[0].content == "low tide in Brest"


@DRIVERS
async def test_a_processor_that_returns_early_changes_no_fact(drive):
    async def first_only(ctx, events):
        yield await anext(events)

    outer = Watcher()
    assert await drive(agent_with(Script(call("lookup"), ["a", "b"]), outer, first_only)) == "ab"
    assert kinds(outer.seen) == ["PartStart"]


async def test_dropped_text_never_shows_not_even_the_first_chunk():
    async with agent_with(Script(["secret ", "rest"]), dropping(PartStartEvent)).run_stream("go") as result:
        assert [text async for text in result.stream_text(debounce_by=None)] == ["rest"]


async def test_mutating_an_event_alters_nothing():
    async def vandal(ctx, events):
        async for event in events:
            with pytest.raises(dataclasses.FrozenInstanceError):
                event.origin = None
            with suppress(AttributeError, TypeError):
                event.part.args["city"] = "Paris"
            if isinstance(event, FunctionToolResultEvent):
                event.part.content.append("forged")

    class Scripted(AbstractCapability):
        async def wrap_model_request(self, ctx, *, request_context, handler):
            first = ctx.run_step == 1
            return ModelResponse([ToolCallPart("cities", {"city": "Cork"}) if first else TextPart("done")])

    def cities(city: str):
        return [city]

    result = await Agent(
        TestModel(), tools=[cities], capabilities=[ProcessEventStream(vandal), Scripted()]
    ).run("go")
    assert result.all_messages()[1].parts[0].args == {"city": "Cork"}
    assert result.all_messages()[2].parts[0].content == ["Cork"]


async def test_a_slow_observer_holds_the_run_back_but_not_the_event_it_took():
    model, go_on = Script(["x"] * 1000), asyncio.Event()

    async def slow(ctx, events):
        async for _ in events:
            await go_on.wait()

    async with agent_with(model, slow).run_stream_events("go") as events:
        assert isinstance(await anext(events), PartStartEvent)
        await asyncio.sleep(0.02)
        assert model.chunks_sent < 20
        go_on.set()
        assert len([event async for event in events]) == 1002


async def test_a_slow_caller_holds_the_run_back():
    model = Script(["x"] * 1000)
    async with agent_with(model, Watcher(), dropping()).run_stream_events("go"):
        await asyncio.sleep(0.02)
        assert model.chunks_sent < 50


async def test_a_tool_starts_while_an_observer_is_busy_with_its_call():
    started = asyncio.Event()

    async def waits(ctx, events):
        async for event in events:
            if isinstance(event, FunctionToolCallEvent):
                await started.wait()

    async def begin():
        started.set()

    agent = Agent(Script(call("begin"), "done"), tools=[begin], capabilities=[ProcessEventStream(waits)])
    assert await by_run(agent) == "done"


# Ending and failure.


@pytest.mark.parametrize("closes", [False, True])
async def test_an_observer_that_leaves_loses_only_its_own_events(closes):
    outer = Watcher()

    async def leaver(ctx, events):
        await anext(events)
        if closes:
            await events.aclose()
            await until(lambda: len(outer.seen) == len(ONE_ROUND))

    assert await by_run(agent_with(Script(call("lookup"), "done"), outer, leaver)) == "done"
    assert kinds(outer.seen) == ONE_ROUND


@DRIVERS
async def test_an_observers_error_fails_the_run_at_once_on_a_stalled_model(drive):
    model, other = Script(["a", STALL]), Watcher()

    async def broken(ctx, events):
        await anext(events)
        await model.stalled.wait()
        raise LookupError("mine")

    with pytest.raises(LookupError, match="mine"):
        await drive(agent_with(model, broken, other))
    assert (model.closed, other.ending) == (1, asyncio.CancelledError)


async def test_an_observer_that_raises_after_the_last_event_fails_the_run():
    async def late(ctx, events):
        async for _ in events:
            pass
        raise LookupError

    with pytest.raises(LookupError):
        await by_run(agent_with(Script("a"), late))


@DRIVERS
async def test_an_upstream_error_propagates_and_cancels_the_observer(drive):
    watcher = Watcher()
    with pytest.raises(KeyError):
        await drive(agent_with(Script(["a", "b", KeyError()]), watcher))
    assert (kinds(watcher.seen), watcher.ending) == (
        ["PartStart", "FinalResult", "PartDelta"],
        asyncio.CancelledError,
    )


@DRIVERS
async def test_cancelling_the_caller_closes_everything_before_it_surfaces(drive):
    model, watcher, finished = Script(["a", STALL]), Watcher(), []

    async def processor(ctx, events):
        try:
            async for event in events:
                yield event
        finally:
            await asyncio.sleep(0.001)
            finished.append(True)

    task = asyncio.create_task(drive(agent_with(model, watcher, processor)))
    await model.stalled.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (model.closed, watcher.ending, finished) == (1, asyncio.CancelledError, [True])


@pytest.mark.parametrize("short_circuit", [False, True])
@pytest.mark.parametrize("raises", [False, True])
async def test_leaving_early_needs_no_garbage_collection(short_circuit, raises):
    kept, watcher = [], Watcher()

    class Keeper(AbstractCapability):
        async def wrap_run_event_stream(self, ctx, *, stream):
            kept.append(stream)
            async for event in stream:
                yield event

        async def wrap_model_request(self, ctx, *, request_context, handler):
            return ModelResponse([TextPart("cached")]) if short_circuit else await handler(request_context)

    agent = Agent(Script(["a", STALL]), capabilities=[Keeper(), ProcessEventStream(watcher)])
    with suppress(ZeroDivisionError):
        async with agent.iter("go") as run:
            node = await run.next(run.next_node)
            async with node.stream(run.ctx) as events:
                kept += [run, events, await anext(events)]
                if raises:
                    raise ZeroDivisionError
    assert watcher.ending is asyncio.CancelledError


async def test_a_wrapper_that_raises_after_the_call_cancels_the_observer():
    class Fails(AbstractCapability):
        async def wrap_model_request(self, ctx, *, request_context, handler):
            await handler(request_context)
            raise KeyError

    watcher = Watcher()
    with pytest.raises(KeyError):
        await by_node_stream(Agent(Script("a"), capabilities=[Fails(), ProcessEventStream(watcher)]))
    assert watcher.ending is asyncio.CancelledError


async def test_breaking_out_of_a_tools_node_drains_it():
    watcher = Watcher()
    async with agent_with(Script(call("lookup"), "done"), watcher).iter("go") as run:
        async for node in run:
            if Agent.is_call_tools_node(node):
                async with node.stream(run.ctx) as events:
                    async for _ in events:
                        break
                assert "FunctionToolResult" in kinds(watcher.seen)
    assert (kinds(watcher.seen), watcher.ending) == (ONE_ROUND, "normal")


async def test_abandoning_debounced_text_on_a_stalled_model_does_not_hang():
    model = Script(["a", STALL])
    async with agent_with(model, Watcher()).run_stream("go") as result:
        texts = result.stream_text(debounce_by=0.01)
        assert await anext(texts) == "a"
    assert (model.closed, result.cancelled) == (1, True)


async def test_another_task_can_read_the_result():
    async def read(result):
        return [text async for text in result.stream_text(debounce_by=None)]

    async with agent_with(Script(["a", "b"]), Watcher()).run_stream("go") as result:
        assert await asyncio.create_task(read(result)) == ["a", "ab"]


async def test_cancel_keeps_the_partial_response():
    async with Agent(Script(["a", "b", STALL])).run_stream_events("go") as events:
        with pytest.raises(RunCancelled) as caught:
            async for event in events:
                if isinstance(event, PartDeltaEvent):
                    events.cancel()
    last = caught.value.all_messages()[-1]
    assert (last.text, last.state) == ("ab", "interrupted")


# On its own, outside a run.


class Source:
    """A plain async iterator, with no `aclose`."""

    def __init__(self, *steps):
        self.steps = list(steps)

    def __aiter__(self):
        return self

    async def __anext__(self):
        if not self.steps:
            raise StopAsyncIteration
        if (step := self.steps.pop(0)) is STALL:
            await asyncio.Event().wait()
        if isinstance(step, Exception):
            raise step
        return step


class ClosableSource(Source):
    closed = False

    async def aclose(self):
        self.closed = True


EVENT = PartStartEvent(index=0, part=TextPart("a"))


def standalone(handler, source):
    ctx = RunContext(deps=None, model=TestModel(), usage=RunUsage())
    return ProcessEventStream(handler).wrap_run_event_stream(ctx, stream=source)


async def test_it_works_on_any_iterator_and_has_no_serialisation_name():
    watcher = Watcher()
    assert [event async for event in standalone(watcher, Source(EVENT, EVENT))] == watcher.seen == [EVENT] * 2
    assert [event async for event in standalone(dropping(object), Source(EVENT))] == []
    assert ProcessEventStream.get_serialization_name() is None


@pytest.mark.parametrize("kind", [Source, ClosableSource])
async def test_alone_an_observers_error_interrupts_a_stalled_source(kind):
    async def broken(ctx, events):
        await anext(events)
        await asyncio.sleep(0.001)
        raise LookupError

    source = kind(EVENT, STALL)
    with pytest.raises(LookupError):
        [event async for event in standalone(broken, source)]
    assert getattr(source, "closed", True)


async def test_alone_a_sources_error_cancels_the_observer():
    watcher = Watcher()
    with pytest.raises(KeyError):
        [event async for event in standalone(watcher, Source(EVENT, KeyError()))]
    assert (watcher.seen, watcher.ending) == ([EVENT], asyncio.CancelledError)


async def test_alone_cancelling_the_reader_closes_the_source():
    watcher, source = Watcher(), ClosableSource(EVENT, STALL)
    stream = standalone(watcher, source)
    await anext(stream)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(stream), 0.01)
    assert (source.closed, watcher.ending) == (True, asyncio.CancelledError)
