import asyncio
import dataclasses
import json

import pytest

from headrace import (
    AgentClient,
    AgentOptions,
    AssistantMessage,
    Client,
    ModelRetry,
    PartDeltaEvent,
    PartEndEvent,
    ProcessEventStream,
    ResultMessage,
    TextBlock,
    TextPart,
    TextPartDelta,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    UserError,
    query,
)
from headrace.testing import DeltaThinkingPart
from tests import loopback
from tests.support import STALL, Script, assert_valid_history, call, open_sockets, until

pytestmark = pytest.mark.usefixtures("no_leaks")


def lookup(city: str):
    return f"low tide in {city}"


def story():
    return Script(
        [{0: DeltaThinkingPart("Hm")}, "Let ", "me.", call("lookup", "c1", city="Cork")], ["Low ", "tide."]
    )


async def ask(model, prompt="go", **options):
    options = AgentOptions(model, **{"tools": [lookup], "builtin_tools": False} | options)
    return [message async for message in query(prompt=prompt, options=options)]


def blocks(messages):
    return [message.content[0] for message in messages if message.type in ("assistant", "user")]


async def test_messages_come_in_order_with_one_block_each():
    messages = await ask(story())
    assert [m.type for m in messages] == ["system", *["assistant"] * 3, "user", "assistant", "result"]
    assert blocks(messages) == [
        ThinkingBlock("Hm"),
        TextBlock("Let me."),
        ToolUseBlock("c1", "lookup", {"city": "Cork"}),
        ToolResultBlock("c1", "low tide in Cork", False),
        TextBlock("Low tide."),
    ]
    init, result = messages[0], messages[-1]
    assert (init.subtype, init.tools, init.data["session_id"]) == ("init", ["lookup"], result.session_id)
    assert (result.subtype, result.is_error, result.result, result.num_turns) == (
        "success",
        False,
        "Low tide.",
        2,
    )


async def test_partial_messages_only_add_stream_events():
    messages = await ask(story(), include_partial_messages=True)
    assert blocks(messages) == blocks(await ask(story()))
    assert [m.event if m.type == "stream_event" else m.type for m in messages[1:10]] == [
        {"type": "content_block_start", "index": 0, "content_block": {"type": "thinking", "thinking": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "thinking_delta", "thinking": "Hm"}},
        {"type": "content_block_stop", "index": 0},
        "assistant",
        {"type": "content_block_start", "index": 1, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 1, "delta": {"type": "text_delta", "text": "Let "}},
        {"type": "content_block_delta", "index": 1, "delta": {"type": "text_delta", "text": "me."}},
        {"type": "content_block_stop", "index": 1},
        "assistant",
    ]
    lines = [json.loads(json.dumps(message.to_wire())) for message in messages]
    assert len({line["uuid"] for line in lines}) == len(lines)
    assert len({line["session_id"] for line in lines}) == 1


@pytest.mark.parametrize(
    ("options", "subtype", "cause"),
    [
        ({"model": "nobody:x"}, "error_during_execution", "nobody"),
        ({"model": "anthropic:x"}, "error_during_execution", "ANTHROPIC_API_KEY"),
        ({"cwd": "/no/such/folder"}, "error_during_execution", "not a folder"),
        ({"resume": "gone"}, "error_during_execution", "no session 'gone'"),
        ({"model": Script(["a", KeyError("bug")])}, "error_during_execution", "KeyError: 'bug'"),
        ({"model": Script(call("lookup", city="x")), "max_turns": 2}, "error_max_turns", "request_limit"),
        ({"model": Script("prose"), "output_type": int}, "error_max_structured_output_retries", "retries"),
    ],
)
async def test_a_failure_is_a_result_too(options, subtype, cause):
    messages = await ask(**{"model": Script("unused")} | options)
    result = messages[-1]
    assert (messages[0].subtype, result.is_error, result.subtype, result.result) == (
        "init",
        True,
        subtype,
        None,
    )
    assert cause in result.errors[0]


async def test_a_cut_stream_is_an_error_and_a_token_limit_says_so():
    async with loopback.Loopback(loopback.deltas("Low"), loopback.text("Low", reason="length")) as server:
        cut, limited = await ask(server.model()), await ask(server.model())
    assert ([m.type for m in cut], cut[-1].is_error) == (["system", "result"], True)
    assert (limited[-1].result, limited[-1].stop_reason, limited[-2].stop_reason) == (
        "Low",
        "max_tokens",
        "max_tokens",
    )


async def test_cost_and_budget():
    async with loopback.Loopback(
        default=loopback.calls(("lookup", {"city": "x"}), usage=(10**6, 0))
    ) as server:
        result = (await ask(server.model("openai-chat:gpt-4o"), max_budget_usd=4, compaction=False))[-1]
    assert (result.subtype, result.usage["input_tokens"]) == ("error_max_budget_usd", 2 * 10**6)
    assert result.total_cost_usd == dataclasses.asdict(result)["total_cost_usd"] == pytest.approx(5)


@pytest.mark.parametrize("reply", [call("final_result", port="Cork"), ['{"po', 'rt": "Cork"}']])
async def test_structured_output_appears_only_in_the_result(reply):
    form = {"type": "json_schema", "schema": {"type": "object", "required": ["port"]}}
    messages = await ask(Script(reply), output_format=form, include_partial_messages=True)
    assert ([m.type for m in messages], messages[-1].structured_output) == (
        ["system", "result"],
        {"port": "Cork"},
    )


