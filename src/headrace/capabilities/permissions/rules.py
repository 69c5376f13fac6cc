"""A list of rules such as `Read`, `mcp__server`, `Bash(git log *)` and `Edit(docs/**)`."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from itertools import dropwhile
from pathlib import Path

from ...exceptions import UserError
from ...tools.globs import compile_glob, split_glob
from ...tools.paths import has_secret_name
from .shell import UNKNOWN, Unreadable, Words, plain_commands, possible_commands, program_of

# The tools whose scoped rules apply to each tool. An edit can reveal what a file holds.
_ALLOWED_BY = {
    "Read": ("Read",),
    "Glob": ("Read", "Glob"),
    "Grep": ("Read", "Grep"),
    "Write": ("Edit", "Write"),
    "Edit": ("Edit", "Write"),
}
_DENIED_BY = _ALLOWED_BY | dict.fromkeys(("Write", "Edit"), ("Read", "Edit", "Write"))

_STARTS_PROCESSES = r"""(?ix) (^|/) (
      \.(git|hg|githooks|husky|vscode|idea|devcontainer|headrace|claude|github/workflows) (/|$)
    | ( \.(gitconfig|gitmodules|mcp\.json|pre-commit-config\.ya?ml|(bash|zsh)rc|zshenv|(bash_|z)?profile)
      | [^/]*\.pth | (site|user)customize\.py ) $
)"""


def starts_processes(path: str) -> bool:
    """Whether some program runs what this file says without being told to."""
    return re.search(_STARTS_PROCESSES, path) is not None


def _like(text: str, pattern: str) -> bool:
    """Only `*` is special."""
    return fnmatchcase(text, re.sub(r"([\[?])", r"[\1]", pattern))


def _line(words: Words) -> str:
    """A space inside a word must not pass for one between two words."""
    return " ".join(word.replace(" ", "\1") for word in words)


class CommandRule:
    def __init__(self, text: str) -> None:
        self.text = text
        words = shlex.split(text.removesuffix(":*"))
        self._command = list(dropwhile(re.compile(r"\w+=").match, words))
        if not self._command:
            raise ValueError("it names no command")
        line = _line(words)
        if text.endswith(":*"):
            self._patterns = [line, f"{line} *", f"{line}:*"]
        else:
            self._patterns = [line, line.removesuffix(" *")]

    def allows(self, words: Words) -> bool:
        line = _line(words)
        return any(_like(line, pattern) for pattern in self._patterns)

    def denies(self, words: Words) -> bool:
        """Also with more arguments, with the options in another order, or by the program's full path."""
        name, *wanted = self._command
        program, arguments = program_of(words[0]), words[1:]
        if any(_like(" ".join([program, *arguments]), each.replace("\1", " ")) for each in self._patterns):
            return True
        options = [word for word in wanted if word.startswith("-")]
        operands = [word for word in wanted if word != "*" and not word.startswith("-")]
        return (
            _like(program, program_of(name))
            and all(_has_option(arguments, option) for option in options)
            and _has_operands(arguments, operands)
        )


def _has_option(arguments: Words, option: str) -> bool:
    if re.fullmatch(r"-[a-zA-Z]+", option):
        letters = "".join(word for word in arguments if re.fullmatch(r"-[a-zA-Z]+", word))
        if set(option) <= set(letters):
            return True
    return any(
        _like(word.partition("=")[0], option) or _like(word, option) or re.match(r"(-.*)?\0", word)
        for word in arguments
    )


def _has_operands(arguments: Words, wanted: Words) -> bool:
    """In order, with nothing before them but options and what may be their values."""
    previous = ""
    for word in arguments:
        if not wanted or word.startswith(UNKNOWN):
            return True
        if _like(word, wanted[0]) or (UNKNOWN in word and _like(wanted[0], word.replace(UNKNOWN, "*"))):
            wanted = wanted[1:]
        elif not word.startswith("-") and not previous.startswith("-"):
            return False
        previous = word
    return not wanted


