"""Reads a leading `<think>` block as thinking, wherever the chunks are cut."""

from __future__ import annotations

from ..core.response_writer import ResponseWriter

_OPEN, _CLOSE = "<think>", "</think>"


class ThinkTags:
    __slots__ = ("_held", "_inside", "_writer")

    def __init__(self, writer: ResponseWriter) -> None:
        self._writer = writer
        self._held = ""  # What may yet turn out to be a tag.
        self._inside = False

    def feed(self, chunk: str) -> bool:
        """False once all that follows is plain text."""
        text, self._held = self._held + chunk, ""
        if not self._inside:
            start = text.lstrip()
            if not start.startswith(_OPEN):
                if _OPEN.startswith(start) and len(text) < 64:
                    self._held = text
                    return True
                self._writer.text(text)
                return False
            self._inside, text = True, start[len(_OPEN) :]
        thinking, closed, rest = text.partition(_CLOSE)
        if not closed and (at := text.rfind("<")) >= 0 and _CLOSE.startswith(text[at:]):
            thinking, self._held = text[:at], text[at:]
        self._writer.thinking(thinking)
        self._writer.text(rest)
        return not closed

    def close(self) -> None:
        (self._writer.thinking if self._inside else self._writer.text)(self._held)
