"""What the parsers make of small streams, each showing one thing that real servers do."""

import json

import pytest

from headrace.exceptions import (
    ContentBlockedError,
    ContextTooLongError,
    ModelError,
    RateLimitError,
    StreamTruncatedError,
)
from headrace.messages import FilePart, NativeToolCallPart, NativeToolReturnPart, RequestUsage
from headrace.models import sse
from tests.loopback import chunk, deltas, events, finish
from tests.models import samples
from tests.models.reading import DIALECTS, pieces, read


async def reading(dialect, steps):
    """The same whole and a byte at a time."""
    data = b"".join(steps)
    response, _, error = await read(dialect, data)
    split, _, split_error = await read(dialect, *pieces(data, 1))
    assert (split.text, split.thinking, calls_in(split)) == (
        response.text,
        response.thinking,
        calls_in(response),
    )
    assert repr(split_error) == repr(error)
    return response, error


def calls_in(response):
    return [(call.tool_name, call.args_as_dict()) for call in response.tool_calls]


def fragment(name=None, arguments="", **call):
    return chunk(tool_calls=[{**call, "function": {"name": name, "arguments": arguments}}])


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
async def test_a_round_with_reasoning(dialect, line_end):
    steps = [b"\xef\xbb\xbf", *(step + b": keep-alive\n\n" for step in samples.ROUND[dialect])]
    response, error = await reading(dialect, [step.replace(b"\n", line_end) for step in steps])
    assert (error, response.thinking, response.text) == (None, "Two ports.", "Looking 🌊")
    assert calls_in(response) == [("tide", {"port": "Cork"}), ("clock", {})]
    assert (response.finish_reason, response.provider_response_id) == ("tool_call", "reply")
    assert response.usage == RequestUsage(30, 12, cache_read_tokens=20, reasoning_tokens=4)


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_stream_cut_at_any_byte_is_an_error_or_the_whole_answer(dialect):
    data = b"".join(samples.ROUND[dialect])
    whole, _, _ = await read(dialect, data)
    for length in range(len(data)):
        response, _, error = await read(dialect, data[:length])
        assert isinstance(error, StreamTruncatedError) or calls_in(response) == calls_in(whole)


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_call_that_the_token_limit_cut_is_no_call(dialect):
    response, error = await reading(dialect, samples.CUT_CALL[dialect])
    assert (error, response.finish_reason, response.tool_calls) == (None, "length", [])


@pytest.mark.parametrize(
    "steps",
    [
        fragment("a", '{"n":1}', index=0, id="x") + fragment("a", '{"n":2}', index=0, id="y"),
        fragment("a", '{"n":1}', index=0) + fragment("a", '{"n":2}', index=0),
        fragment("a", '{"n":1}', index=0, id="x") + fragment("a", '{"n":2}', index=1, id="x"),
        fragment("a", '{"n"', id="x") + fragment(None, ":1}") + fragment("a", {"n": 2}, id="y"),
        fragment("a", '{"n"', index=1, id="x")
        + fragment("a", '{"n"', index=2, id="y")
        + fragment("a", ":1}", index=1, id="x")
        + fragment("", ":2}", index=2, id="other"),
        fragment(None, '{"n"', index=0, id="x")
        + fragment("a", ":1}", index=0)
        + fragment("a", '{"n":2}', index=1),
    ],
    ids=["one index", "one index, no ids", "one id", "no index", "interleaved", "late name"],
)
async def test_chat_calls_are_told_apart(steps):
    response, _ = await reading("openai-chat", steps + finish())
    assert calls_in(response) == [("a", {"n": 1}), ("a", {"n": 2})]
    assert len({call.tool_call_id for call in response.tool_calls}) == 2


