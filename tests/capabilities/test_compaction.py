import random

import pytest

from headrace import Agent
from headrace.capabilities import AbstractCapability, AgentDefinition, Compaction
from headrace.core.journal import mended
from headrace.exceptions import ContextTooLongError, ModelError, UserError
from headrace.messages import (
    CompactionEndEvent,
    CompactionPart,
    CompactionStartEvent,
    ModelRequest,
    ModelResponse,
    NativeToolCallPart,
    PartStartEvent,
    RequestUsage,
    SystemPromptPart,
    TextPart,
    ToolCallPart,
    UserPromptPart,
    messages_from_json,
    messages_to_json,
)
from headrace.testing import FunctionModel, TestModel
from tests.capabilities.scripts import Script, results
from tests.loopback import Loopback
from tests.models.samples import ANSWER


class Provider(FunctionModel):
    """Has a real limit, counts tokens its own way, and reads one page of each size before it answers."""

    def __init__(self, limit, pages, chars_per_token=4, summary="THE SUMMARY"):
        super().__init__(self._reply)
        self.limit, self.pages, self.chars_per_token, self.summary = limit, [*pages], chars_per_token, summary
        self.requests, self.summarised, self.refusals = [], [], 0

    def _reply(self, messages, info):
        text = "".join(str(getattr(part, "content", "")) for message in messages for part in message.parts)
        usage = RequestUsage(len(text) // self.chars_per_token + 1, 1)
        if usage.input_tokens > self.limit:
            self.refusals += 1
            raise ContextTooLongError("too long")
        assert isinstance(messages[0], ModelRequest) and isinstance(messages[-1], ModelRequest)
        assert mended(messages) == messages
        assert not parts(messages, CompactionPart)
        if not info.function_tools:
            self.summarised.append(text)
            if isinstance(self.summary, Exception):
                raise self.summary
            return ModelResponse([TextPart(self.summary)], usage)
        self.requests.append(messages)
        part = ToolCallPart("read", {"size": self.pages.pop(0)}) if self.pages else TextPart("done")
        return ModelResponse([part], usage)


async def read(size: int) -> str:
    return "x" * size


def parts(messages, kind):
    return [part for message in messages for part in message.parts if isinstance(part, kind)]


def prompts(messages):
    return [part.text for part in parts(messages, UserPromptPart)]


def agent(model, window=None, **options):
    return Agent(model, tools=[read], compaction=True, context_window=window, usage_limits=None, **options)


def chat(turns, size=400):
    pair = ModelRequest([UserPromptPart("q" * size)]), ModelResponse([TextPart("a" * size)])
    return [*pair] * turns


async def test_a_filling_context_is_summarised_and_the_history_stays_whole():
    model = Provider(2000, [500] * 20)
    opening = [ModelRequest([SystemPromptPart("Be kind.")])]
    run = await agent(model, 2000).run("The task", message_history=opening)

    assert model.refusals == 0 and len(model.summarised) == 1
    assert [len(result.content) for result in results(run.all_messages())] == [500] * 20
    (part,) = parts(run.all_messages(), CompactionPart)
    assert part.summary == "THE SUMMARY" and part.kept_responses == 2
    system, summary, prompt = model.requests[-1][0].parts
    assert system.content == "Be kind." and summary.text.endswith("THE SUMMARY") and prompt.text == "The task"


async def test_a_resumed_history_uses_its_summary():
    run = await agent(Provider(2000, [500] * 14), 2000).run("The task")
    model = Provider(2000, [])
    stored = messages_from_json(messages_to_json(run.all_messages()))
    await agent(model, 2000).run("And now?", message_history=stored)

    summary, *rest = prompts(model.requests[0])
    assert "THE SUMMARY" in summary and rest == ["The task", "And now?"]
    assert not model.summarised and not model.refusals


@pytest.mark.parametrize("seed", range(30))
async def test_every_request_fits_is_valid_and_holds_the_prompt(seed):
    rng = random.Random(seed)
    history = chat(rng.choice([0, 1, 300]))
    window = rng.choice([None, 2000, 8000])
    for turn in range(3):
        pages = [rng.choice([10, 900, 3000, 100_000]) for _ in range(rng.randrange(15))]
        model = Provider(2000, pages, chars_per_token=rng.choice([2, 4, 6]))
        run = await agent(model, window).run(f"Task {turn}", message_history=history)
        assert run.output == "done"
        assert all(prompts(request).count(f"Task {turn}") == 1 for request in model.requests)
        assert run.all_messages()[: len(history)] == history
        history = run.all_messages()


async def test_a_later_summary_builds_on_the_earlier_one():
    model = Provider(2000, [1000] * 20)
    await agent(model, 2000).run("The task")
    assert ["THE SUMMARY" in text for text in model.summarised[:2]] == [False, True]
    assert str(prompts(model.requests[-1])).count("THE SUMMARY") == 1


async def test_a_steered_run_keeps_all_its_prompts():
    steered = Agent(Provider(2000, [1] + [1000] * 10), compaction=True, context_window=2000)

    @steered.tool(name="read")
    async def read_and_steer(ctx, size: int) -> str:
        if size == 1:
            ctx.enqueue("Use tabs")
        return "x" * size

    await steered.run("The task")
    assert prompts(steered.options.model.requests[-1])[1:] == ["The task", "Use tabs"]


async def test_the_events_frame_a_summary_that_is_not_streamed():
    talker = Agent(TestModel(custom_output_text="Hi"), compaction=True, context_window=1000)
    async with talker.run_stream_events("go", message_history=chat(10)) as stream:
        start, end, *rest = [event async for event in stream]
    assert isinstance(start, CompactionStartEvent) and (start.reason, start.messages_before) == (
        "threshold",
        21,
    )
    assert isinstance(end, CompactionEndEvent) and end.summary == "Hi"
    assert end.tokens_after < 800 < start.tokens_before
    assert sum(isinstance(event, PartStartEvent) for event in rest) == 1


async def test_a_prompt_that_can_never_fit_fails_and_does_not_block_the_next():
    model = Provider(2000, [])
    with pytest.raises(ContextTooLongError):
        await agent(model, 2000).run("x" * 50_000, message_history=chat(2))
    assert len(model.summarised) == 1

    failed = [ModelRequest([UserPromptPart("x" * 50_000)])]
    assert (await agent(model, 2000).run("Shorter", message_history=failed)).output == "done"


async def test_a_context_that_stays_full_is_not_summarised_every_round():
    model = Provider(2000, [80] * 15)
    await agent(model, 2000).run("x" * 6800)
    assert 0 < len(model.summarised) < 3


@pytest.mark.parametrize("summary", [ModelError("down"), " "])
async def test_a_failed_summary_loses_nothing(summary):
    model = Provider(2000, [6500, 10, 10, 10], summary=summary)
    run = await agent(model, 2000).run("go")
    assert len(model.summarised) == 1 and not parts(run.all_messages(), CompactionPart)
    assert len(results(model.requests[-1])) == 4
    with pytest.raises(ContextTooLongError):
        await agent(Provider(2000, [9000], summary=summary), 2000).run("go")


async def test_the_window_of_a_known_model_is_looked_up():
    class Known(Provider):
        model_name, system = "gpt-4o", "openai"

    model = Known(128_000, [100_000] * 6)
    await agent(model).run("go")
    assert len(model.summarised) == 1 and not model.refusals


async def test_a_sub_agent_compacts_its_own_context():
    child = Provider(2000, [1000] * 12)
    parent = Script(("Agent", {"description": "read", "prompt": "Read on."}))
    run = await agent(parent, 2000, agents={"reader": AgentDefinition("Reads.", "Read.", model=child)}).run(
        "go"
    )
    assert child.summarised and results(run.all_messages())[0].content == "done"
    assert not parts(run.all_messages(), CompactionPart)


@pytest.mark.parametrize("options", [{"context_window": 0}, {"threshold": 80}])
def test_wrong_settings_are_refused(options):
    with pytest.raises(UserError, match=next(iter(options))):
        Compaction(**options)


async def test_what_an_outer_capability_hides_reaches_neither_the_model_nor_the_summary():
    class Hide(AbstractCapability):
        async def wrap_model_request(self, ctx, *, request_context, handler):
            request_context.messages[0] = ModelRequest([UserPromptPart(f"Hidden {ctx.run_step}")])
            return await handler(request_context)

    model = Provider(2000, [1000] * 12)
    await agent(model, 2000, capabilities=[Hide()]).run("A password")
    assert len(model.summarised) == 1 and "password" not in repr([model.requests, model.summarised])
    assert prompts(model.requests[-1])[-1] == "Hidden 13"


@pytest.mark.parametrize(("tool_loop_tokens", "summaries"), [(400_000, 0), (0, 0), (1000, 1)])
async def test_usage_summed_over_a_providers_own_tools_is_not_the_contexts_size(tool_loop_tokens, summaries):
    usage = RequestUsage(400_500, 10, tool_loop_tokens=tool_loop_tokens)
    searched = ModelResponse([NativeToolCallPart("web_search"), TextPart("Found")], usage)
    model = Provider(10_000, [])
    await agent(model, 10_000).run("Go on", message_history=[*chat(3)[:-1], searched])
    assert len(model.summarised) == summaries


async def test_a_history_far_above_the_window_is_summarised_in_stages_with_every_turn():
    history = []
    for number in range(150):
        history += ModelRequest([UserPromptPart(f"<{number}>" + "q" * 400)]), ModelResponse([TextPart("a")])
    await agent(model := Provider(3000, []), 3000).run("Go on", message_history=history)
    seen = "".join([*model.summarised, *prompts(model.requests[0])])
    assert [seen.count(f"<{number}>") for number in range(150)] == [1] * 150
    assert len(model.summarised) > 2 and all("THE SUMMARY" in text for text in model.summarised[1:])


async def test_a_paused_turn_is_finished_before_it_is_summarised():
    replies = [
        ModelResponse([TextPart("So far")], RequestUsage(9000, 10), state="suspended"),
        ModelResponse([TextPart("Done")]),
    ]
    model = FunctionModel(lambda messages, info: replies.pop(0))
    result = await agent(model, 10_000).run("Search", message_history=chat(3))
    assert (result.output[-4:], parts(result.all_messages(), CompactionPart)) == ("Done", [])


async def test_a_summary_request_writes_no_cache():
    async with Loopback(default=ANSWER["anthropic"]) as server:
        await agent(server.model("anthropic:test"), 2000).run("Go on", message_history=chat(10))
    assert [b"cache_control" in request.body for request in server.requests] == [False, True]
