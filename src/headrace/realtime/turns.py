"""Turns as they grow: their part events, and their place in the history."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from ..core.response_writer import text_buffer
from ..messages import (
    AgentStreamEvent,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    PartDeltaEvent,
    PartEndEvent,
    PartStartEvent,
    RealtimeOutputSpeechEndEvent,
    RealtimeOutputSpeechStartEvent,
    SpeechPart,
    SpeechPartDelta,
    TextPart,
    TextPartDelta,
    ToolCallPart,
    ToolCallPartDelta,
)
from .audio import to_wav


class LivePart:
    """A part that may still grow. Both sides can speak at once, so its index is unique in the session."""

    def __init__(
        self, index: int, part: SpeechPart | TextPart | ToolCallPart, show: Callable[[AgentStreamEvent], None]
    ) -> None:
        self.index = index
        self.part = part
        self.open = True
        self.audio_bytes = 0
        self.kept_audio: bytearray | None = None
        self.plays_at = 0.0
        """When its audio would begin, if all audio were played as it came."""
        self.cut_at_ms: int | None = None
        self._show = show
        self._text = text_buffer()
        self._shown = False

    def start(self) -> None:
        if not self._shown:
            self._shown = True
            self._show(PartStartEvent(self.index, self.whole(with_audio=False)))

    def write(self, chunk: str) -> None:
        part = self.part
        if isinstance(part, SpeechPart) and not self._text.tell():
            chunk = chunk.lstrip()
        if not (chunk and self.open):
            return
        if isinstance(part, SpeechPart):
            self.start()
            self._show(PartDeltaEvent(self.index, SpeechPartDelta(part.speaker, chunk)))
        elif self._shown:
            delta = TextPartDelta(chunk) if isinstance(part, TextPart) else ToolCallPartDelta(None, chunk)
            self._show(PartDeltaEvent(self.index, delta))
        self._text.write(chunk)
        self.start()

    def play(self, pcm: bytes) -> None:
        if not self.audio_bytes:
            self.start()
            self._show(RealtimeOutputSpeechStartEvent())
        self.audio_bytes += len(pcm)
        if self.kept_audio is not None:
            self.kept_audio += pcm
        self._show(PartDeltaEvent(self.index, SpeechPartDelta("assistant", None, None, pcm)))

    def end(self, text: str | None = None) -> None:
        """`text` is the server's last word, which may add to the deltas or correct them."""
        if not self.open:
            return
        so_far = self._text.getvalue()
        if text is not None and text.startswith(so_far):
            self.write(text[len(so_far) :])
        elif text is not None:
            self._text = text_buffer(text)
            if isinstance(self.part, SpeechPart):
                self._show(PartDeltaEvent(self.index, SpeechPartDelta(self.part.speaker, transcript=text)))
        self.start()
        self.open = False
        self._show(PartEndEvent(self.index, self.whole()))
        if self.audio_bytes:
            self._show(RealtimeOutputSpeechEndEvent())

    def whole(self, *, with_audio: bool = True) -> SpeechPart | TextPart | ToolCallPart:
        part, text = self.part, self._text.getvalue()
        if isinstance(part, TextPart):
            return replace(part, content=text)
        if isinstance(part, ToolCallPart):
            return replace(part, args=text or None)
        audio = to_wav(self.kept_audio) if with_audio and self.kept_audio else None
        return SpeechPart(part.speaker, text or None, audio, self.cut_at_ms)


class Slot:
    """A message's place in the history, taken when its turn begins and filled in later."""

    def __init__(self, history: list[ModelMessage], message: ModelMessage) -> None:
        self._history = history
        self.message = message
        history.append(message)

    def _position(self) -> int:
        history = self._history
        return next(index for index in reversed(range(len(history))) if history[index] is self.message)

    def fill(self, message: ModelMessage) -> None:
        self._history[self._position()] = message
        self.message = message

    def follow_with(self, message: ModelMessage) -> None:
        self._history.insert(self._position() + 1, message)

    def remove(self) -> None:
        del self._history[self._position()]


class Utterance(Slot):
    """A spoken turn of the user. Its transcript may come after the model's reply."""

    def __init__(self, history: list[ModelMessage], draft: LivePart) -> None:
        super().__init__(history, ModelRequest([SpeechPart("user")]))
        self.draft = draft
        self.audio = bytearray()

    def store(self) -> None:
        part = self.draft.whole()
        assert isinstance(part, SpeechPart)
        self.fill(ModelRequest([part]))


class Reply(Slot):
    """A response of the model. It can be cut after it has all arrived, as playing takes longer."""

    message: ModelResponse

    def __init__(self, history: list[ModelMessage], response: ModelResponse, began: float) -> None:
        super().__init__(history, response)
        self.began = began
        self.drafts: dict[str, LivePart] = {}
        self.cut = False

    def store(self, response: ModelResponse) -> None:
        """Only the calls of a complete response run, so only they stay."""
        runs_calls = response.state == "complete" and response.finish_reason == "tool_call"
        parts = [draft.whole() for draft in self.drafts.values()]
        if parts := [part for part in parts if runs_calls or not isinstance(part, ToolCallPart)]:
            self.fill(replace(response, parts=[*parts], state="interrupted" if self.cut else response.state))
        else:
            self.remove()

    def store_cut(self) -> None:
        speech = (each.whole() for each in self.drafts.values() if isinstance(each.part, SpeechPart))
        parts = [next(speech) if isinstance(part, SpeechPart) else part for part in self.message.parts]
        self.fill(replace(self.message, parts=parts, state="interrupted"))
