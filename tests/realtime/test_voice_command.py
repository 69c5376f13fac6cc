import array
import asyncio
import base64
import math
import wave
from itertools import pairwise

import pytest
from aiohttp import web
from click.testing import CliRunner

from headrace.cli import main, voice
from headrace.testing import ScriptedRealtimeModel
from tests.realtime.server import answering, scripted, serving


def write_tone(path, rate, channels, width):
    """Half a second at 440 Hz."""
    samples = (int(math.sin(2 * math.pi * 440 * n / rate) * 2 ** (8 * width - 2)) for n in range(rate // 2))
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        for sample in samples:
            raw = bytes([sample + 128]) if width == 1 else sample.to_bytes(width, "little", signed=True)
            file.writeframesraw(raw * channels)
    return str(path)


async def run_voice(server, *arguments):
    env = {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "dummy"}
    return await asyncio.to_thread(CliRunner().invoke, main, ["voice", "-m", "openai:v", *arguments], env=env)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(voice, "BACKENDS", "NULL")


@pytest.mark.parametrize(
    ("rate", "channels", "width"), [(24000, 1, 2), (44100, 2, 3), (8000, 1, 1), (48000, 6, 4)]
)
async def test_a_wav_file_in_and_out(rate, channels, width):
    source = write_tone("my question é.WAV", rate, channels, width)
    async with serving(scripted(ScriptedRealtimeModel("An \x1b[31manswer", transcripts=["Why?"]))) as server:
        result = await run_voice(server, "-i", source, "-o", "reply.wav")

    assert (result.exit_code, result.stdout) == (0, "user: Why?\nassistant: An answer\n")
    sent = b"".join(base64.b64decode(frame["audio"]) for frame in server.sent("input_audio_buffer.append"))
    samples = array.array("h", sent)
    assert len(samples) == pytest.approx(12_000, abs=10) and max(samples) > 12_000
    assert sum(a < 0 <= b for a, b in pairwise(samples)) == pytest.approx(220, abs=2)
    with wave.open("reply.wav") as reply:
        assert (reply.getframerate(), reply.getnframes()) == (24_000, 4800)


async def test_failures_are_one_line_and_overwrite_nothing(tmp_path):
    source = write_tone("in.wav", 8000, 1, 2)
    (tmp_path / "notes.wav").write_text("Not sound")
    refusal = [{"type": "error", "error": {"message": "No such model"}}]
    async with serving(answering(update=refusal)) as server:
        for arguments, cause in [
            (["-i", "notes.wav"], "cannot be read as a WAV file"),
            (["-i", source, "-o", source], "would overwrite"),
            (["-i", source, "-o", "notes.wav"], "No such model"),
        ]:
            result = await run_voice(server, *arguments)
            assert result.exit_code and cause in result.stderr
    assert (tmp_path / "notes.wav").read_text() == "Not sound"


async def test_microphone_and_speaker_on_the_librarys_silent_device():
    model = ScriptedRealtimeModel("Hello there")
    async with serving(scripted(model)) as server:
        running = asyncio.create_task(run_voice(server, "-o", "reply.wav"))
        while not (server.sent("input_audio_buffer.append") or running.done()):
            await asyncio.sleep(0.01)
        await model.user_says("Hi")
        while len(server.sent("input_audio_buffer.append")) < 20 and not running.done():
            await asyncio.sleep(0.01)
        server.refusal = lambda: web.Response(status=401)
        model.drop()
        result = await running
    assert (result.exit_code, result.stdout) == (1, "user: Hi\nassistant: Hello there\n")
    with wave.open("reply.wav") as reply:
        assert reply.getnframes() > 0
