"""Replaces the bad characters in a server's JSON. For one of them, `mcp` would refuse the whole message.

The usual one is half an emoji, as in `"\\ud83d"`, which JavaScript leaves when it shortens a string.
"""

from __future__ import annotations

import codecs
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

MAX_MESSAGE_CHARS = 1 << 26
ENCODING = "headrace_mcp_json"
"""An encoding is the only way that the stdio transport offers to see text before it is parsed."""

_HIGH = r"\\u[dD][89abAB][0-9a-fA-F]{2}"
_LOW = r"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE = re.compile(rf"{_HIGH}(?!{_LOW})|{_LOW}(?<!{_HIGH}{_LOW})")
_UNFINISHED = re.compile(rf"({_HIGH})?(\\(u[0-9a-fA-F]{{0,3}})?)?\Z")
_BACKSLASH = "\ud800"
"""It stands in for an escaped backslash, which begins no escape. Decoded text cannot hold it."""


class Decoder(codecs.IncrementalDecoder):
    def __init__(self, errors: str = "replace") -> None:
        super().__init__(errors)
        self._utf8 = codecs.getincrementaldecoder("utf-8-sig")(errors)
        self._held_back = ""
        self._line_length = 0

    def decode(self, input: ReadableBuffer, final: bool = False) -> str:
        text, self._held_back = self._held_back + self._utf8.decode(input, final), ""
        if final and (text or self._line_length):
            text += "\n"  # The stdio transport would drop a last line that has no end.
        _, line_break, last_line = text.rpartition("\n")
        self._line_length = len(last_line) + (0 if line_break else self._line_length)
        if self._line_length > MAX_MESSAGE_CHARS:
            raise ValueError(f"It sent a message of more than {MAX_MESSAGE_CHARS:,} characters.")
        text = text.replace(r"\\", _BACKSLASH)
        if not final and (end := _UNFINISHED.search(text, max(0, len(text) - 12))):
            text, self._held_back = text[: end.start()], end[0]
        return _LONE.sub(r"\\ufffd", text).replace(_BACKSLASH, r"\\")


_UTF8 = codecs.lookup("utf-8")
_CODEC = codecs.CodecInfo(_UTF8.encode, _UTF8.decode, incrementaldecoder=Decoder, name=ENCODING)
codecs.register({ENCODING: _CODEC}.get)
