"""The built-in tools, and what you need to define your own."""

from __future__ import annotations

from collections.abc import Sequence

from ..core.tool import Tool
from ..exceptions import ToolError, UserError
from .bash import BASH, TASK_OUTPUT, TASK_STOP, BackgroundTasks
from .edit import EDIT, WRITE
from .read import READ
from .search import GLOB, GREP

__all__ = ["BackgroundTasks", "Tool", "ToolError", "builtin_tools"]

BUILTINS = {tool.name: tool for tool in (READ, WRITE, EDIT, GLOB, GREP, BASH, TASK_OUTPUT, TASK_STOP)}
COME_WITH_BASH = (TASK_OUTPUT.name, TASK_STOP.name)


def builtin_tools(names: Sequence[str] | None = None) -> list[Tool]:
    """All the built-in tools, or the named ones. TaskOutput and TaskStop come along with Bash."""
    wanted = list(BUILTINS if names is None else names)
    if unknown := [name for name in wanted if name not in BUILTINS]:
        raise UserError(f"No built-in tool is named {unknown[0]!r}. There are: {', '.join(BUILTINS)}.")
    if BASH.name in wanted:
        wanted += COME_WITH_BASH
    return [BUILTINS[name] for name in dict.fromkeys(wanted)]
