"""Finds the lines of a file that match a regular expression."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from ..exceptions import ToolError
from .read import encoding_of

MAX_PATTERN = 10_000
MAX_REPEATS = 100_000
MAX_FILE = 100_000_000
MATCH_TIMEOUT = 1.0

# What looks beyond a line, or means something else to ripgrep.
_PARTICULAR = r"\(\?(?!:|i\))|\(\*|\\[AGZzr<>]|\[[^\]]*(\[|&&|--|~~)|[*+?}]\+|\0"


class TooLarge(ToolError):
    pass


def searchable_text(path: Path | str) -> str | None:
    """None for a binary file."""
    with open(path, "rb", buffering=0) as file:
        data = file.read(1 << 16)
        encoding = encoding_of(data)
        if encoding == "utf-8" and b"\0" in data:
            return None
        if len(data) == 1 << 16:
            data += file.read(MAX_FILE)
    if len(data) > MAX_FILE:
        raise TooLarge(f"{path} has more than {MAX_FILE:,} bytes. Bash can search it.")
    return data.decode(encoding, "replace").removeprefix("\ufeff")


class Pattern:
    def __init__(self, source: str, ignore_case: bool, multiline: bool, check: Callable[[], None]) -> None:
        """`check` raises when it is time to stop."""
        import regex

        if len(source) > MAX_PATTERN or _repeats(source) > MAX_REPEATS:
            raise ToolError("The pattern is too long, or its counted repeats are too large.")
        try:
            self._regex = regex.compile(source, regex.M | regex.I * ignore_case | regex.S * multiline)
        except (regex.error, RecursionError, ValueError, KeyError) as error:
            raise ToolError(f"The pattern is no regular expression: {error}.") from None
        self._multiline = multiline
        self._check = check
        self._keeps_returns = r"\r" in source
        self._ordinary = not multiline and not re.search(_PARTICULAR, source)
        self.for_ripgrep = ["--crlf", *["-i"] * ignore_case, f"--regexp={source}"] if self._ordinary else []

    def split(self, text: str) -> list[str]:
        """The lines, or none if it is soon clear that none matches."""
        if "\r" in text and not self._keeps_returns:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        if self._ordinary:
            try:
                if not self._regex.search(text, timeout=MATCH_TIMEOUT):
                    return []
            except TimeoutError:
                self._ordinary = False  # Line by line, it may still be quick.
        return text.removesuffix("\n").split("\n") if text else []

    def matches(self, lines: list[str]) -> Iterator[int]:
        """The indexes of the lines that match, in order."""
        try:
            if self._multiline:
                yield from self._spanned("\n".join(lines) + "\n", len(lines))
                return
            for index, line in enumerate(lines):
                self._check()
                if self._regex.search(line, timeout=MATCH_TIMEOUT):
                    yield index
        except (TimeoutError, MemoryError):
            raise ToolError("The pattern takes too long to match. Write a simpler one.") from None

    def _spanned(self, text: str, count: int) -> Iterator[int]:
        line = position = unreported = 0
        for match in self._regex.finditer(text, timeout=MATCH_TIMEOUT + len(text) / 1e7):
            line += text.count("\n", position, match.start())
            position = match.start()
            end = min(line + text.count("\n", position, match.end() - 1) + 1, count)
            yield from range(max(line, unreported), end)
            unreported = max(unreported, end)


def _repeats(source: str) -> int:
    """The compiler unrolls counted repeats, and has no timeout. Those on groups may be nested."""
    counts = [(after, max(int(count), 1)) for after, count in re.findall(r"([)}]?)\s*\{\s*(\d{1,9})", source)]
    single = max((count for after, count in counts if not after), default=1)
    return single * math.prod(count for after, count in counts if after)
