"""Markdown that is still arriving. A finished block is rendered once; only the last is drawn again."""

from __future__ import annotations

from markdown_it import MarkdownIt
from rich.console import RenderableType
from rich.markdown import Markdown
from rich.text import Text

# Rich would hide HTML, such as the <int> of List<int>, and link definitions. Here they stay text.
_parser = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"]).disable("reference")
_block_parser = MarkdownIt("commonmark", {"html": False}).enable("table").disable(["reference", "inline"])


def rendered(text: str) -> Markdown:
    markdown = Markdown("", hyperlinks=False, code_theme="ansi_dark")
    markdown.parsed = _parser.parse(text)
    return markdown


class GrowingMarkdown:
    def __init__(self) -> None:
        self._chunks: list[str] = []
        self._next_look = 0

    def add(self, chunk: str) -> None:
        self._chunks.append(chunk)

    def _text(self) -> str:
        self._chunks[:] = [text := "".join(self._chunks)]
        return text

    def take_finished(self) -> str:
        """Every block but the last. A long block is looked at ever less often, to keep the work linear."""
        text = self._text()
        if len(text) < self._next_look:
            return ""
        lines = text.split("\n")[:-1]
        starts = [t.map[0] for t in _block_parser.parse("\n".join(lines)) if t.level == 0 and t.map]
        finished = "".join(f"{line}\n" for line in lines[: starts[-1]]) if len(starts) > 1 else ""
        self._chunks[:] = [rest := text[len(finished) :]]
        self._next_look = len(rest) * 9 // 8
        return finished

    def take_all(self) -> str:
        text = self._text()
        self._chunks, self._next_look = [], 0
        return text

    def preview(self, height: int, width: int) -> RenderableType:
        """The end of the unfinished block."""
        text = self._text()
        end = "\n".join(text[-height * width :].split("\n")[-height:])
        return rendered(text) if end == text else Text(end)
