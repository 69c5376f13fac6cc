"""A realtime model whose replies come from a script."""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from itertools import count
from typing import Any, TypeAlias

import msgspec

from ..core.model import ModelSettings
from ..core.tasks import stop
from ..exceptions import UserError
from ..messages import ToolCallPart
from ..realtime import SAMPLE_RATE, Connection, RealtimeModel

Step: TypeAlias = str | ToolCallPart | asyncio.Event

_WORD_OF_AUDIO = b"\x00\x10\x00\xf0" * (SAMPLE_RATE // 20)


class ScriptedRealtimeModel(RealtimeModel):
    """Gives each reply in turn. A reply is a step or a list of steps.

    Text is spoken, with 100 ms of audio for each word. A `ToolCallPart` is a call. An `asyncio.Event` holds
    the reply until it is set.
    """

    def __init__(self, *replies: Step | Sequence[Step], transcripts: Iterable[str] = ()) -> None:
        """`transcripts` are what it hears in each `commit_audio()`."""
        self.replies = list(replies)
        self.transcripts = list(transcripts)
        self.received: list[dict[str, Any]] = []
        """Every frame that a session has sent."""
        self._ids = (f"id_{number}" for number in count(1))
        self._server: _Server | None = None

    @property
    def model_name(self) -> str:
        return "scripted"

    @property
    def system(self) -> str:
        return "test"

    @asynccontextmanager
    async def connect(self, model_settings: ModelSettings) -> AsyncIterator[Connection]:
        self._server = server = _Server(self)
        try:
            yield server
        finally:
            await stop(server.tasks)

    async def user_says(self, transcript: str) -> None:
        """As if voice detection heard this: it cuts off any reply, and the next one follows."""
        await self._connected().detect(transcript)

    def drop(self) -> None:
        """Lose the connection."""
        self._connected().frames.put_nowait(None)

    def _connected(self) -> _Server:
        if self._server is None:
            raise UserError("Open a session on this model first")
        return self._server


class _Server:
    """The server's side of one connection."""

    def __init__(self, model: ScriptedRealtimeModel) -> None:
        self.frames: asyncio.Queue[bytes | None] = asyncio.Queue()
        self.tasks: list[asyncio.Task[None]] = []
        self._model = model
        self._speaks = True

    async def receive(self) -> bytes | None:
        return await self.frames.get()

    async def send(self, frame: bytes) -> None:
        model = self._model
        model.received.append(sent := msgspec.json.decode(frame))
        match sent["type"]:
            case "session.update":
                self._speaks = sent["session"]["output_modalities"] == ["audio"]
                self._say("session.updated")
            case "input_audio_buffer.commit":
                self._commit(next(model._ids), model.transcripts.pop(0) if model.transcripts else "")
            case "response.create":
                await self._respond()
            case "response.cancel":
                await stop(self.tasks)

    async def detect(self, transcript: str) -> None:
        item_id = next(self._model._ids)
        self._say("input_audio_buffer.speech_started", item_id=item_id)
        await stop(self.tasks)
        self._say("input_audio_buffer.speech_stopped", item_id=item_id)
        self._commit(item_id, transcript)
        await self._respond()

    def _say(self, type: str, **fields: Any) -> None:
        self.frames.put_nowait(msgspec.json.encode({"type": type, **fields}))

    def _commit(self, item_id: str, transcript: str) -> None:
        self._say("input_audio_buffer.committed", item_id=item_id)
        self._say(
            "conversation.item.input_audio_transcription.completed", item_id=item_id, transcript=transcript
        )

    async def _respond(self) -> None:
        if not self._model.replies:
            raise UserError("The scripted realtime model has no reply left")
        reply = self._model.replies.pop(0)
        self.tasks = [asyncio.create_task(self._reply([reply] if isinstance(reply, Step) else reply))]
        await asyncio.sleep(0)  # It runs up to its first pause.

    async def _reply(self, steps: Sequence[Step]) -> None:
        item_id, words, status = next(self._model._ids), 0, "cancelled"
        self._say("response.created", response={"id": next(self._model._ids)})
        try:
            for step in steps:
                if isinstance(step, asyncio.Event):
                    await step.wait()
                elif isinstance(step, ToolCallPart):
                    call = {"name": step.tool_name, "call_id": step.tool_call_id}
                    item = {"type": "function_call", "id": next(self._model._ids), **call}
                    self._say("response.output_item.done", item=item | {"arguments": step.args_as_json_str()})
                else:
                    for word in re.findall(r"\s*\S+\s*", step):
                        words += 1
                        self._word(item_id, word)
            status = "completed"
        finally:
            # A test model has no tokens, so words stand in for them.
            usage = {"input_tokens": 1, "output_tokens": words}
            self._say("response.done", response={"status": status, "usage": usage})

    def _word(self, item_id: str, word: str) -> None:
        if self._speaks:
            self._say("response.output_audio_transcript.delta", item_id=item_id, delta=word)
            self._say("response.output_audio.delta", item_id=item_id, delta=_WORD_OF_AUDIO)
        else:
            self._say("response.output_text.delta", item_id=item_id, delta=word)
