import asyncio
import json
import random
import re
from dataclasses import dataclass

import pytest
import regex
from pydantic import BaseModel

from headrace import Agent, RunContext
from headrace.capabilities import AbstractCapability, ProcessEventStream, Redact
from headrace.exceptions import ModelConnectionError, UserError
from headrace.messages import (
    BinaryContent,
    CompactionEndEvent,
    CustomEvent,
    FunctionToolResultEvent,
    ModelResponse,
    ModelResponseRejectedEvent,
    NativeToolCallPart,
    NativeToolReturnPart,
    PartDeltaEvent,
    PartEndEvent,
    PartStartEvent,
    SpeechPart,
    SpeechPartDelta,
    SubagentEvent,
    TextPart,
    TextPartDelta,
    ThinkingPart,
    ThinkingPartDelta,
    ToolCallPart,
    ToolCallPartDelta,
    ToolOutputEvent,
    ToolProgressEvent,
    ToolReturnPart,
)
from headrace.testing import DeltaToolCall, FunctionModel, TestModel

SECRET = "hunter2"
REDACT = Redact(secrets=[SECRET], replacement="#")

KINDS = {
    "content": (TextPart, TextPartDelta),
    "thinking": (ThinkingPart, ThinkingPartDelta),
    "args": (lambda text: ToolCallPart("tool", text, "id"), lambda text: ToolCallPartDelta(None, text)),
    "native": (
        lambda text: NativeToolCallPart("tool", text, "id"),
        lambda text: ToolCallPartDelta(None, text),
    ),
    "speech": (lambda text: SpeechPart("user", text), lambda text: SpeechPartDelta(transcript_delta=text)),
}


def events_of(chunks, kind="content"):
    part, delta = KINDS[kind]
    deltas = [PartDeltaEvent(0, delta(chunk)) for chunk in chunks[1:]]
    return [PartStartEvent(0, part(chunks[0])), *deltas, PartEndEvent(0, part("".join(chunks)))]


def streamed(redact, chunks, kind="content"):
    """The part as its start and deltas spell it, which must be the part of its end event."""
    start, *deltas, end = redact.redactor().process(events_of(chunks, kind))
    part = start.part
    for event in deltas:
        part = event.delta.apply(part)
    assert part == end.part
    return part


def split(text, rng):
    cuts = sorted(rng.sample(range(len(text) + 1), rng.randint(0, len(text))))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def oracle(patterns, text):
    spans = sorted(m.span() for pattern in patterns for m in regex.finditer(pattern, text) if m[0])
    out, done = "", 0
    for start, end in spans:
        if start >= done:
            out += text[done:start] + "#"
        done = max(done, end)
    return out + text[done:]


PATTERNS = [
    *("abc", "ab|abca", "abca|ab", "abca|bc", "ab(ca)?", "(?:a|ab)(?:c|bca)", r"(a|b)\1"),
    *("a+", "a{2,3}", "(?s)a.*?c", "a.*c", "(?:ab)+c", r"\w+ \w+", "[ab]{3,}", r"a\s*b"),
    *("a(?=bc)", "a(?!bc)", "(?<=ab)c+", "(?<!a)b", r"(?<=a )\w*"),
    *(r"\bab\b", r"a\B", "^ab", "(?m)^a+$", "b$", r"c\Z", "ab(?!$)", r"[$a]\$?b"),
    *("[ab]+c", r"\b[a ]{2,}(b|c)", "[ab]+c|b", r"(?i)\w+? a"),
    *("(?i)AB", "(?x) a b # two letters"),
]


def test_any_chunking_equals_redacting_the_whole_text():
    rng = random.Random(1)
    for _ in range(3000):
        patterns = rng.sample(PATTERNS, rng.randint(1, 3))
        text = "".join(rng.choices("aaabbcc \n", k=rng.choice([3, 8, 30])))
        redact, chunks = Redact(patterns, replacement="#"), split(text, rng)
        assert streamed(redact, chunks).content == oracle(patterns, text), (patterns, chunks)


def test_long_texts_and_long_matches():
    rng = random.Random(2)
    patterns = [r"(?s)<.*?>", r"(?<=ab)c+", r"^a", r"\bb+\b"]
    for _ in range(8):
        text = "".join(rng.choices("abc <>", [500, 500, 500, 500, 1, 1], k=8000))
        assert streamed(Redact(patterns, replacement="#"), split(text, rng)).content == oracle(patterns, text)


def test_an_address_pattern_gets_through_a_long_word():
    """Tried at every letter, this would outlast the test's timeout."""
    word = "a" * 500_000
    part = streamed(Redact(r"[\w.+-]+@[\w-]+\.\w+", replacement="#"), [word, word, " x@y", ".z !"])
    assert part.content == f"{word}{word} # !"


