"""Glob and Grep."""

from __future__ import annotations

import heapq
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from ..core.context import RunContext
from ..exceptions import ToolError
from .builtin import MAX_RESULT, BuiltinTool, FileGuard, argument
from .globs import compile_glob, split_glob
from .matching import Pattern, TooLarge, searchable_text
from .paths import is_secret, locate, open_regular
from .walk import Search

MAX_PATHS = 200
MAX_MATCHES = 200
MAX_COLUMNS = 500

# Any other `type` is taken for an extension.
_TYPES = {
    "c": "c,h",
    "cpp": "cpp,cc,cxx,hpp,hh,h",
    "csharp": "cs",
    "js": "js,jsx,mjs,cjs,vue",
    "kotlin": "kt,kts",
    "markdown": "md,mdx",
    "py": "py,pyi",
    "python": "py,pyi",
    "ruby": "rb",
    "rust": "rs",
    "sh": "sh,bash,zsh",
    "ts": "ts,tsx,mts,cts",
    "yaml": "yaml,yml",
}


async def glob(ctx: RunContext[Any], pattern: str, path: str | None = None) -> str:
    """List files by name. "*" gives the top level, "**/*" every file, "**/*.py" Python files.

    Args:
        path: The folder to look in. By default, the project.
    """
    base, rest = _glob_base(pattern, path or "")
    rest = rest or "*"
    matches = _matcher(rest)

    def work(search: Search) -> str:
        folder = locate(ctx.conversation.cwd, base)
        if not folder.is_dir():
            raise ToolError(f"There is no folder {base}.")
        # At any depth, only a plain name such as `**/tests` is taken to mean folders too.
        if "**" in rest and {"*", "."} & set(rest.rpartition("/")[2]):
            found = list(filter(matches, search.files(folder)))
        else:
            entries = search.entries(folder, None if "**" in rest else rest.count("/") + 1)
            found = [name for name in entries if matches(name.rstrip("/"))]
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

    return await Search(ctx.conversation.cwd).run(work)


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
    """Search inside files with a regular expression. The options are as in grep.

    Args:
        path: A file or folder. By default, the project.
        glob: Only files like this, such as "*.py".
    """
    if min(number or 0 for number in (after, before, context, head_limit, offset)) < 0:
        raise ToolError("-A, -B, -C, head_limit and offset cannot be negative.")
    cwd = ctx.conversation.cwd

    def texts(search: Search, wanted: Pattern) -> Iterator[tuple[str, list[str]]]:
        target = locate(cwd, path or "")
        if not target.is_dir():
            open_regular(target).close()
            if (text := searchable_text(target)) is None:
                raise ToolError(f"{path} is a binary file.")
            yield _prefix(target.parent, cwd) + target.name, wanted.split(text)
            return
        prefix, hidden, folder = _prefix(target, cwd), _hidden(ctx, "Grep"), target.as_posix().rstrip("/")
        chosen = _chooser(glob, type, prefix)
        for name in sorted(filter(chosen, search.files(target, wanted.for_ripgrep))):
            search.check()
            file = f"{folder}/{name}"
            try:
                lines = wanted.split(searchable_text(file) or "")
            except TooLarge:
                lines = None
            except OSError:
                continue
            if lines == [] or is_secret(Path(file)) or (hidden and hidden(file)):
                continue
            if lines:
                yield prefix + name, lines
            else:
                too_large.append(prefix + name)

    def output(search: Search) -> Iterator[str]:
        wanted = Pattern(pattern, ignore_case, multiline, search.check)
        for name, lines in texts(search, wanted):
            hits = wanted.matches(lines)
            if output_mode == "content":
                around = before or context or 0, after or context or 0
                yield from _excerpts(name, lines, hits, *around, line_numbers)
            elif output_mode == "count":
                if count := sum(1 for _ in hits):
                    yield f"{name}:{count}"
            elif next(hits, None) is not None:
                yield name

    too_large: list[str] = []
    page = await Search(cwd).run(lambda search: _page(output(search), offset or 0, head_limit or MAX_MATCHES))
    return page + (f"\n[Too large to search here, so use Bash: {too_large[:10]}]" if too_large else "")


def _chooser(glob: str | None, type: str | None, prefix: str) -> Callable[[str], bool]:
    endings = tuple(f".{each}" for each in _TYPES.get(type, type).split(",")) if type else ""
    if not glob:
        return lambda name: name.endswith(endings)
    wanted = glob.removeprefix("!").removeprefix("./")
    matches = _matcher(wanted if "/" in wanted else f"**/{wanted}")
    negated = glob.startswith("!")
    return lambda name: name.endswith(endings) and bool(matches(name) or matches(prefix + name)) != negated


def _excerpts(
    name: str, lines: list[str], hits: Iterator[int], before: int, after: int, numbered: bool
) -> Iterator[str]:
    """As grep prints them: `:` marks a match, `-` a line beside one, and `--` a gap."""

    def shown(index: int, mark: str) -> str:
        line = lines[index]
        text = line if len(line) <= MAX_COLUMNS else line[:MAX_COLUMNS] + " [cut]"
        return f"{name}{mark}{index + 1}{mark}{text}" if numbered else f"{name}{mark}{text}"

    done = trail_end = 0
    for hit in hits:
        trail = range(done, min(trail_end, hit))
        lead = range(max(trail.stop, done, hit - before), hit)
        yield from (shown(index, "-") for index in trail)
        if done and (before or after) and lead.start > trail.stop:
            yield "--"
        yield from (shown(index, "-") for index in lead)
        yield shown(hit, ":")
        done, trail_end = hit + 1, hit + 1 + after
    yield from (shown(index, "-") for index in range(done, min(trail_end, len(lines))))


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
        shown.append(line)
    return "\n".join(shown) or "No matches. A search of a folder skips ignored, binary and secrets files."


def _glob_base(pattern: str, path: str) -> tuple[str, str]:
    folders, rest = split_glob(pattern.rstrip("/") or pattern)
    return os.path.join(path, folders), rest


def _matcher(pattern: str) -> Callable[[str], object]:
    try:
        return compile_glob(pattern).fullmatch
    except ValueError as error:
        raise ToolError(f"The glob pattern cannot be used: {error}.") from None


def _prefix(folder: Path, cwd: Path) -> str:
    """What goes before a name in `folder` to make the shortest path that the tools take."""
    if folder == cwd:
        return ""
    return (folder.relative_to(cwd) if folder.is_relative_to(cwd) else folder).as_posix().rstrip("/") + "/"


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