@pytest.mark.parametrize(
    ("steps", "thinking", "text"),
    [
        (deltas("\n<th", "ink>a < b</", "think", ">c"), "a < b", "c"),
        (deltas("<", "table> <think>x</think>"), "", "<table> <think>x</think>"),
        (deltas("<thi"), "", "<thi"),
        (deltas("<think>unfinished </"), "unfinished </", ""),
        (deltas("a\ud83c", "\udf0ab", "\udf0a", "\\ud83c \ud83c."), "", "a🌊b\ufffd\\ud83c \ufffd."),
        ([b'data: {"choices":[{"delta":{"content":"\xff \xe2\x80\xa8"}}]}\n\n'], "", "\ufffd \u2028"),
        ([b'data: {"choices":\ndata: [{"delta":{"content":"a"}}]}\n\ndata:\n\n'], "", "a"),
        (
            deltas("null", "1") + chunk(tool_calls=[{"function": None}]) + finish(usage=(1.0, 2.0)),
            "",
            "null1",
        ),
        (chunk(refusal="No."), "", "No."),
        (chunk(reasoning="a", reasoning_details=[{"type": "reasoning.text", "text": "a"}]), "a", ""),
        (chunk(content=[{"thinking": [{"text": "a"}]}, {"text": "b"}]), "a", "b"),
    ],
)
async def test_chat_text(steps, thinking, text):
    response, error = await reading("openai-chat", [*steps, b"data: [DONE]"])
    assert (error, response.thinking, response.text) == (None, thinking, text)


async def test_a_chat_server_that_does_not_stream():
    body = {"choices": [{"message": {"content": "Whole."}, "finish_reason": "stop"}]}
    response, _ = await reading("openai-chat", [json.dumps(body, indent=2).encode()])
    assert response.text == "Whole."


async def test_reasoning_that_is_counted_apart_is_added_to_the_output():
    usage = {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 10}
    usage["completion_tokens_details"] = {"reasoning_tokens": 3}
    response, _ = await reading("openai-chat", chunk("stop") + events({"usage": usage}))
    assert response.usage.output_tokens == 5


OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}
QUOTA = {"error": {"code": 429, "message": "Busy", "details": [{"retryDelay": "7s"}]}}


@pytest.mark.parametrize(
    ("dialect", "steps", "kind", "retryable"),
    [
        ("openai-chat", events({"error": {"code": 502, "message": "Busy"}}), ModelError, True),
        (
            "openai-chat",
            [b'error: {"code":400,"message":"context size"}\n\n', *finish()],
            ContextTooLongError,
            False,
        ),
        ("openai-chat", [b"event: error\ndata: It broke\n\n", *finish()], ModelError, False),
        ("openai-chat", finish("content_filter"), ContentBlockedError, False),
        (
            "openai-chat",
            events({"object": "error", "message": "Oh", "code": 503}) + finish(),
            ModelError,
            True,
        ),
        ("openai-chat", chunk("null", content="Hi"), StreamTruncatedError, True),
        ("openai-chat", finish("error"), ModelError, True),
        ("openai-chat", [b"data: {oops\n\n", *finish()], ModelError, False),
        ("openai-responses", events({"type": "error", "code": "rate_limit_exceeded"}), RateLimitError, True),
        ("openai-responses", samples.ending("failed", error={"code": "server_error"}), ModelError, True),
        (
            "openai-responses",
            samples.ending("failed", error={"code": "insufficient_quota"}),
            ModelError,
            False,
        ),
        (
            "openai-responses",
            samples.ending("incomplete", incomplete_details={"reason": "content_filter"}),
            ContentBlockedError,
            False,
        ),
        ("openai-responses", [b"data: [DONE]\n\n"], StreamTruncatedError, True),
        ("anthropic", events(OVERLOADED), ModelError, True),
        ("anthropic", samples.stop("refusal"), ContentBlockedError, False),
        ("anthropic", samples.stop("schema_enforcement_failed"), ModelError, True),
        ("google", [json.dumps(QUOTA, indent=2).encode()], RateLimitError, True),
        ("google", events({"promptFeedback": {"blockReason": "OTHER"}}), ContentBlockedError, False),
        ("google", samples.parts(finishReason="SAFETY"), ContentBlockedError, False),
        ("google", samples.parts(finishReason="MALFORMED_FUNCTION_CALL"), ModelError, True),
    ],
)
async def test_failures_inside_a_success(dialect, steps, kind, retryable):
    _, error = await reading(dialect, steps)
    assert (type(error), error.retryable) == (kind, retryable)


