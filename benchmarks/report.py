"""Figures as a table: each beside the cheapest peer's, with its goal."""

from __future__ import annotations

from typing import Any, TypeAlias

from .rows import Entry, Row

Results: TypeAlias = dict[str, dict[str, dict[str, Any]]]
"""By row, then by contender: a `figure` with its `unit` and `samples`, or an `error`."""


def figures(results: Results, row_name: str | None) -> dict[str, float]:
    return {name: got["figure"] for name, got in results.get(row_name or "", {}).items() if "figure" in got}


def cheapest_peer(row: Row, results: Results) -> str | None:
    known = figures(results, row.name)
    peers = [entry.name for entry in row.entries if entry.side == "peer" and entry.name in known]
    return min(peers, key=known.__getitem__, default=None)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def cells(row: Row, entry: Entry, results: Results) -> list[str]:
    got = results[row.name][entry.name]
    name = f"headrace {entry.name}" if entry.side == "ours" else entry.name
    if "error" in got:
        return [name, "failed", "", "", got["error"]]
    figure, ratio, goal, notes = got["figure"], "", "", []
    if (peer := cheapest_peer(row, results)) and figure > 0:
        times = results[row.name][peer]["figure"] / figure
        ratio = f"{number(times)}x"
        if entry.goal:
            goal = f"{entry.goal:g}x {verdict(times >= entry.goal)}"
    if smaller := figures(results, row.grows_from).get(entry.name):
        notes.append(f"{number(figure / smaller)} times `{row.grows_from}`")
        if entry.max_growth:
            goal = f"at most {entry.max_growth:g} times {verdict(figure / smaller <= entry.max_growth)}"
    if "from" in got:
        notes.append(f"from {got['from']}")
    return [name, f"{number(figure)} {row.unit}", ratio, goal, ", ".join(notes)]


def table(row: Row, results: Results) -> str:
    lines = [
        ["contender", "cost", "cheapest peer / this", "goal", "note"],
        *(cells(row, entry, results) for entry in row.entries if entry.name in results[row.name]),
    ]
    return f"### {row.title} (`{row.name}`)\n\n{markdown(lines)}\n"


def markdown(lines: list[list[str]]) -> str:
    """A table that also reads well in a terminal. The first line has the headings."""
    columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
    padded = [
        [cell.ljust(width) for cell in (head, "-" * width, *rest)]
        for head, *rest in columns
        for width in [max(map(len, [head, *rest]))]
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))
