"""Write and Edit. A file keeps the form that it was saved in."""

from __future__ import annotations

import hashlib
import os
import re
import unicodedata
from bisect import bisect_left
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

import msgspec

from ..core.context import RunContext
from ..core.journal import FileChanged
from ..core.tasks import in_thread, to_the_end
from ..core.tool import ToolCall
from ..exceptions import ToolError
from ..messages import FileChange, ModelResponse
from ..messages.record import well_formed
from .builtin import BuiltinTool, call_error
from .cutting import Cutter
from .diffs import unified_diff
from .line_ends import commonest_end, count_lines, with_ends_of, with_lf
from .paths import locate, resolve, seen_from
from .read import MAX_EDITABLE, READ, encoding_of
from .replacing import changing, load, replace_file
from .seen import SeenFile, recall, remember
from .undo import change_of

BOM = "\ufeff"


async def write(ctx: RunContext[Any], file_path: str, content: str) -> str:
    """Create a file, or replace one that you have read."""
    return await _carry_out(ctx, _Write(file_path, content))


async def edit(
    ctx: RunContext[Any], file_path: str, old_string: str, new_string: str, replace_all: bool = False
) -> str:
    """Replace text in a file.

    Args:
        old_string: The exact text, without line numbers. It must occur once, unless replace_all is set.
    """
    return await _carry_out(ctx, _Edit(file_path, old_string, new_string, replace_all))


class _Write(msgspec.Struct):
    file_path: str
    content: str

    def apply(self, text: str) -> tuple[str, str]:
        """The new text, and what the model is told."""
        written = self.content if "\r" in self.content else with_ends_of(text, self.content, "\n")
        kept = r", and kept its line ends. For LF, Edit \r\n or \r to \n with replace_all"
        return written, f"Wrote {self.file_path}{'' if written == self.content else kept}."


class _Edit(msgspec.Struct):
    file_path: str
    old_string: str
    new_string: str
    replace_all: bool = False

    def apply(self, text: str) -> tuple[str, str]:
        old, new = self.old_string, self.new_string
        if not old or old == new:
            raise ToolError("old_string must not be empty, and must differ from new_string.")
        spans = _find(text, old, self.replace_all)
        if len(spans) * (len(new) - len(old)) > MAX_EDITABLE:
            raise ToolError(f"That would add more than {MAX_EDITABLE:,} characters to the file.")
        if (old, new) == ("\r", "") and re.search(r"\r[^\r\n]", text):
            raise ToolError(r"Some lines end in \r alone, and would be joined. Edit \r\n, then \r, to \n.")
        usual, literal = commonest_end(text) or "\n", "\r" in old + new
        replacement = cache(lambda found: with_ends_of(found, new, usual))
        pieces: list[str] = []
        position = 0
        for start, end in spans:
            pieces += text[position:start], new if literal else replacement(text[start:end])
            position = end
        places = f" in {len(spans)} places" if len(spans) > 1 else ""
        return "".join(pieces) + text[position:], f"Edited {self.file_path}{places}."


def _find(text: str, old: str, every: bool) -> list[tuple[int, int]]:
    """Where `old` is in `text`. Unless it has a `\\r`, its `\\n` matches any line end."""
    plain = text if "\r" in old else with_lf(text)
    starts = [match.start() for match in re.finditer(re.escape(old), plain)]
    if not starts:
        if unicodedata.normalize("NFC", old) in unicodedata.normalize("NFC", plain):
            raise ToolError(
                "old_string differs from the file in how its accents are composed (Unicode NFC or NFD). "
                "Copy it from Read, or choose text without accents."
            )
        if "\r" in old and with_lf(old) in with_lf(text):
            raise ToolError(r"old_string has a \r where the file has none. Read shows its line ends.")
        if old.strip() and "".join(old.split()) in "".join(plain.split()):
            raise ToolError("old_string differs from the file in its spaces, tabs or empty lines. Read it.")
        raise ToolError("old_string is not in the file. Read it, and copy the text exactly.")
    if not every and plain.find(old, starts[0] + 1) >= 0:
        raise ToolError(
            f"old_string occurs {max(len(starts), 2)} times. Add the lines around it, or set replace_all."
        )
    crlfs = () if "\r" in old else re.finditer("\r\n", text)
    shortened = [match.start() - index for index, match in enumerate(crlfs)]

    def in_text(position: int) -> int:
        return position + bisect_left(shortened, position)

    return [(in_text(start), in_text(start + len(old))) for start in starts]


