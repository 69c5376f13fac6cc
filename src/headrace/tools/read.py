"""Read, and the session's memory of what was read."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ..core.context import RunContext
from ..core.conversation import Conversation
from ..core.tasks import in_thread
from ..exceptions import ToolError
from ..messages import BinaryContent
from .builtin import MAX_RESULT, BuiltinTool
from .paths import locate, open_regular

MAX_LINES = 2000
MAX_LINE = 10_000
MAX_IMAGE = 3_750_000  # 5 MB in base64, the most that every provider takes.
MAX_EDITABLE = 20_000_000

_IMAGES = {
    "image/png": rb"\x89PNG\r\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}


class SeenFiles(dict[tuple[str, Path], int]):
    """A hash of each file as a model last saw it. A sub-agent's view is not its parent's."""

    def __init__(self, _: Conversation) -> None:
        super().__init__()


def encoding_of(data: bytes) -> str:
    """These codecs keep a byte order mark as U+FEFF, so that it is written back as it was."""
    return {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}.get(data[:2], "utf-8")


async def read(
    ctx: RunContext[Any], file_path: str, offset: int | None = None, limit: int | None = None
) -> str | BinaryContent:
    """Read a text file, with line numbers, or an image.

    Args:
        offset: The first line, from 1.
        limit: How many lines.
    """
    if (offset or 0) < 0 or (limit or 0) < 0:
        raise ToolError("offset and limit cannot be negative.")
    seen = ctx.conversation.state(SeenFiles)

    def work() -> str | BinaryContent:
        path = locate(ctx.conversation.cwd, file_path)
        with open_regular(path) as file:
            size = path.stat().st_size
            editable = size <= MAX_EDITABLE
            data = file.read(size if editable else MAX_IMAGE + 1)
            if image := _image(data, file_path):
                return image
            encoding = encoding_of(data)
            if "\0" in data[:8192].decode(encoding, "replace"):
                raise ToolError(f"{file_path} is a binary file, or text in neither UTF-8 nor marked UTF-16.")
            if editable:
                seen[ctx.conversation_id, path] = hash(data)
            file.seek(0)
            return _page(_lines(file, encoding), offset or 1, limit or MAX_LINES)

    return await in_thread(work)


def _image(data: bytes, name: str) -> BinaryContent | None:
    media_type = next((kind for kind, magic in _IMAGES.items() if re.match(magic, data)), None)
    if media_type and len(data) > MAX_IMAGE:
        raise ToolError(f"{name} is an image of more than {MAX_IMAGE:,} bytes. Make a smaller copy.")
    return BinaryContent(data, media_type) if media_type else None


def _lines(file: BinaryIO, encoding: str) -> Iterator[str]:
    with io.TextIOWrapper(file, encoding, errors="replace") as text:
        while line := text.readline(MAX_LINE + 1):
            if len(line) > MAX_LINE and line[-1] != "\n":
                line = line[:MAX_LINE] + " [The line is cut here. Bash can show the rest.]"
                while (rest := text.readline(1 << 20)) and rest[-1] != "\n":
                    pass
            yield line


def _page(lines: Iterator[str], first: int, count: int) -> str:
    shown: list[str] = []
    size = number = 0
    for number, line in enumerate(lines, 1):
        if number < first:
            continue
        size += len(line)
        if len(shown) == count or size > MAX_RESULT:
            shown.append(f"[There is more. Read on with offset={number}.]")
            break
        text = line.removeprefix("\ufeff") if number == 1 else line
        shown.append(f"{number}\t" + text.removesuffix("\n"))
    if not shown:
        return f"[The file ends at line {number}.]" if number else "[The file is empty.]"
    page = "\n".join(shown)
    if "\ufffd" in page:
        page += "\n[\ufffd stands for bytes that are not UTF-8. The file may be in an older encoding.]"
    return page


READ = BuiltinTool(read, "Read", "read", "file_path")
