"""The one audio format: 16-bit little-endian mono PCM at 24 kHz."""

from __future__ import annotations

import io
import wave

from ..messages import BinaryContent

SAMPLE_RATE = 24_000
BYTES_PER_SECOND = 2 * SAMPLE_RATE
BYTES_PER_MS = BYTES_PER_SECOND // 1000
MAX_RECENT_INPUT = 120 * BYTES_PER_SECOND


def to_wav(pcm: bytes | bytearray) -> BinaryContent:
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        writer.writeframes(pcm)
    return BinaryContent(file.getvalue(), "audio/wav")


class RecentInput:
    """The user's audio that is not yet part of a turn. Positions count from the connection's first byte."""

    def __init__(self) -> None:
        self._audio = bytearray()
        self._start = 0

    @property
    def end(self) -> int:
        return self._start + len(self._audio)

    def add(self, pcm: bytes) -> None:
        self._audio += pcm
        if len(self._audio) > MAX_RECENT_INPUT:
            self.forget_before(self.end - MAX_RECENT_INPUT)

    def forget_before(self, position: int) -> None:
        size = max(0, min(position, self.end) // 2 * 2 - self._start)  # Whole samples only.
        del self._audio[:size]
        self._start += size

    def take(self, end: int | None = None) -> bytearray:
        end = self.end if end is None else end
        pcm = self._audio[: max(0, end - self._start)]
        self.forget_before(end)
        return pcm