class Revision:
    """What a call would make of a file as it is now. It reads the disk, so it is made in a thread."""

    def __init__(self, ctx: RunContext[Any], request: _Write | _Edit) -> None:
        cwd, name = ctx.conversation.cwd, request.file_path
        self.whole = isinstance(request, _Write)
        self.path = path = locate(cwd, name)
        self.seen = seen = recall(ctx.conversation, path)
        self.missing = sum(not each.exists() for each in (path, *path.parents))
        """How many of the file and its folders do not exist yet."""
        self.before = before = b"" if self.whole and self.missing else load(path)
        text, digest = _decode(before, name), SeenFile.of(before).digest
        if before and seen and seen.digest != digest:
            raise ToolError(f"{name} has changed since you read it. Read it again.")
        if before and self.whole:
            just_read = any(resolve(cwd / each) == str(path) for each in _read_in_this_turn(ctx))
            _check_seen(name, seen, just_read)
        mark = BOM if text.startswith(BOM) else ""
        self.old_text = text.removeprefix(mark)
        text, self.report = request.apply(self.old_text)
        self.text = text.removeprefix(mark)
        self.after = (mark + self.text).encode(encoding_of(before))
        self.basis = _fingerprint([os.fsencode(path), not self.missing, digest])
        """It tells the file that this was made from."""

    def change(self, cwd: Path, cutter: Cutter | None = None) -> FileChange | None:
        """None if it is too large to show."""
        name = seen_from(cwd, self.path) if self.path.is_relative_to(cwd) else str(self.path)
        diff = unified_diff(name, None if self.missing else self.old_text, self.text, cutter)
        if diff is None:
            return None
        return FileChange(
            well_formed(str(self.path)),
            "create" if self.missing else "replace" if self.whole else "edit",
            diff,
        )


async def propose(ctx: RunContext[Any], call: ToolCall) -> Revision:
    """For a call that someone is asked about. If they approve, it changes the file as it is now, or none."""
    arguments = call.take_arguments()
    request = _Write(**arguments) if call.tool is WRITE else _Edit(**arguments)
    basis = None
    try:
        draft = await in_thread(Revision, ctx, request)
        basis = draft.basis
    except OSError as error:
        raise call_error(ctx, error, request.file_path) from None
    finally:
        # It is kept with the session, since another process may be the one that gets the answer.
        ctx.conversation.note(_proposal_key(ctx), {_fingerprint(request): basis})
    return draft


def _proposal_key(ctx: RunContext[Any]) -> str:
    """An agent changes one file at a time."""
    return f"proposed {ctx.conversation.journal.agent_id}"


def _fingerprint(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()


async def _carry_out(ctx: RunContext[Any], request: _Write | _Edit) -> str:
    proposed = ctx.conversation.journal.notes.get(_proposal_key(ctx), {}) if ctx.tool_call_approved else {}

    def work() -> tuple[Revision, FileChanged, SeenFile]:
        with changing:
            draft = Revision(ctx, request)
            if proposed and proposed.get(_fingerprint(request), draft.basis) != draft.basis:
                raise ToolError(
                    f"{request.file_path} changed while this call waited for approval, so it was left as it "
                    "is. Read it again."
                )
            replace_file(draft.path, draft.after)
        # An edit moves the lines, so those that were seen can no longer be told from the others.
        unseen = count_lines(draft.text) if not draft.whole and draft.seen and draft.seen.unseen else 0
        before = None if draft.missing else draft.before
        changed = change_of(draft.path, before, draft.after, max(draft.missing - 1, 0))
        return draft, changed, SeenFile.of(draft.after, unseen)

    async def work_and_record() -> str:
        draft, changed, now_seen = await in_thread(work)
        ctx.conversation.add(changed)
        if draft.whole or draft.seen:
            remember(ctx.conversation, draft.path, now_seen)
        return draft.report

    # A thread cannot be stopped, and no file may change after the run has ended.
    return await to_the_end(work_and_record())


def _read_in_this_turn(ctx: RunContext[Any]) -> list[str]:
    """The paths of the Reads before this call. The model made it without having seen their results."""
    calls = next((m.tool_calls for m in reversed(ctx.messages) if isinstance(m, ModelResponse)), ())
    earlier = takewhile(lambda call: call.tool_call_id != ctx.tool_call_id, calls)
    paths = (READ.subject(call.args_as_dict()) for call in earlier if call.tool_name == READ.name)
    return [os.path.expanduser(path) for path in paths if "\0" not in path]


def _check_seen(name: str, seen: SeenFile | None, just_read: bool) -> None:
    if not seen:
        raise ToolError(f"{name} already exists. Read it before you replace it.")
    if seen.unseen:
        lines = ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in seen.unseen[:10])
        raise ToolError(
            f"You have not seen all of {name}, so it was left as it is. Use Edit, or first Read "
            f"these lines: {lines}. A line that Read has to cut can only be changed with Edit."
        )
    if just_read:
        raise ToolError(f"You wrote this before you saw what Read gave for {name}. Look, then Write again.")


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


WRITE = BuiltinTool(write, "Write", "edit", "file_path")
EDIT = BuiltinTool(edit, "Edit", "edit", "file_path")