class PathRule:
    """Like a line of `.gitignore`, except that a leading `/` is the root. A folder covers what is in it."""

    def __init__(self, text: str) -> None:
        self.text = text
        pattern = os.path.expanduser(text).rstrip("/") or "/**"
        self._any_depth = "/" not in pattern and pattern not in (".", "..")
        if pattern.rpartition("/")[2] in (".", ".."):
            pattern += "/**"
        self._base, rest = split_glob(f"**/{pattern}" if self._any_depth else pattern)
        self._literal = not re.search(r"[*?\[{]", pattern)
        self._glob = f"{rest.removesuffix('/**')}{{,/**}}"
        self._denied = compile_glob(self._glob, re.IGNORECASE).fullmatch

    def allows(self, path: Path, cwd: Path, sensitive: bool) -> bool:
        """A sensitive file is covered only by a rule that is plainly about such files."""
        named = self._literal and path.name == os.path.basename(self.text)
        if sensitive and not (named or has_secret_name(self.text) or starts_processes(self.text)):
            return False
        # A link that lies in the project must not widen a rule.
        base = (
            os.path.realpath(self._base) if os.path.isabs(self._base) else os.path.abspath(cwd / self._base)
        )
        if not path.is_relative_to(base):
            return False
        return compile_glob(self._glob).fullmatch(path.relative_to(base).as_posix()) is not None

    def denier(self, cwd: Path) -> Callable[[str], bool]:
        if self._any_depth:
            return lambda path: bool(self._denied(path))
        folder = cwd / self._base
        bases = {Path(each(folder)).as_posix().rstrip("/").lower() + "/" for each in _SPELLINGS}
        # The rule may name a link, and what that leads to has another name.
        target = Path(os.path.realpath(cwd / os.path.expanduser(self.text.removesuffix("/**")))).as_posix()
        return lambda path: (
            (path + "/").startswith(target + "/")
            or any(path.lower().startswith(base) and self._denied(path[len(base) :]) for base in bases)
        )


_SPELLINGS: tuple[Callable[[Path], str], ...] = (os.path.abspath, os.path.realpath)


class Rules:
    def __init__(self, rules: Iterable[str], option: str) -> None:
        self._names: set[str] = set()
        self._patterns: list[str] = []
        self._commands: list[CommandRule] = []
        self._paths: list[tuple[str, PathRule]] = []
        self._named: dict[str, bool] = {}
        for rule in [rules] if isinstance(rules, str) else rules:
            try:
                self._add(rule)
            except ValueError as error:
                raise UserError(f"The rule {rule!r} in {option} is not valid: {error}.") from None

    def _add(self, rule: object) -> None:
        match = (
            re.fullmatch(r"(?s)([A-Za-z0-9_*-]+)(?:\((.*)\))?", rule.strip())
            if isinstance(rule, str)
            else None
        )
        if not match:
            raise ValueError("write one tool's name, or a rule such as 'Bash(git log *)' or 'Edit(docs/**)'")
        name, scope = match[1], match[2] and match[2].strip()
        if scope == "":
            raise ValueError("its brackets are empty")
        if scope is None or (name, scope) == ("Bash", "*"):
            self._names.add(name)
            if "*" in name:
                self._patterns.append(name)
            elif name.startswith("mcp__"):
                self._patterns.append(f"{name}__*")
        elif name == "Bash":
            self._commands.append(command := CommandRule(scope))
            if "*" in scope and re.search(r"[;&|<>]", re.sub(r"'[^']*'|\"[^\"]*\"", "", command.text)):
                raise ValueError("a rule with * is about one command, so give one for each")
        elif name in _ALLOWED_BY:
            self._paths.append((name, PathRule(scope)))
        else:
            raise ValueError(f"only Bash, {', '.join(_ALLOWED_BY)} take something in brackets")

    def names(self, tool_name: str) -> bool:
        """Whether a rule covers the whole tool."""
        if (known := self._named.get(tool_name)) is None:
            known = tool_name in self._names or any(fnmatchcase(tool_name, each) for each in self._patterns)
            self._named[tool_name] = known
        return known

    def allow_script(self, script: str) -> bool:
        if any(rule.text == script.strip() for rule in self._commands):
            return True
        commands = self._commands and plain_commands(script)
        return bool(commands) and all(
            any(r.allows(words) for r in self._commands) for words in commands or ()
        )

    def refuse_script(self, script: str) -> str | None:
        """Why it may not run."""
        if not self._commands:
            return None
        try:
            for words in possible_commands(script):
                for rule in self._commands:
                    if rule.text == script.strip() or rule.denies(words):
                        return f"The rule Bash({rule.text}) forbids this command."
        except Unreadable:
            return (
                "Some commands are forbidden, and there is no telling what this one runs. Write it plainly."
            )
        return None

    def allow_path(self, tool_name: str, path: Path, cwd: Path, sensitive: bool) -> bool:
        rules = (rule for name, rule in self._paths if name in _ALLOWED_BY[tool_name])
        return any(rule.allows(path, cwd, sensitive) for rule in rules)

    def path_denier(self, tool_name: str, cwd: Path) -> Callable[[str], bool] | None:
        tests = [rule.denier(cwd) for name, rule in self._paths if name in _DENIED_BY[tool_name]]
        return (lambda path: any(test(path) for test in tests)) if tests else None
