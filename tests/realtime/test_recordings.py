"""Real conversations, played back through a websocket."""

import base64
import json
from pathlib import Path

import pytest

from headrace import Agent
from headrace.messages import (
    PartDeltaEvent,
    PartEndEvent,
    PartStartEvent,
    RealtimeTurnCompleteEvent,
    SpeechPart,
    ToolCallPart,
)
from tests.capabilities.scripts import Script
from tests.realtime.server import serving

RECORDINGS = Path(__file__).parents[3] / "shared" / "corpus" / "realtime"
pytestmark = pytest.mark.skipif(
    not RECORDINGS.is_dir(), reason="third-party recordings are not part of the project"
)


def get_weather(city: str) -> str:
    """Look up the weather for a city."""
    return f"It is foggy and 12 degrees in {city}."


def read(name):
    lines = [json.loads(line) for line in (RECORDINGS / f"{name}.jsonl").read_text().splitlines()]
    return [(line["direction"] == "sent", line["data"]) for line in lines]


def replay(recording):
    async def talk(server, socket):
        owed = 0
        for sent, frame in recording:
            owed += sent
            # The recorded client ran its tool before the response was done. We wait for that.
            if not sent or frame.get("item", {}).get("type") != "function_call_output":
                while sent and len(server.frames) < owed and await server.receive(socket):
                    pass
                if not sent:
                    await socket.send_json(frame)
        while await server.receive(socket):
            pass

    return talk


def said(part):
    if isinstance(part, ToolCallPart):
        return part.tool_name, part.args_as_dict()
    return (part.speaker, part.transcript) if isinstance(part, SpeechPart) else part.content


@pytest.mark.parametrize(
    "name",
    [
        "text-in-audio-out-turn",
        "tool-call-round",
        "audio-in-server-vad-turn",
        "input-audio-retention-segments-three-server-vad-turns",
    ],
)
async def test_a_recording_gives_its_transcripts_audio_usage_and_history(name):
    recording = read(name)
    sent = [frame for is_sent, frame in recording if is_sent]
    received = [frame for is_sent, frame in recording if not is_sent]
    responses = [frame["response"] for frame in received if frame["type"] == "response.done"]
    heard = [("user", f["transcript"]) for f in received if f["type"].endswith("transcription.completed")]
    setup = sent[0]["session"]
    agent = Agent(instructions=setup["instructions"], tools=[get_weather] * ("tools" in setup))

    events = []
    async with (
        serving(replay(recording)) as server,
        agent.realtime(server.model()).session(output_modality=setup["output_modalities"][0]) as session,
    ):
        audio, stream = session.stream_audio(), aiter(session)
        for frame in sent:
            if "audio" in frame:
                await session.send_audio(base64.b64decode(frame["audio"]))
            elif frame.get("item", {}).get("role") == "user":
                heard.append(prompt := frame["item"]["content"][0]["text"])
                await session.send(prompt)
        while events.count(RealtimeTurnCompleteEvent()) < len(heard):
            events.append(await anext(stream))

    history = session.all_messages()
    if name == "tool-call-round":
        answer = "It is foggy and 12 degrees in London."
        expected = [*heard, ("get_weather", {"city": "London"}), answer, answer]
    else:
        replies = [("assistant", each["output"][0]["content"][0]["transcript"]) for each in responses]
        expected = [turn for pair in zip(heard, replies, strict=True) for turn in pair]
    assert [said(part) for message in history for part in message.parts] == expected
    assert {message.state for message in history} == {"complete"}
    assert session.usage.total_tokens == sum(each["usage"]["total_tokens"] for each in responses)
    chunks = [base64.b64decode(f["delta"]) for f in received if f["type"] == "response.output_audio.delta"]
    assert [chunk async for chunk in audio] == chunks
    assert [{k: v for k, v in frame.items() if k != "event_id"} for frame in server.frames[1:]] == sent[1:]
    assert server.frames[0]["session"]["audio"] == setup["audio"]

    parts = {}
    for event in events:
        if isinstance(event, PartStartEvent):
            parts[event.index] = event.part
        elif isinstance(event, PartDeltaEvent):
            parts[event.index] = event.delta.apply(parts[event.index])
        elif isinstance(event, PartEndEvent):
            assert parts.pop(event.index) == event.part
    assert not parts

    text_model = Script()
    await Agent(text_model).run("Go on.", message_history=history)
    assert text_model.requests[0][:-1] == history
