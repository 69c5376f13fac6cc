"""A project's `AGENTS.md`, added to the instructions."""

from __future__ import annotations

import logging
import os
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import Any

from ..core.capability import AbstractCapability
from ..core.conversation import Conversation

MAX_FILE_BYTES = 256 * 1024

logger = logging.getLogger("headrace")


class ProjectInstructions(AbstractCapability[Any]):
    """Reads `AGENTS.md` in `cwd` when a conversation opens."""

    _text: str | None = None

    def for_conversation(
        self, conversation: Conversation
    ) -> AbstractAsyncContextManager[ProjectInstructions]:
        opened = ProjectInstructions()
        try:
            path = find_file(conversation.cwd, "AGENTS.md")
            if path and (text := read_markdown(path, conversation.cwd).strip()):
                opened._text = f"The project's instructions, from {path.name}:\n\n{text}"
        except (OSError, ValueError) as error:
            logger.warning("Skipped %r: %s", str(conversation.cwd / "AGENTS.md"), error)
        return nullcontext(opened)

    def get_instructions(self) -> str | None:
        return self._text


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
    if target != path and _is_secret(target):
        raise ValueError("a link leads to a secrets file")
    if target.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {MAX_FILE_BYTES // 1024} KiB")
    try:
        return target.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from None


def _is_secret(path: Path) -> bool:
    from ..tools.paths import is_secret  # Links are rare, and a bare agent has no other use for the tools.

    return is_secret(path)
