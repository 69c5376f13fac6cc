"""Builds a call's arguments from the values that Vertex streams, each with its JSON path."""

from __future__ import annotations

import re
from typing import Any

from .parser import Wire

_STEP = re.compile(r"""\.([^.\[]+)|\[([0-9]{1,9})\]|\['([^']*)'\]|\["([^"]*)"\]""")


class PartialArg(Wire, rename="camel"):
    json_path: str = ""
    string_value: str | None = None
    number_value: int | float | None = None
    bool_value: bool | None = None


def assemble(pieces: list[PartialArg]) -> dict[str, Any]:
    """Raises `ValueError` if the paths do not describe one object."""
    by_path: dict[str, list[PartialArg]] = {}
    for piece in pieces:
        by_path.setdefault(piece.json_path, []).append(piece)
    arguments: dict[str, Any] = {}
    for path, group in by_path.items():
        last = group[-1]
        value: Any = last.number_value if last.bool_value is None else last.bool_value
        if any(piece.string_value is not None for piece in group):
            value = "".join(piece.string_value or "" for piece in group)
        try:
            _put(arguments, _steps(path), value)
        except LookupError:
            raise ValueError(f"the argument at {path[:100]!r} does not fit with the others") from None
    return arguments


def _steps(path: str) -> list[str | int]:
    steps: list[str | int] = []
    at = 1
    while step := _STEP.match(path, at):
        steps.append(int(step[2]) if step[2] else step[1] or step[3] or step[4] or "")
        at = step.end()
    return steps if at == len(path) else []


def _put(node: Any, steps: list[str | int], value: Any) -> None:
    if not steps:
        raise LookupError
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        child = value if following is None else [] if isinstance(following, int) else {}
        if isinstance(node, dict) and isinstance(step, str):
            node = node.setdefault(step, child)
        elif isinstance(node, list) and isinstance(step, int):
            if step == len(node):
                node.append(child)
            node = node[step]
        else:
            raise LookupError
