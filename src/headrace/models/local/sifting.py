"""Finds markers in streamed text, wherever the chunks are cut."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...messages import TextPart, ToolCallPart
from .chat import Finished, Piece

CALL_TAG = "<tool_call>\n"


def sifted(pieces: Iterator[Piece], stops: Sequence[str]) -> Iterator[Piece]:
    """The pieces up to the first of `stops`, without the tag that opens a call.

    The engine lets the start of that tag through as text, and misses a stop inside a longer token.
    """
    held = ""  # What may yet become a marker.
    for piece in pieces:
        if isinstance(piece, TextPart):
            text = held + piece.content
            if found := [text.index(stop) for stop in stops if stop and stop in text]:
                yield TextPart(text[: min(found)])
                return
            markers = (CALL_TAG, *stops)
            safe = next(i for i in range(len(text) + 1) if any(m.startswith(text[i:]) for m in markers))
            piece, held = TextPart(text[:safe]), text[safe:]
        elif isinstance(piece, ToolCallPart):
            held = ""
        elif isinstance(piece, Finished) and held:
            yield TextPart(held)
        yield piece
