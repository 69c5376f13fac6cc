"""A project's `AGENTS.md`, added to the instructions."""

from __future__ import annotations

import logging
import os
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

from ..core.capability import AbstractCapability
from ..core.conversation import Conversation

MAX_FILE_BYTES = 256 * 1024

_UNREAD = "Tell the user that you have not been given the project's instructions in {name}: {cause}"

logger = logging.getLogger("headrace")


class ProjectInstructions(AbstractCapability[Any]):
    """Reads each `AGENTS.md` from the repository's root down to `cwd` when a conversation opens."""

    reopens_freely = True

    _text: str | None = None

    def for_conversation(
        self, conversation: Conversation
    ) -> AbstractAsyncContextManager[ProjectInstructions]:
        opened, folders = ProjectInstructions(), project_folders(conversation.cwd)
        texts = [
            instructions_in(folder, "AGENTS.md", folders[-1], "../" * depth)
            for depth, folder in reversed(list(enumerate(folders)))
        ]
        opened._text = "\n\n".join(filter(None, texts)) or None
        return nullcontext(opened)

    def get_instructions(self) -> str | None:
        return self._text


def instructions_in(folder: Path, name: str, project: Path, prefix: str = "") -> str | None:
    """What the model is told of that file, whose name it sees after `prefix`."""
    path = None
    try:
        if (path := find_file(folder, name)) and (text := read_markdown(path, project).strip()):
            return f"The project's instructions, from {prefix}{path.name}:\n\n{text}"
    except (OSError, ValueError) as error:
        logger.warning("Skipped %r: %s", str(folder / name), error)
        if path:
            return _UNREAD.format(name=prefix + path.name, cause=error)
    return None


def project_folders(cwd: Path) -> list[Path]:
    """From `cwd` up to the root of its repository. Like git, it trusts none that another user made."""
    folders = [cwd, *cwd.parents]
    for count, folder in enumerate(folders, 1):
        with suppress(OSError):
            return folders[:count] if (folder / ".git").stat().st_uid == cwd.stat().st_uid else [cwd]
    return [cwd]


def find_file(folder: Path, name: str) -> Path | None:
    """The entry of that name in any letter case, as on Windows and macOS. The exact spelling wins."""
    wanted = name.lower()
    found = [entry for entry in os.listdir(folder) if entry.lower() == wanted]
    return folder / (name if name in found else min(found)) if found else None


def read_markdown(path: Path, project: Path | None) -> str:
    """Text that goes to the model unasked, so no link may lead out of `project` or to another kind of file.

    Raises `ValueError` or `OSError` with the cause.
    """
    target = Path(os.path.realpath(path, strict=True))
    if project and not target.is_relative_to(project.resolve()):
        raise ValueError("a link leads outside the project")
    if target.suffix.lower() != ".md" or not target.is_file():
        raise ValueError("it is not a Markdown file, nor a link to one")
    if target != path and _is_secret(target, project or path.parent):
        raise ValueError("a link leads to a secrets file")
    if target.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {MAX_FILE_BYTES // 1024} KiB")
    try:
        text = target.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise ValueError("it has NUL bytes, as when some of it was written as UTF-16. Save it as UTF-8.")
    return text


def _is_secret(path: Path, project: Path) -> bool:
    # Links are rare, and a bare agent has no other use for the tools.
    from ..tools.secrets_files import SecretsFiles

    return path in SecretsFiles(project)