async def test_a_rejected_answer_is_retracted():
    def refuse(text):
        if text == "no":
            raise ModelRetry("Again.")
        return text

    messages = await ask(Script("no", "yes"), output_validators=[refuse], include_partial_messages=True)
    assert [m.subtype for m in messages if m.type == "system"] == ["init", "retracted"]
    assert blocks(messages) == [TextBlock("yes")]


@pytest.mark.parametrize(
    ("edits", "shown"), [("deltas", "The ***"), ("end", "Moderated"), ("drop-end", "The secret")]
)
async def test_messages_are_built_from_what_left_the_chain(edits, shown):
    async def edit(ctx, events):
        async for event in events:
            if isinstance(event, PartDeltaEvent) and edits == "deltas":
                yield dataclasses.replace(event, delta=TextPartDelta("***"))
            elif isinstance(event, PartEndEvent) and edits == "end":
                yield dataclasses.replace(event, part=TextPart("Moderated"))
            elif not (isinstance(event, PartEndEvent) and edits == "drop-end"):
                yield event

    messages = await ask(Script(["The ", "secret"]), capabilities=[ProcessEventStream(edit)])
    assert (blocks(messages), messages[-1].result) == ([TextBlock(shown)], shown)


@pytest.mark.parametrize("stop_at", range(12))
@pytest.mark.parametrize("explicitly", [False, True])
async def test_breaking_out_at_any_message_leaves_nothing(stop_at, explicitly):
    first = loopback.deltas("Let ", "me.") + loopback.calls(("lookup", {"city": "Cork"}))
    async with loopback.Loopback(first, loopback.text("Done.")) as server:
        tasks, sockets = asyncio.all_tasks(), open_sockets()
        messages = query(
            prompt="go", options=AgentOptions(server.model(), tools=[lookup], include_partial_messages=True)
        )
        for _ in range(stop_at + 1):
            session_id = (await anext(messages)).session_id
        if explicitly:
            await messages.aclose()
        del messages
        async with Client() as client:
            assert_valid_history((await client.resume_session(session_id, tools=[])).all_messages())
        await until(lambda: asyncio.all_tasks() == tasks and open_sockets() == sockets)


async def test_resume_continue_and_fork(tmp_path):
    async def lengths(**options):
        model = Script("ok")
        session_id = (await ask(model, cwd=tmp_path, **options))[-1].session_id
        return session_id, len(model.requests[0])

    first, _ = await lengths(continue_conversation=True)
    assert await lengths(resume=first) == (first, 3)
    fork, length = await lengths(resume=first, fork_session=True)
    assert (fork != first, length) == (True, 5)
    assert await lengths(resume=first) == (first, 5)
    await ask(Script("elsewhere"))
    assert await lengths(continue_conversation=True) == (first, 7)


async def test_a_series_of_prompts_has_a_result_each():
    async def prompts():
        yield {"type": "user", "message": {"role": "user", "content": [{"type": "text", "text": "one"}]}}
        yield "two"

    model = Script("1", "2")
    assert [m.result for m in await ask(model, prompts()) if isinstance(m, ResultMessage)] == ["1", "2"]
    assert len(model.requests[1]) == 3


async def test_the_abort_event_interrupts():
    model = Script(["Half", STALL])
    messages = await ask(model, abort_event=model.stalled)
    assert (blocks(messages), messages[-1].is_error, messages[-1].stop_reason) == (
        [TextBlock("Half")],
        True,
        "interrupted",
    )


async def test_the_client_runs_unread_and_can_be_interrupted():
    model = Script(["Half", STALL], "whole")
    client = AgentClient(AgentOptions(model, tools=[]))
    with pytest.raises(UserError, match="Not connected"):
        await client.query("too soon")
    async with client:
        await client.query("one")
        await client.query("two")
        await model.stalled.wait()
        await client.interrupt()
        first = [message async for message in client.receive_response()]
        second = [message async for message in client.receive_response()]
    assert (isinstance(first[1], AssistantMessage), first[-1].is_error, second[-1].result) == (
        True,
        True,
        "whole",
    )
    assert model.requests[1][1].state == "interrupted"


async def hoard(ctx, events):
    for event in [event async for event in events]:
        yield event


def refuse_no(text):
    if text == "no":
        raise ModelRetry("Again.")
    return text.strip()


async def test_a_processor_that_holds_everything_back_does_not_change_the_answer():
    model = Script(["Let me see.", call("lookup", city="x")], "no", "yes ")
    messages = await ask(model, capabilities=[ProcessEventStream(hoard)], output_validators=[refuse_no])
    assert messages[-1].result == "yes"
    assert TextBlock("no") not in blocks(messages)


async def test_a_validator_does_not_bring_back_what_a_processor_dropped():
    async def drop(ctx, events):
        async for event in events:
            if not isinstance(event, PartDeltaEvent):
                yield event

    options = {"capabilities": [ProcessEventStream(drop)], "output_validators": [refuse_no]}
    assert (await ask(Script(["open ", "secret "]), **options))[-1].result == "open "


async def test_prose_that_looks_like_the_structured_answer_is_kept_if_a_call_follows():
    model = Script(["[1/2] Looking", call("lookup", city="x")], call("final_result", response=1))
    messages = await ask(model, output_type=int, include_partial_messages=True)
    assert (blocks(messages)[0], messages[-1].structured_output) == (TextBlock("[1/2] Looking"), 1)


async def test_a_malformed_prompt_is_a_result():
    assert "prompt dict" in (await ask(Script("a"), {"text": "hello"}))[-1].errors[0]


async def test_continuing_passes_over_a_session_that_got_nowhere():
    first = (await ask(Script("a")))[-1].session_id
    await ask("nobody:x")
    assert (await ask(Script("b"), continue_conversation=True))[-1].session_id == first
