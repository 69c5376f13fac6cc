"""The tools that every contender is given. Each notes its arguments, and its result names the next reply."""

from __future__ import annotations

from .script import CLOSING_SIZE, PROSE, Script

calls: list[object] = []


async def write_file(path: str, content: str) -> str:
    """Save a file.

    Args:
        path: Where to save it.
        content: Its whole text.
    """
    calls.append({"path": path, "content": content})
    return f"Saved. {Script('text', CLOSING_SIZE)}"


async def look_up(topic: str, page: int) -> str:
    """Read one page of the manual.

    Args:
        topic: What to read about.
        page: The number of the page.
    """
    calls.append({"topic": topic, "page": page})
    return f"{PROSE[:300]} {Script('rounds', page - 1) if page > 1 else Script('text', CLOSING_SIZE)}"


FOR_KIND = {"file": [write_file], "rounds": [look_up]}
