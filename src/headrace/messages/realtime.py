"""Content events that only a voice conversation has."""

from __future__ import annotations

from typing import TypeAlias

from .events import Event


class RealtimeTurnCompleteEvent(Event, frozen=True, tag="realtime_turn_complete"):
    """The model owes nothing more: its reply, any tools and the speech that follows them are over."""


class RealtimeInputSpeechStartEvent(Event, frozen=True, tag="realtime_input_speech_start"):
    item_id: str | None = None


class RealtimeInputSpeechEndEvent(Event, frozen=True, tag="realtime_input_speech_end"):
    item_id: str | None = None


class RealtimeOutputSpeechStartEvent(Event, frozen=True, tag="realtime_output_speech_start"):
    """The first audio of a part follows."""


class RealtimeOutputSpeechEndEvent(Event, frozen=True, tag="realtime_output_speech_end"):
    """All the audio of a part has arrived, which is long before it has been played."""


class RealtimeResponseInterruptedEvent(Event, frozen=True, tag="realtime_response_interrupted"):
    """The reply was cut short. Drop the audio that you hold and have not played."""


class RealtimeInputTranscriptionErrorEvent(Event, frozen=True, tag="realtime_input_transcription_error"):
    """The model heard the user, but the history will lack the words."""

    message: str
    type: str | None = None
    code: str | None = None
    item_id: str | None = None
    content_index: int | None = None


class RealtimeSessionReconnectEvent(Event, frozen=True, tag="realtime_session_reconnect"):
    """The connection dropped, and there is a new one. A reply that it broke off is asked for again."""

    state_restored: bool = False
    """False if something that the user said had neither a transcript nor audio to send again."""


class RealtimeSessionErrorEvent(Event, frozen=True, tag="realtime_session_error"):
    message: str
    type: str | None = None
    code: str | None = None
    recoverable: bool = True


VoiceEvent: TypeAlias = (
    RealtimeTurnCompleteEvent
    | RealtimeInputSpeechStartEvent
    | RealtimeInputSpeechEndEvent
    | RealtimeOutputSpeechStartEvent
    | RealtimeOutputSpeechEndEvent
    | RealtimeResponseInterruptedEvent
    | RealtimeInputTranscriptionErrorEvent
    | RealtimeSessionReconnectEvent
    | RealtimeSessionErrorEvent
)
