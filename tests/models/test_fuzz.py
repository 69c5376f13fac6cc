"""Any bytes give events or one of our errors, and what was read can be stored and sent on."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.messages import (
    PartDeltaEvent,
    PartStartEvent,
    messages_from_json,
    messages_to_json,
)
from tests.loopback import events
from tests.models import samples
from tests.models.reading import DIALECTS, body_for, pieces, read

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
SCRAPS = [
    b"data: ",
    b"event: error",
    b"error:",
    b"\n",
    b"\n\n",
    b"\r",
    b"{",
    b"}",
    b'"',
    b"\\ud83c",
    b"\xff",
    b"[DONE]",
]
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["", "a", "text", "\ud83c", "error", "{"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "text", "id"]), inner)
    ),
    max_leaves=3,
)


def steps_of(dialect):
    return [
        step for group in (samples.ROUND, samples.SEARCH, samples.CUT_CALL) for step in group.get(dialect, ())
    ]


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


async def check(dialect, data, size):
    response, seen, error = await read(dialect, data)
    split, _, split_error = await read(dialect, *pieces(data, size))
    assert (split.text, split.thinking, type(split_error)) == (response.text, response.thinking, type(error))
    started = {event.index: event.part.part_kind for event in seen if isinstance(event, PartStartEvent)}
    for event in seen:
        if isinstance(event, PartDeltaEvent):
            assert event.delta.part_delta_kind.replace("_", "-") in started[event.index]
    for name in DIALECTS:
        body_for(name, messages_from_json(messages_to_json([response])))


@pytest.mark.parametrize("dialect", DIALECTS)
@quick
@given(data=st.data())
async def test_any_bytes(dialect, data):
    scraps = data.draw(st.lists(st.sampled_from(steps_of(dialect)) | st.sampled_from(SCRAPS) | st.binary()))
    await check(dialect, b"".join(scraps), data.draw(st.integers(1, 50)))


@pytest.mark.parametrize("dialect", DIALECTS)
@quick
@given(data=st.data())
async def test_any_value_in_any_field(dialect, data):
    steps = [step for step in steps_of(dialect) if b"[DONE]" not in step]
    payloads = [
        json.loads(step.partition(b"data: ")[2])
        for step in steps[data.draw(st.integers(0, len(steps) - 1)) :]
    ]
    for _ in range(data.draw(st.integers(1, 3))):
        spots = [spot for payload in payloads for spot in places(payload)]
        node, key = spots[data.draw(st.integers(0, len(spots) - 1))]
        node[key] = data.draw(values)
    await check(dialect, b"".join(events(*payloads)), 97)
