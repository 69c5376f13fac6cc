"""Glob and Grep."""

from __future__ import annotations

import heapq
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

from ..core.context import RunContext
from ..exceptions import ToolError
from .builtin import MAX_RESULT, BuiltinTool, FileGuard, argument
from .globs import alternatives, compile_glob, split_glob
from .paths import is_secret, locate, open_regular
from .ripgrep import Ripgrep

MAX_PATHS = 200
MAX_MATCHES = 200
MAX_COLUMNS = 500
FILES_PER_RUN = 100


async def glob(ctx: RunContext[Any], pattern: str, path: str | None = None) -> str:
    """List files by name. "*" gives the top level, "**/*.py" Python files at any depth.

    Args:
        path: The folder to look in. By default, the project.
    """
    base, rest = _glob_base(pattern, path or "")
    rest = rest or "*"
    matches = _matcher(rest)
    last = rest.rpartition("/")[2]
    wants_folders = "." not in last[1:] and not rest.endswith(("**", "**/*"))

    def work(ripgrep: Ripgrep) -> str:
        folder = locate(ctx.conversation.cwd, base)
        if not folder.is_dir():
            raise ToolError(f"There is no folder {base}.")
        options = ["--files", "--null"]
        if not wants_folders:
            options += _name_filter(rest)
            options += [] if "**" in rest else [f"--max-depth={rest.count('/') + 1}"]
        found: list[str] = []
        parents: set[str] = set()
        for batch in ripgrep.walk(folder, options, "\0"):
            found += filter(matches, batch)
            if wants_folders:
                parents.update(name.rpartition("/")[0] for name in batch)
        found += (name + "/" for name in _with_ancestors(parents) if matches(name))
        if hidden := _hidden(ctx, "Glob"):
            found = [name for name in found if not hidden(f"{folder.as_posix()}/{name.rstrip('/')}")]
        if not found:
            return "No files match." + ("" if "**" in rest else f' For any depth, use "**/{rest}".')
        nearest = heapq.nsmallest(MAX_PATHS, found, key=lambda name: (name.count("/", 0, -1), name))
        prefix = _prefix(folder, ctx.conversation.cwd)
        lines = [prefix + name for name in sorted(nearest)]
        if len(found) > MAX_PATHS:
            lines.append(f"[{len(found) - MAX_PATHS} more. Narrow the pattern or the path to see them.]")
        return "\n".join(lines)

    return await Ripgrep.search(work)


async def grep(
    ctx: RunContext[Any],
    pattern: str,
    path: str | None = None,
    glob: str | None = None,
    type: str | None = None,
    output_mode: Literal["content", "files_with_matches", "count"] = "content",
    ignore_case: bool = False,
    line_numbers: bool = True,
    after: int | None = None,
    before: int | None = None,
    context: int | None = None,
    head_limit: int | None = None,
    offset: int | None = None,
    multiline: bool = False,
) -> str:
    """Search inside files with a regular expression. The options are ripgrep's.

    Args:
        path: A file or folder. By default, the project.
        glob: Only files like this, such as "*.py".
    """
    if min(number or 0 for number in (after, before, context, head_limit, offset)) < 0:
        raise ToolError("-A, -B, -C, head_limit and offset cannot be negative.")
    query = [f"--regexp={pattern}", "--crlf", "--with-filename"]
    query += ["--ignore-case"] * ignore_case + ["--multiline", "--multiline-dotall"] * multiline
    layout = [f"--max-columns={MAX_COLUMNS}", "--max-columns-preview", "--threads=1"]
    layout += [f"-A{after or context or 0}", f"-B{before or context or 0}"] + ["-n"] * line_numbers
    cwd = ctx.conversation.cwd

    def files(ripgrep: Ripgrep) -> Iterator[str]:
        target = locate(cwd, path or "")
        if target.is_dir():
            prefix, hidden = _prefix(target, cwd), _hidden(ctx, "Grep")
            for name in _matching_files(ripgrep, target, prefix, query, glob, type):
                ripgrep.check()
                if not is_secret(file := target / name) and not (hidden and hidden(file.as_posix())):
                    yield prefix + name
        else:
            open_regular(target).close()
            name = _prefix(target.parent, cwd) + target.name
            yield from chain.from_iterable(ripgrep.run(cwd, [*query, "-l0", "--", _operand(name)], "\0"))

    def lines(ripgrep: Ripgrep) -> Iterator[str]:
        # Files are picked first, so that the order is stable and nothing of a secret one is ever read out.
        names = files(ripgrep)
        if output_mode == "files_with_matches":
            yield from names
        options = [*query, *layout, *["--count"] * (output_mode == "count"), "--"]
        while some := list(islice(names, FILES_PER_RUN)):
            yield from chain.from_iterable(ripgrep.run(cwd, [*options, *map(_operand, some)], "\n"))

    return await Ripgrep.search(lambda ripgrep: _page(lines(ripgrep), offset or 0, head_limit or MAX_MATCHES))


