"""Puts the files that a session changed back as they were before one of its prompts."""

from __future__ import annotations

from collections.abc import Iterable

from ..core.journal import FileChanged
from ..core.tasks import in_thread, to_the_end
from ..exceptions import UserError
from ..messages import ModelRequest
from ..messages.payloads import SessionFilesRestoredData
from ..messages.record import well_formed
from ..tools.undo import undo
from .ledger import Began, FilesRestored, OfChild, SessionRecord
from .stored import read_records
from .writer import SessionWriter


def changes_since(records: Iterable[SessionRecord], prompt_id: str) -> list[FileChanged]:
    """Those that no earlier undo has covered. A rewind that left the files alone covers none."""
    changes: list[FileChanged] = []
    starts: dict[str | None, int] = {}
    for record in records:
        match record:
            case Began(id):
                starts[id] = len(changes)
            case ModelRequest(parts) if starts:  # One that steered a run.
                for part in parts:
                    starts.setdefault(getattr(part, "id", None), len(changes))
            case (FileChanged() as change) | OfChild(record=FileChanged() as change):
                changes.append(change)
            case FilesRestored(id):
                del changes[starts[id] :]
                starts = {each: min(start, len(changes)) for each, start in starts.items()}
    if prompt_id not in starts:
        raise UserError(f"The session has no prompt {prompt_id[:64]!r}, or began keeping files only later.")
    return changes[starts[prompt_id] :]


async def rewind_files(writer: SessionWriter, prompt_id: str, *, dry_run: bool = False) -> list[str]:
    """The session must have stored all that it has, and no run may be under way."""
    store, session_id = writer.recorder.store, writer.recorder.info.session_id
    changes = changes_since(await read_records(store, session_id), prompt_id)

    async def restore() -> list[str]:
        paths = [well_formed(path) for path in await in_thread(lambda: undo(changes, dry_run=dry_run))]
        if changes and not dry_run:
            writer.enter(FilesRestored(prompt_id, paths))
            writer.add(SessionFilesRestoredData(prompt_id, [writer.mask(path) for path in paths]))
        return paths

    return await to_the_end(restore())
