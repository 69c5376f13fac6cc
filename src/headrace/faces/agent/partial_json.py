"""Reads a JSON object or array as it arrives, each character once."""

from __future__ import annotations

import json
import re
from itertools import pairwise
from typing import Any

from ...capabilities.json_text import MAX_WORD, STRING_BODY, WORD, end_of

MAX_DEPTH = 200  # Pydantic reads no deeper.

_FENCE = re.compile(r"\s*(?:`+(?:j(?:s(?:on?)?)?)?\s*)?")
_TOKEN = re.compile(rf'[\s,:]*(?:"([^"\\]*)"|([\[\]{{}}"])|({WORD.pattern}))')
_decode = json.JSONDecoder(strict=False).decode


class PartialJson:
    """One tree that grows in place. Strings grow too; a number appears once it is whole.

    It stops for good at what is no JSON. Reporting that is for whoever validates the whole text.
    """

    def __init__(self) -> None:
        self.root: Any = None
        self.open: list[Any] = []
        """The lists and dicts that may still grow. Each is the last item of the one before."""
        self.growing: str | None = None
        """The value that is a string still being written. It is the last item of the last open one."""
        self.changed = False
        """Set when the tree changes. The reader clears it."""
        self._stopped = False
        self._cut = ""  # The start of a word or an escape.
        self._key: str | None = None  # Awaits its value.
        self._slot: Any = None  # Where the last value went.
        self._string: list[str] | None = None

    def feed(self, chunk: str) -> None:
        if self._stopped:
            return
        text, self._cut = self._cut + chunk, ""
        try:
            self._read(text, 0 if self.open else self._skip_fence(text))
        except ValueError:
            self._stopped = True

    def settle(self) -> None:
        """Bring the growing string in the tree up to date."""
        if self.growing is not None and self._string and len(self._string) > 1:
            self.growing = self.open[-1][self._slot] = "".join(self._string)
            self._string = [self.growing]

    def _skip_fence(self, text: str) -> int:
        start = end_of(_FENCE, text, 0)
        if start == len(text):
            self._cut = text.strip()[-len("```json") :]
        elif text[start] not in "{[":
            raise ValueError("prose")
        return start

    def _read(self, text: str, at: int) -> None:
        size = len(text)
        while at < size and not self._stopped:
            if self._string is not None:
                at = self._read_string(self._string, text, at)
                continue
            token = _TOKEN.match(text, at)
            assert token
            string, mark, word = token.groups()
            at = token.end()
            if string is not None:
                self._add_string(string)
            elif mark == '"':
                self._string = [""]
                if self._key is not None or type(self.open[-1]) is list:
                    self._add("")
                    self.growing = ""
            elif mark:
                self._bracket(mark)
            elif len(word) > MAX_WORD:
                raise ValueError("too long for a number")
            elif at == size:
                self._cut = word
            else:
                self._add(_decode(word))

    def _read_string(self, pieces: list[str], text: str, start: int) -> int:
        end = end_of(STRING_BODY, text, start)
        if piece := text[start:end]:
            pieces.append(_decode(f'"{piece}"') if "\\" in piece else piece)
        if not text.startswith('"', end):
            self._cut = text[end:]
            self.changed |= self.growing is not None and bool(piece)
            return len(text)
        if self.growing is None:
            self._add_string("".join(pieces))
        else:
            self.settle()
            self.changed = True
        self._string = self.growing = None
        return end + 1

    def _add_string(self, string: str) -> None:
        if self._key is None and type(self.open[-1]) is dict:
            self._key = string
        else:
            self._add(string)

    def _bracket(self, mark: str) -> None:
        if mark in "]}":
            if self._key is not None or (mark == "]") is not (type(self.open[-1]) is list):
                raise ValueError("closed too early")
            self.open.pop()
            self._stopped, self.changed = not self.open, True
        elif len(self.open) == MAX_DEPTH:
            raise ValueError("too deep")
        else:
            self._add(container := list[Any]() if mark == "[" else dict[str, Any]())
            self.open.append(container)

    def _add(self, value: Any) -> None:
        if not self.open:
            self.root = value
        elif type(parent := self.open[-1]) is list:
            parent.append(value)
            self._slot = -1
        elif self._key is None or self._key in parent:
            raise ValueError("no key, or the same one again")
        else:
            parent[self._key] = value
            self._slot, self._key = self._key, None
        self.changed = True

    def copy_open(self) -> list[Any]:
        """Like `open`, but of a tree that will not change. What is finished is shared."""
        copies = [each.copy() for each in self.open]
        for parent, child in pairwise(copies):
            parent[-1 if type(parent) is list else next(reversed(parent))] = child
        return copies