def test_json_stays_valid_and_escapes_hide_nothing():
    rng = random.Random(3)
    redact = Redact([r"\d{4}", r"\bab+"], ['a"\\', "é😀", "a/\nb"], replacement='"#"')

    def value(depth):
        text = "".join(
            rng.choices(["a", "b", '"', "\\", "é", "😀", "/", "\n", "12", " ", "u"], k=rng.randint(0, 9))
        )
        if depth == 0 or rng.random() < 0.4:
            return rng.choice([text, text, text, 12, -123456.5, True, None])
        return rng.choice([[value(depth - 1), value(depth - 1)], {text: value(depth - 1)}])

    def expected(it):
        if isinstance(it, dict):
            return {redact.mask(key): expected(item) for key, item in it.items()}
        if isinstance(it, list):
            return list(map(expected, it))
        return it if redact.mask(str(it)) == str(it) else redact.mask(str(it))

    for _ in range(1000):
        data = {"k": value(3)}
        text = json.dumps(data, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))
        text = text.replace("/", rng.choice(["/", "\\/"])).replace("b", rng.choice(["b", "\\u0062"]))
        args = streamed(redact, split(text, rng), "args").args
        assert json.loads(args) == expected(data), text
        assert args == text or expected(data) != data


@pytest.mark.parametrize(
    "text", ["use my pass, word now", '{"a": my pass, word}', '{"a": "\\x my pass, word']
)
def test_arguments_that_are_no_json_are_redacted_too(text):
    args = streamed(Redact(secrets="my pass, word", replacement="#"), list(text), "args").args
    assert args == text.replace("my pass, word", "#")


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_part(kind):
    assert streamed(REDACT, ['"a hun', "te", 'r2 h"'], kind) == KINDS[kind][0]('"a # h"')


def test_it_holds_back_only_what_could_become_a_match():
    redactor = Redact([r"(?s)BEGIN.*?END"], [SECRET], "#").redactor()
    redactor.process([PartStartEvent(0, TextPart(""))])
    steps = {"one ": "one ", "a hun": "a ", "t": "", "ing ": "hunting ", "BEGIN x": "", " END y": "# y"}
    for chunk, shown in steps.items():
        events = redactor.process([PartDeltaEvent(0, TextPartDelta(chunk))])
        assert [event.delta.content_delta for event in events] == [shown] * bool(shown)


def test_overlapping_matches_leave_no_piece():
    assert Redact([r"\d{3}", r"\d{3}-\d\d"], ["45-x"], "#").mask("a 123-45-x b") == "a # b"


def test_secrets_are_literal_and_found_as_json_spells_them():
    redact = Redact(secrets=["a.c\n", "", 'pä"ss'], replacement=r"\1")
    assert redact.mask("abc a.c " + json.dumps('pä"ss')) == r'abc \1 "\1"'


def test_a_compiled_pattern_keeps_its_flags():
    assert Redact(re.compile(r"k\w", re.I | re.A), replacement="#").mask("Ka Ké") == "# Ké"


def test_a_replaced_transcript_starts_again():
    deltas = [
        SpeechPartDelta(transcript="my hunt", audio_chunk=b"1"),
        SpeechPartDelta(transcript_delta="er2."),
    ]
    events = REDACT.redactor().process([PartDeltaEvent(0, delta) for delta in deltas])
    assert [event.delta for event in events] == [
        SpeechPartDelta(transcript="my ", audio_chunk=b"1"),
        SpeechPartDelta(transcript_delta="#."),
    ]


class Login(BaseModel):
    password: bytes


@dataclass(frozen=True, slots=True)
class NoteEvent(CustomEvent):
    text: str
    extra: object = None


@pytest.mark.parametrize(
    "make",
    [
        lambda s: FunctionToolResultEvent(ToolReturnPart("t", {s: [(s, s.encode())]}, "id")),
        lambda s: FunctionToolResultEvent(
            ToolReturnPart("t", None, "id", files=(BinaryContent(s.encode(), "text/plain"),))
        ),
        lambda s: PartStartEvent(0, ToolCallPart("t", {"key": s}, "id")),
        lambda s: PartStartEvent(0, TextPart("a", {"citations": [{"cited_text": s}]})),
        lambda s: PartEndEvent(0, NativeToolReturnPart("t", [{"title": s}], "id", provider_details={"k": s})),
        lambda s: ToolProgressEvent("id", s),
        lambda s: CompactionEndEvent(s, 1, 2, s),
        lambda s: ModelResponseRejectedEvent(
            ModelResponse([TextPart(s), ToolCallPart("t", f'"{s}"', "i")]), s, 1
        ),
        lambda s: NoteEvent(s, [s]),
    ],
)
def test_whole_events_also_from_sub_agents(make):
    event = make(SECRET)
    assert REDACT.redactor().process([event, SubagentEvent("a", "c", event)]) == [
        make("#"),
        SubagentEvent("a", "c", make("#")),
    ]
    assert event == make(SECRET)


