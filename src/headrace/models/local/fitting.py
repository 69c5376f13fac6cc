"""Cuts tool results so that a prompt fits."""

from __future__ import annotations

from collections.abc import Callable

from ...exceptions import ContextTooLongError
from .chat import Turn

SHORTEST_RESULT = 100  # Characters.
ROOM_TO_REPLY = 256  # Tokens.


def cut(text: str, limit: int) -> str:
    """About the first `limit` characters, in whole lines if it can, and a note of what is missing."""
    if len(text) <= limit:
        return text
    end = text.rfind("\n", limit // 2, limit + 1)
    if end < 0:
        return f"{text[:limit]}\n(and {len(text) - limit} more characters)"
    return f"{text[:end]}\n(and {len(text[end + 1 :].splitlines())} more lines)"


def fit(
    chat: list[Turn],
    render: Callable[[list[Turn]], str],
    count: Callable[[str], int],
    window: int,
    limit: int,
) -> tuple[str, int]:
    """The prompt and its tokens, with each result cut to `limit` characters, or further if need be."""
    room = window - min(ROOM_TO_REPLY, window // 4)
    while True:
        prompt = render(
            [t | {"content": cut(t["content"], limit)} if t["role"] == "tool" else t for t in chat]
        )
        tokens = count(prompt[: 32 * window])  # No text has so many characters to a token.
        if tokens <= room:
            return prompt, tokens
        limit = min(limit, max((len(t["content"]) for t in chat if t["role"] == "tool"), default=0)) // 2
        if limit < SHORTEST_RESULT:
            raise ContextTooLongError(
                f"The conversation is too long for the local model, which reads {window} tokens. "
                "Shorten it, start a new one, or choose a larger model."
            )
