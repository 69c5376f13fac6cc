"""Real providers' recorded streams, where a copy lies beside the checkout."""

import json
import random
from pathlib import Path

import pytest

from headrace.exceptions import ModelError
from headrace.messages import ModelRequest, UserPromptPart, messages_from_json, messages_to_json
from headrace.models import ModelRequestParameters, ResponseWriter
from tests.loopback import Loopback
from tests.models.reading import DIALECTS, body_for, pieces, read
from tests.models.sdk_types import validate

CORPUS = Path(__file__).parents[3] / "shared" / "corpus"
STREAMS = sorted(CORPUS.glob("*/*/*.sse"))
pytestmark = [
    pytest.mark.skipif(not STREAMS, reason="third-party recordings are not part of the project"),
    pytest.mark.parametrize("path", STREAMS, ids=lambda path: f"{path.parent.name}/{path.stem}"),
]


def provider_of(path):
    return path.parent.name.replace("gemini", "google")


def check(path, response, error):
    expected = json.loads(path.with_suffix(".json").read_text())
    calls = [{"name": c.tool_name, "arguments": c.args_as_dict()} for c in response.tool_calls]
    assert bool(error) == expected["error"], error
    assert (response.text, response.thinking) == (expected["text"], expected["thinking"])
    assert calls == [{**call, "arguments": call["arguments"] or {}} for call in expected["tool_calls"]]
    if expected["usage"]:
        assert {"input": response.usage.input_tokens, "output": response.usage.output_tokens} == expected[
            "usage"
        ]


async def test_it_reads_the_same_however_it_is_split(path):
    data = path.read_bytes()
    for size in (len(data), 1 if len(data) < 8000 else 13, random.Random(path.name).randint(2, 700)):
        response, _, error = await read(provider_of(path), *pieces(data, size))
        check(path, response, error)
    assert messages_from_json(messages_to_json([response])) == [response]


async def test_it_reads_the_same_over_http_and_can_be_sent_back(path):
    async with Loopback(pieces(path.read_bytes(), 1000)) as server:
        model = server.model(f"{provider_of(path)}:test")
        writer = ResponseWriter(model.model_name, model.system)
        prompt = ModelRequest([UserPromptPart("Hello")])
        try:
            await model.request_stream([prompt], None, ModelRequestParameters(), writer)
        except ModelError as error:
            check(path, response := writer.unfinished("incomplete"), error)
        else:
            check(path, response := await writer.finish(), None)
    for name in DIALECTS:
        body = body_for(name, [prompt, response, prompt])
        if (name, path.stem) != ("openai-responses", "xai-web-search"):  # Its items are not OpenAI's.
            validate(name, body, beta=True)
