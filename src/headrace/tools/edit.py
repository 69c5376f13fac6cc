"""Write and Edit. A file is replaced whole or not at all, and keeps the form that it was saved in."""

from __future__ import annotations

import asyncio
import os
import re
import stat
import threading
import unicodedata
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..core.context import RunContext
from ..core.tasks import in_thread, join
from ..exceptions import ToolError
from .builtin import BuiltinTool
from .paths import locate, open_regular
from .read import MAX_EDITABLE, SeenFiles, encoding_of

BOM = "\ufeff"

# Sub-agents and sessions work side by side, and one's change must not undo another's.
_changing = threading.Lock()


async def write(ctx: RunContext[Any], file_path: str, content: str) -> str:
    """Create a file, or replace one that you have read."""

    def rewritten(text: str) -> str:
        ending = _line_end(text)
        body = content.removeprefix(BOM) if text else content
        return re.sub(r"\r?\n", ending, body) if ending else body

    await _change(ctx, file_path, rewritten, whole=True)
    return f"Wrote {file_path}."


async def edit(
    ctx: RunContext[Any], file_path: str, old_string: str, new_string: str, replace_all: bool = False
) -> str:
    """Replace text in a file.

    Args:
        old_string: The exact text, without line numbers. It must occur once, unless replace_all is set.
    """
    old, new = _unix(old_string), _unix(new_string)
    if not old or old == new:
        raise ToolError("old_string must not be empty, and must differ from new_string.")
    count = 0

    def edited(text: str) -> str:
        nonlocal count
        spans = _find(text, old, replace_all)
        count = len(spans)
        if count * (len(new) - len(old)) > MAX_EDITABLE:
            raise ToolError(f"That would add more than {MAX_EDITABLE:,} characters to the file.")
        usual = _line_end(text) or "\n"
        pieces: list[str] = []
        position = 0
        for start, end in spans:
            pieces += text[position:start], new.replace("\n", _line_end(text[start:end]) or usual)
            position = end
        return "".join(pieces) + text[position:]

    await _change(ctx, file_path, edited, whole=False)
    return f"Edited {file_path}." if count == 1 else f"Edited {file_path} in {count} places."


def _unix(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _line_end(text: str) -> str | None:
    """The commonest one."""
    crlf = text.count("\r\n")
    counts = {"\n": text.count("\n") - crlf, "\r\n": crlf, "\r": text.count("\r") - crlf}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def _find(text: str, old: str, every: bool) -> list[tuple[int, int]]:
    """Where `old` is in `text`. Its `\\n` matches any line end."""
    plain = _unix(text)
    starts = [match.start() for match in re.finditer(re.escape(old), plain)]
    if not starts:
        if unicodedata.normalize("NFC", old) in unicodedata.normalize("NFC", plain):
            raise ToolError(
                "old_string differs from the file in how its accents are composed (Unicode NFC or NFD). "
                "Copy it from Read, or choose text without accents."
            )
        if old.strip() and "".join(old.split()) in "".join(plain.split()):
            raise ToolError("old_string differs from the file in its spaces, tabs or empty lines. Read it.")
        raise ToolError("old_string is not in the file. Read it, and copy the text exactly.")
    if not every and plain.find(old, starts[0] + 1) >= 0:
        raise ToolError(
            f"old_string occurs {max(len(starts), 2)} times. Add the lines around it, or set replace_all."
        )
    shortened = [match.start() - index for index, match in enumerate(re.finditer("\r\n", text))]

    def in_text(position: int) -> int:
        return position + bisect_left(shortened, position)

    return [(in_text(start), in_text(start + len(old))) for start in starts]


async def _change(ctx: RunContext[Any], name: str, change: Callable[[str], str], *, whole: bool) -> None:
    seen = ctx.conversation.state(SeenFiles)

    def work() -> None:
        path = locate(ctx.conversation.cwd, name)
        key = ctx.conversation_id, path
        with _changing:
            before = b"" if whole and not path.exists() else _load(path)
            text = _decode(before, name)
            if before and whole and key not in seen:
                raise ToolError(f"{name} already exists. Read it before you replace it.")
            if before and key in seen and seen[key] != hash(before):
                raise ToolError(f"{name} has changed since you read it. Read it again.")
            mark = BOM if text.startswith(BOM) else ""
            after = (mark + change(text.removeprefix(mark))).encode(encoding_of(before))
            _replace(path, after)
            if whole or key in seen:
                seen[key] = hash(after)

    # A thread cannot be stopped, and no file may change after the run has ended.
    await join([task := asyncio.create_task(in_thread(work))])
    task.result()


def _load(path: Path) -> bytes:
    with open_regular(path) as file:
        status = path.stat()
        if status.st_size > MAX_EDITABLE:
            raise ToolError(f"{path} is too large to change: the limit is {MAX_EDITABLE:,} bytes.")
        if not status.st_mode & 0o222 or not os.access(path, os.W_OK):
            raise ToolError(f"{path} is read-only.")
        return file.read()


def _decode(data: bytes, name: str) -> str:
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        raise ToolError(
            f"{name} is not valid {error.encoding.upper()} (at byte {error.start}), so it was left as it is. "
            "If it is in an older encoding such as Windows-1252, convert it first."
        ) from None
    if "\0" in text:
        raise ToolError(f"{name} is a binary file, so it was left as it is.")
    return text


def _replace(path: Path, data: bytes) -> None:
    old = path.stat() if path.exists() else None
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".headrace-{os.urandom(8).hex()}.tmp")
    try:
        with open(
            draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if old else 0o666)
        ) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if old:
            with suppress(PermissionError, AttributeError):  # Only root gives files away; Windows cannot.
                os.chown(draft, old.st_uid, old.st_gid)
            draft.chmod(stat.S_IMODE(old.st_mode))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


WRITE = BuiltinTool(write, "Write", "edit", "file_path")
EDIT = BuiltinTool(edit, "Edit", "edit", "file_path")
