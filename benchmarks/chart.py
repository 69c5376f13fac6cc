"""The headline rows as a small SVG. It has no background, and its colours read on white and on black."""

from __future__ import annotations

from html import escape

from .report import Results, cheapest_peer, figures, number
from .rows import Row

FACES = {"agent": "Agent", "query": "query()", "session": "session"}
OURS, PEER, INK = "#2f81f7", "#8c959f", "#737c87"
PANEL_WIDTH, PANEL_HEIGHT, LINE, LABEL_WIDTH, LONGEST_BAR = 400, 118, 20, 96, 170


def text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(content)}</text>'


def panel(row: Row, peer: str, known: dict[str, float]) -> list[str]:
    bars = [peer, *(face for face in FACES if face in known)]
    longest = max(known[name] for name in bars)
    shapes = [text(0, 14, row.headline or "", 'font-weight="600" font-size="14"')]
    for line, name in enumerate(bars):
        y, width = 26 + line * LINE, max(1, known[name] / longest * LONGEST_BAR)
        label, colour = f"{number(known[name])} {row.unit}", PEER if name == peer else OURS
        if name != peer and (times := known[peer] / known[name]) >= 1.05:
            label += f" · {times:.1f}x less"
        shapes += [
            text(LABEL_WIDTH - 8, y + 11, FACES.get(name, name), 'text-anchor="end"'),
            f'<rect x="{LABEL_WIDTH}" y="{y}" width="{width:.1f}" height="14" rx="2" fill="{colour}"/>',
            text(LABEL_WIDTH + width + 6, y + 11, label),
        ]
    return shapes


def chart(rows: list[Row], results: Results) -> str:
    panels = [
        panel(row, peer, figures(results, row.name))
        for row in rows
        if row.headline and (peer := cheapest_peer(row, results))
    ]
    width, height = 2 * PANEL_WIDTH, (len(panels) + 1) // 2 * PANEL_HEIGHT + 20
    caption = "Headrace (blue) beside the cheapest of five frameworks in each test (grey). Shorter is better."
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" role="img"'
        f' font-family="system-ui, sans-serif" font-size="12" fill="{INK}">',
        f"<title>{caption}</title>",
    ]
    for place, shapes in enumerate(panels):
        x, y = place % 2 * PANEL_WIDTH, place // 2 * PANEL_HEIGHT
        lines += [f'<g transform="translate({x} {y})">', *shapes, "</g>"]
    return "\n".join([*lines, text(0, height - 6, caption), "</svg>\n"])
