"""`headrace voice`: talk to an agent, by microphone or from a file."""

from __future__ import annotations

import asyncio
import wave
from collections.abc import AsyncIterator, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import click

from ..core.tasks import stop
from ..exceptions import UserError, needs_extra
from ..faces.agent import Agent
from ..faces.options import AgentOptions
from ..messages import (
    FunctionToolResultEvent,
    PartEndEvent,
    RealtimeResponseInterruptedEvent,
    RealtimeSessionErrorEvent,
    RealtimeSessionReconnectEvent,
    SpeechPart,
    TextPart,
)
from ..realtime import SAMPLE_RATE, RealtimeSession
from .common import agent_options, keywords
from .safe_text import printable

PERIOD_MS = 20
# The speaker holds little, so that the session knows what has been heard.
SPEAKER_BYTES = 3 * PERIOD_MS * SAMPLE_RATE * 2 // 1000
# Every backend but the one that only pretends.
BACKENDS = "WASAPI DSOUND WINMM COREAUDIO SNDIO AUDIO4 OSS PULSEAUDIO ALSA JACK"

_FILE: dict[str, Any] = {"dir_okay": False, "path_type": Path}


@click.command()
@click.option(
    "-i", "--input", "source", type=click.Path(exists=True, **_FILE), help="Say this WAV file, and leave."
)
@click.option("-o", "--output", "target", type=click.Path(**_FILE), help="Save the replies as a WAV file.")
@click.option("--voice", "voice_name", help="The provider's name for a voice.")
@agent_options
def voice(options: AgentOptions, source: Path | None, target: Path | None, voice_name: str | None) -> None:
    """Talk to a realtime model, such as -m openai:gpt-realtime, by microphone or from a file."""
    if options.store:
        raise click.UsageError("A voice conversation is not stored, so --store does not apply.")
    if source and target and target.exists() and target.samefile(source):
        raise click.UsageError("--output would overwrite --input.")
    # A sub-agent needs a text model, which only a definition can name here.
    options.agents = options.agents or {}
    realtime = Agent(**keywords(options)).realtime()
    speech = _read_speech(source) if source else None
    settings: dict[str, Any] = {"voice": voice_name} if voice_name else {}
    if speech:
        settings["turn_detection"] = False

    async def main() -> None:
        async with realtime.session(**settings) as session:
            with ExitStack() as exits:
                recording = exits.enter_context(_recording(target)) if target else None
                failed = await _converse(session, speech, recording, exits)
        if failed:
            raise click.exceptions.Exit(1)

    asyncio.run(main())


async def _converse(
    session: RealtimeSession, speech: bytes | None, recording: wave.Wave_write | None, exits: ExitStack
) -> bool:
    """Whether the server reported an error."""
    speaker = None if speech else exits.enter_context(_speaker())
    talking = _say(session, speech) if speech else _relay(exits.enter_context(_microphone()), session)
    tasks = [
        asyncio.create_task(_play(session.stream_audio(), speaker, recording)),
        asyncio.create_task(talking),
    ]
    showing = asyncio.create_task(_show(session, speaker))
    try:
        await asyncio.gather(*tasks, showing)
    finally:
        await stop([*tasks, showing])
    return showing.result()


async def _say(session: RealtimeSession, speech: bytes) -> None:
    await session.send_audio(speech)
    await session.commit_audio()
    await session.create_response()
    await session.wait_for_reply()
    await session.close()


async def _relay(microphone: asyncio.Queue[bytes], session: RealtimeSession) -> None:
    click.echo("Listening. Use headphones, and press Ctrl-C to hang up.", err=True)
    while True:
        await session.send_audio(await microphone.get())


async def _play(audio: AsyncIterator[bytes], speaker: bytearray | None, file: wave.Wave_write | None) -> None:
    async for chunk in audio:
        if file:
            file.writeframes(chunk)
        if speaker is not None:
            speaker += chunk
            while len(speaker) > SPEAKER_BYTES:
                await asyncio.sleep(PERIOD_MS / 1000)


async def _show(session: RealtimeSession, speaker: bytearray | None) -> bool:
    failed = False
    async for event in session:
        match event:
            case PartEndEvent(part=SpeechPart(who, str(text))):
                click.echo(f"{who}: {printable(text)}")
            case PartEndEvent(part=TextPart(text)):
                click.echo(f"assistant: {printable(text)}")
            case FunctionToolResultEvent(part):
                click.echo(f"[{printable(part.tool_name)}: {part.outcome}]", err=True)
            case RealtimeSessionReconnectEvent():
                click.echo("[reconnected]", err=True)
            case RealtimeResponseInterruptedEvent() if speaker:
                speaker.clear()
            case RealtimeSessionErrorEvent():
                failed = True  # It is logged, or raised.
    return failed


@contextmanager
def _miniaudio(problem: str) -> Iterator[Any]:
    with needs_extra("voice"):
        import miniaudio
    try:
        yield miniaudio
    except (miniaudio.MiniaudioError, OSError) as error:
        raise UserError(f"{problem} ({error.args[0] if len(error.args) == 1 else error})") from None


def _read_speech(path: Path) -> bytes:
    with _miniaudio(f"{path} cannot be read as a WAV file") as miniaudio:
        # As floats, since the library garbles a 16-bit mix of three or six channels.
        floats, integers = miniaudio.SampleFormat.FLOAT32, miniaudio.SampleFormat.SIGNED16
        sound = miniaudio.decode(path.read_bytes(), floats, nchannels=1, sample_rate=SAMPLE_RATE)
    if sound.duration < 0.1:
        raise UserError(f"{path} holds less than a tenth of a second of sound.")
    return bytes(miniaudio.convert_sample_format(floats, sound.samples.tobytes(), integers))


@contextmanager
def _recording(path: Path) -> Iterator[wave.Wave_write]:
    try:
        file = path.open("wb")
    except OSError as error:
        raise click.FileError(str(path), error.strerror) from None
    with file, wave.open(file, "wb") as writer:
        writer.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        yield writer


@contextmanager
def _device(kind: str, name: str, callback: Generator[Any, Any, None]) -> Iterator[None]:
    """The device drives `callback` from a thread of its own."""
    with _miniaudio(f"No {name} could be opened. For a file, use --input") as miniaudio:
        backends = [miniaudio.Backend[each] for each in BACKENDS.split()]
        device = getattr(miniaudio, kind)(
            nchannels=1, sample_rate=SAMPLE_RATE, buffersize_msec=PERIOD_MS, backends=backends
        )
        next(callback)
        device.start(callback)
    with device:
        yield


@contextmanager
def _speaker() -> Iterator[bytearray]:
    unplayed = bytearray()

    def play() -> Generator[bytes, int, None]:
        pcm = b""
        while True:
            size = 2 * (yield pcm)
            pcm = bytes(unplayed[: min(size, len(unplayed) // 2 * 2)])
            del unplayed[: len(pcm)]

    with _device("PlaybackDevice", "speaker", play()):
        yield unplayed


@contextmanager
def _microphone() -> Iterator[asyncio.Queue[bytes]]:
    loop, heard = asyncio.get_running_loop(), asyncio.Queue[bytes](maxsize=1000)

    def keep(pcm: bytes) -> None:
        with suppress(asyncio.QueueFull):
            heard.put_nowait(pcm)

    def capture() -> Generator[None, bytes, None]:
        while True:
            loop.call_soon_threadsafe(keep, bytes((yield)))

    with _device("CaptureDevice", "microphone", capture()):
        yield heard