def test_a_result_keeps_its_type_unless_it_has_something_to_hide():
    clean = Login(password=b"x")
    results = [clean, Login(password=SECRET.encode()), ValueError(SECRET), 4111111111111111]
    events = [FunctionToolResultEvent(ToolReturnPart("t", result)) for result in results]
    redacted = Redact(r"\d{16}", SECRET, "#").redactor().process(events)
    assert [event.part.content for event in redacted] == [clean, {"password": b"#"}, "#", "#"]


def test_each_call_and_each_sub_agent_has_its_own_stream():
    def result(id, outcome):
        return FunctionToolResultEvent(ToolReturnPart("t", "", id, outcome))

    chunks = [("a", "hun"), ("b", "x hunt"), ("a", "ter2 h")]
    events = [
        *(ToolOutputEvent(*each) for each in chunks),
        result("a", "success"),
        result("b", "interrupted"),
    ]
    shown = [
        (e.tool_call_id, e.output) for e in REDACT.redactor().process(events) if type(e) is ToolOutputEvent
    ]
    assert shown == [("b", "x "), ("a", "# "), ("a", "h")]

    mixed = [SubagentEvent(id, "c", event) for event in events_of(["hun", "ter2"]) for id in "xy"]
    assert "hun" not in repr(REDACT.redactor().process(mixed))


def recorder(seen):
    async def observe(ctx, events):
        async for event in events:
            seen.append(event)

    return ProcessEventStream(observe)


async def test_a_run_shows_no_secret_but_works_with_it():
    async def reply(messages, info):
        if len(messages) == 1:
            yield {0: DeltaToolCall("check", '{"password": "hun')}
            yield {0: DeltaToolCall(json_args='ter2"}')}
        else:
            for chunk in ["It is hu", "nter", "2. Ah"]:
                yield chunk

    async def check(ctx: RunContext, password: str) -> str:
        await ctx.emit(NoteEvent(password))
        return f"{password} is {password == SECRET}"

    seen = []
    agent = Agent(FunctionModel(stream_function=reply), tools=[check], capabilities=[recorder(seen), REDACT])
    async with agent.run_stream("go") as result:
        assert (
            "".join([text async for text in result.stream_text(delta=True, debounce_by=None)])
            == "It is #. Ah"
        )
        assert await result.get_output() == "It is hunter2. Ah"
    assert "hun" not in repr(seen)
    assert "# is True" in repr(seen)


async def test_a_part_that_is_cut_off_or_retracted_keeps_its_tail():
    async def reply(messages, info):
        yield "It is hunte"
        await asyncio.sleep(0)
        raise ModelConnectionError("gone")

    class TryTwice(AbstractCapability):
        async def wrap_model_request(self, ctx, *, request_context, handler):
            try:
                return await handler(request_context)
            except ModelConnectionError:
                return await handler(request_context)

    seen = []
    with pytest.raises(ModelConnectionError):
        await Agent(
            FunctionModel(stream_function=reply), capabilities=[recorder(seen), REDACT, TryTwice()]
        ).run("x")
    assert [e.response.text for e in seen if isinstance(e, ModelResponseRejectedEvent)] == ["It is "]
    assert "hun" not in repr(seen)


async def test_it_works_step_by_step_and_on_any_stream():
    agent = Agent(TestModel(custom_output_text=f"a {SECRET} b"), capabilities=[REDACT])
    async with agent.iter("x") as run:
        async for node in run:
            if Agent.is_model_request_node(node):
                async with node.stream(run.ctx) as stream:
                    assert [event async for event in stream][-1].part == TextPart("a # b")

    async def source():
        for event in events_of(["hun", "ter2"]):
            yield event

    assert [e async for e in REDACT.wrap_run_event_stream(None, stream=source())] == events_of(["", "#"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patterns": "("}, "no regular expression"),
        ({"patterns": "\bkey"}, "backspace"),
        ({"patterns": "a*"}, "empty text"),
        ({"patterns": r"key=\K\w+"}, "lookbehind"),
        ({"patterns": [3]}, "not a int"),
        ({"secrets": [None]}, "NoneType"),
        ({"secrets": None}, "NoneType"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(UserError, match=message):
        Redact(**options)
