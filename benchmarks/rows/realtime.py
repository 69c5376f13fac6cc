"""A voice session beside Pydantic AI's. A frame is 100 ms of audio."""

from __future__ import annotations

from typing import Any

from . import Entry, Row


def row(name: str, title: str, goal: float | None, **parameters: Any) -> Row:
    entries = [
        Entry("aiohttp+msgspec", "realtime:floor", "floor"),
        Entry("pydantic-ai", "realtime:peer", "peer"),
        Entry("session", "realtime:session", goal=goal),
        Entry("processor", "realtime:processor"),
    ]
    return Row(name, title, "µs", "realtime:frames", {"repeats": 3, **parameters}, entries)


ROWS = [
    row("voice-out", "A frame of the model's audio, when a reply arrives at once", 3, kind="out", size=2000),
    row("voice-live", "A frame of the model's audio, arriving on its own", 3, kind="out", size=200, rate=200),
    row("voice-in", "A frame of the user's audio", 3, kind="in", size=2000),
    row(
        "voice-latency",
        "From the server to the program, for a frame",
        None,
        kind="latency",
        size=200,
        rate=200,
    ),
]