def _matching_files(
    ripgrep: Ripgrep, folder: Path, prefix: str, query: list[str], glob: str | None, type: str | None
) -> list[str]:
    options = [*query, "--files-with-matches", "--null"]
    if type:
        options.append(f"--type={type}")
    wanted = (glob or "**").removeprefix("!").removeprefix("./")
    negated = bool(glob and glob.startswith("!"))
    matches = _matcher(wanted if "/" in wanted else f"**/{wanted}")
    if not type and not negated:
        options += _name_filter(wanted)
    names: Iterable[str] = chain.from_iterable(ripgrep.walk(folder, options, "\0"))
    if glob:
        names = (name for name in names if bool(matches(name) or matches(prefix + name)) != negated)
    return sorted(names)


def _page(lines: Iterator[str], skip: int, count: int) -> str:
    shown: list[str] = []
    size = 0
    for number, line in enumerate(lines):
        if number < skip:
            continue
        size += len(line)
        if len(shown) == count or size > MAX_RESULT:
            shown.append(f"[There is more. Narrow the search, or go on with offset={number}.]")
            break
        shown.append(line.removesuffix("\r"))
    return "\n".join(shown) or "No matches. A search of a folder skips ignored, binary and secrets files."


def _glob_base(pattern: str, path: str) -> tuple[str, str]:
    folders, rest = split_glob(pattern.rstrip("/") or pattern)
    return os.path.join(path, folders), rest


def _matcher(pattern: str) -> Callable[[str], object]:
    try:
        return compile_glob(pattern).fullmatch
    except ValueError as error:
        raise ToolError(f"The glob pattern cannot be used: {error}.") from None


def _name_filter(pattern: str) -> list[str]:
    """Lets ripgrep skip most files. Its `--glob` would not do: that overrides .gitignore."""
    names = [each.rpartition("/")[2] for each in alternatives(pattern)]
    if not all(re.fullmatch(r"\*?[\w.-]+\*?", name, re.ASCII) for name in names):
        return []
    return [*(f"--type-add=wanted:{name}" for name in names), "--type=wanted"]


def _with_ancestors(folders: set[str]) -> set[str]:
    known: set[str] = set()
    for folder in folders:
        while folder and folder not in known:
            known.add(folder)
            folder = folder.rpartition("/")[0]
    return known


def _prefix(folder: Path, cwd: Path) -> str:
    """What goes before a name in `folder` to make the shortest path that the tools take."""
    if folder == cwd:
        return ""
    return (folder.relative_to(cwd) if folder.is_relative_to(cwd) else folder).as_posix().rstrip("/") + "/"


def _operand(name: str) -> str:
    return "./-" if name == "-" else name  # Which would mean standard input.


def _hidden(ctx: RunContext[Any], tool_name: str) -> Callable[[str], bool] | None:
    guards = [guard for guard in ctx.run.tool_guards if isinstance(guard, FileGuard)]
    tests = [test for guard in guards if (test := guard.hidden_files(tool_name, ctx.conversation.cwd))]
    return (lambda path: any(test(path) for test in tests)) if tests else None


class _GlobTool(BuiltinTool):
    def subject(self, args: Mapping[str, Any]) -> str:
        """The pattern, too, can lead out of the project."""
        return _glob_base(argument(args, "pattern"), super().subject(args))[0]


GLOB = _GlobTool(glob, "Glob", "list", "path")
GREP = BuiltinTool(
    grep,
    "Grep",
    "read",
    "path",
    rename={"ignore_case": "-i", "line_numbers": "-n", "after": "-A", "before": "-B", "context": "-C"},
)