async def test_responses_items_with_no_index_or_no_deltas():
    message = {"type": "message", "id": "m", "content": [{"type": "output_text", "text": "Hi"}]}
    call = {"type": "function_call", "call_id": "c", "name": "a", "arguments": '{"n":1}'}
    streamed = events(
        {"type": "response.output_text.delta", "item_id": "m", "delta": "Hi"},
        {"type": "response.output_item.added", "item": call | {"arguments": ""}},
        {"type": "response.function_call_arguments.delta", "item_id": "c", "delta": '{"n"'},
        {"type": "response.output_item.done", "item": message},
        {"type": "response.output_item.done", "item": call},
    )
    for steps in (streamed, []):
        response, _ = await reading("openai-responses", steps + samples.ending(output=[message, call]))
        assert (response.text, calls_in(response)) == ("Hi", [("a", {"n": 1})])


async def test_a_finished_responses_call_overrules_its_deltas():
    call = {"type": "function_call", "call_id": "c", "name": "a", "arguments": '{"n":1}'}
    steps = samples.item(0, call, ("function_call_arguments", '{"m'))
    response, _ = await reading("openai-responses", steps + samples.ending())
    assert calls_in(response) == [("a", {"n": 1})]


@pytest.mark.parametrize("dialect", list(samples.SEARCH))
async def test_what_the_provider_ran_is_kept_and_is_not_ours_to_run(dialect):
    response, _ = await reading(dialect, samples.SEARCH[dialect])
    assert (type(response.parts[0]), response.tool_calls) == (NativeToolCallPart, [])
    assert dialect == "openai-responses" or type(response.parts[1]) is NativeToolReturnPart


async def test_a_paused_turn_is_suspended():
    response, _ = await reading("anthropic", samples.stop("pause_turn"))
    assert response.state == "suspended"


async def test_vertex_arguments_arrive_by_path():
    def more(*pieces):
        return {"functionCall": {"partialArgs": pieces, "willContinue": True}}

    steps = samples.parts(
        {"functionCall": {"name": "a", "willContinue": True}},
        more({"jsonPath": "$.rows[0].text", "stringValue": "ab"}),
        more({"jsonPath": "$.rows[0].text", "stringValue": "c"}, {"jsonPath": "$.rows[1]", "numberValue": 0}),
        more({"jsonPath": "$['a.b']", "boolValue": False}, {"jsonPath": "$.none", "nullValue": None}),
        {"functionCall": {}},
        finishReason="STOP",
    )
    response, _ = await reading("google", steps)
    assert calls_in(response) == [("a", {"rows": [{"text": "abc"}, 0], "a.b": False, "none": None})]


async def test_a_20_megabyte_image_passes_in_small_reads():
    image = {"inlineData": {"mimeType": "image/png", "data": "AAAA" * 7_000_000}}
    response, _, _ = await read("google", *pieces(samples.parts(image, finishReason="STOP")[0], 512))
    assert type(response.parts[0]) is FilePart
    assert len(response.parts[0].content.data) == 21_000_000


async def test_an_endless_event_is_refused(monkeypatch):
    monkeypatch.setattr(sse, "MAX_EVENT_BYTES", 1 << 20)
    _, _, error = await read("openai-chat", b"data: ", *[b"x" * 65536] * 17)
    assert "over the limit of 1 MiB" in str(error)


@pytest.mark.parametrize("depth", [200, 100_000])
async def test_deep_nesting_is_refused(depth):
    stream = samples.parts({"functionCall": {"name": "a", "args": {"n": "HERE"}}})[0]
    _, _, error = await read("google", stream.replace(b'"HERE"', b"[" * depth + b"]" * depth))
    assert "nested more than 128" in str(error)
