"""Patterns for reading JSON that may stop anywhere."""

from __future__ import annotations

import re

_HEX = "[0-9a-fA-F]"
_HIGH_SURROGATE = rf"u[dD][89abAB]{_HEX}{{2}}"
_CUT_ESCAPE = rf"\\(?:{_HIGH_SURROGATE}(?:\\(?:u{_HEX}{{0,3}})?)?|u{_HEX}{{0,3}})?\Z"

ESCAPE = re.compile(rf'\\(?:{_HIGH_SURROGATE}\\u[dD][c-fC-F]{_HEX}{{2}}|u{_HEX}{{4}}|["\\/bfnrt])')
# As far as the closing quote, the end, or an escape that the end cuts in two.
STRING_BODY = re.compile(rf'(?:[^"\\]+|(?!{_CUT_ESCAPE})\\.)*+', re.S)
# A number, `true`, `false` or `null`, if the text is JSON.
WORD = re.compile(r'[^\s,:\[\]{}"]*')
MAX_WORD = 1024


def end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    """For a pattern that can match nothing."""
    match = pattern.match(text, start)
    assert match
    return match.end()
