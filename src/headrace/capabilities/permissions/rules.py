"""A list of rules such as `Read`, `mcp__server`, `Bash(git log *)` and `Edit(docs/**)`."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase
from itertools import dropwhile
from pathlib import Path

from ...exceptions import UserError, loosely, suggestion
from ...tools.globs import compile_glob, escape_glob, split_glob
from ...tools.paths import composed, resolve, seen_from
from ...tools.secrets_files import has_secret_name
from .arguments import Arguments
from .risks import Risk, Risks, names_run_by_programs
from .shell import UNKNOWN, Unreadable, Words, like, plain_commands, possible_commands, program_of

MAX_QUOTED_SCRIPT = 1000

UNSANDBOXED = "Unsandboxed"
"""The name in rules for Bash, where it runs outside a sandbox."""

# The tools whose scoped rules apply to each tool. An edit can reveal what a file holds.
_ALLOWED_BY = {
    "Read": ("Read",),
    "Glob": ("Read", "Glob"),
    "Grep": ("Read", "Grep"),
    "Write": ("Edit", "Write"),
    "Edit": ("Edit", "Write"),
}
_DENIED_BY = _ALLOWED_BY | dict.fromkeys(("Write", "Edit"), ("Read", "Edit", "Write"))


def _line(words: Words) -> str:
    """A space inside a word must not pass for one between two words."""
    return " ".join(word.replace(" ", "\1") for word in words)


class CommandRule:
    def __init__(self, name: str, text: str) -> None:
        self.name = name
        self.text = text
        words = shlex.split(text.removesuffix(":*"))
        self._command = list(dropwhile(re.compile(r"\w+=").match, words))
        if not self._command:
            raise ValueError("it names no command")
        line = _line(words)
        self.words = [*words, "*"] if text.endswith(":*") else words
        if text.endswith(":*"):
            self._patterns = [line, f"{line} *", f"{line}:*"]
        else:
            self._patterns = [line, line.removesuffix(" *")]

    def allows(self, words: Words) -> bool:
        line = _line(words)
        return any(like(line, pattern) for pattern in self._patterns)

    def denies(self, words: Words) -> bool:
        """Also with more arguments, with the options in another order, or by the program's full path."""
        name, *wanted = self._command
        program, arguments = program_of(words[0]), words[1:]
        if any(like(" ".join([program, *arguments]), each.replace("\1", " ")) for each in self._patterns):
            return True
        options = [word for word in wanted if word.startswith("-")]
        operands = [word for word in wanted if word != "*" and not word.startswith("-")]
        return (
            like(program, program_of(name))
            and all(_has_option(arguments, option) for option in options)
            and _has_operands(arguments, operands)
        )


def _has_option(arguments: Words, option: str) -> bool:
    if re.fullmatch(r"-[a-zA-Z]+", option):
        letters = "".join(word for word in arguments if re.fullmatch(r"-[a-zA-Z]+", word))
        if set(option) <= set(letters):
            return True
    return any(
        like(word.partition("=")[0], option) or like(word, option) or re.match(r"(-.*)?\0", word)
        for word in arguments
    )


def _has_operands(arguments: Words, wanted: Words) -> bool:
    """In order, with nothing before them but options and what may be their values."""
    previous = ""
    for word in arguments:
        if not wanted or word.startswith(UNKNOWN):
            return True
        if like(word, wanted[0]) or (UNKNOWN in word and like(wanted[0], word.replace(UNKNOWN, "*"))):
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
        self._glob = f"{rest.removesuffix('/**')}{{,/**}}"
        self._allowed, self._denied = compile_glob(self._glob), compile_glob(self._glob, re.IGNORECASE)
        self._path = re.sub(r"\\(.)", r"\1", pattern)

    def allows(self, path: Path, cwd: Path, risks: Collection[Risk]) -> bool:
        # A link that lies in the project must not widen a rule.
        base = resolve(Path(self._base)) if os.path.isabs(self._base) else os.path.abspath(cwd / self._base)
        base_path, path = Path(composed(base)), Path(composed(str(path)))
        if not path.is_relative_to(base_path) or not self._allowed(
            below := path.relative_to(base_path).as_posix()
        ):
            return False
        cwd, own = Path(composed(str(cwd))), composed(self._path.removeprefix(self._base))
        if own.removeprefix("**/") == below:
            return True
        # A sensitive file needs a rule that is about such files, and not one that only passes through some.
        rule = seen_from(cwd, base_path / own)
        if "secret" in risks and not (
            has_secret_name("/".join(rule.split("/")[-own.count("/") - 2 :]))
            or (has_secret_name(rule) and not has_secret_name(below))
        ):
            return False
        names = names_run_by_programs(seen_from(cwd, path))
        return "run by programs" not in risks or bool(names and names <= names_run_by_programs(rule))

    def place(self, cwd: Path) -> Path | None:
        """The path that it names, or else the folder that all its paths are in. None if that is any."""
        path = self._path.removesuffix("/**")
        return None if self._any_depth else Path(resolve(cwd / (self._base if "*" in path else path)))

    def denier(self, cwd: Path) -> Callable[[str], bool]:
        if self._any_depth:
            return self._denied
        folder = cwd / self._base
        bases = {_folded(Path(each).as_posix()) for each in (os.path.abspath(folder), resolve(folder))}
        # The rule may name a link, and what that leads to has another name.
        target = _folded(Path(resolve(cwd / self._path.removesuffix("/**"))).as_posix())

        def denies(path: str) -> bool:
            path = _folded(path)
            return path.startswith(target) or any(
                path.startswith(base) and self._denied(path[len(base) : -1]) for base in bases if base != path
            )

        return denies


def _folded(path: str) -> str:
    """In one spelling, and with one `/` at its end."""
    return composed(path).lower().rstrip("/") + "/"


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
        if scope is None or (name in ("Bash", UNSANDBOXED) and scope == "*"):
            self._names.add(name)
            if "*" in name:
                self._patterns.append(name)
            elif name.startswith("mcp__"):
                self._patterns.append(f"{name}__*")
        elif name in ("Bash", UNSANDBOXED):
            self._commands.append(command := CommandRule(name, scope))
            if "*" in scope and re.search(r"[;&|<>]", re.sub(r"'[^']*'|\"[^\"]*\"", "", command.text)):
                raise ValueError("a rule with * is about one command, so give one for each")
        elif name in _ALLOWED_BY:
            self._paths.append((name, PathRule(scope)))
        else:
            raise ValueError(f"only Bash, {UNSANDBOXED}, {', '.join(_ALLOWED_BY)} take something in brackets")

    def names(self, tool_name: str) -> bool:
        """Whether a rule covers the whole tool."""
        if (known := self._named.get(tool_name)) is None:
            known = tool_name in self._names or any(fnmatchcase(tool_name, each) for each in self._patterns)
            self._named[tool_name] = known
        return known

    def check_names(self, tools: Collection[str]) -> None:
        """A rule that misspells a tool would leave it allowed. A pattern or an MCP tool may be absent."""
        for name in sorted(self._names):
            patterns = name, f"{name}__*"
            if any(fnmatchcase(tool, each) for tool in tools for each in patterns):
                continue
            meant = [t for t in tools if any(fnmatchcase(loosely(t), loosely(each)) for each in patterns)]
            problem = f"The rule {name!r} in disallowed_tools names no tool."
            if meant:
                raise UserError(f"{problem} Did you mean {min(meant)!r}?")
            if not ("*" in name or name.startswith("mcp__")):
                advice = f"To deny a tool that only some runs have, write '{name}*'."
                raise UserError(f"{problem}{suggestion(name, tools)} {advice}")

    def allow_script(self, script: str, risks: Risks, names: Collection[str] = ("Bash",)) -> bool:
        """By the rules with these names."""
        if any(map(self.names, names)):
            return True
        if not (rules := [rule for rule in self._commands if rule.name in names]):
            return False
        if not (commands := plain_commands(script)):
            return any(rule.text == script.strip() for rule in rules)
        if any(rule.text == script.strip() and "*" not in rule.words for rule in rules):
            return True
        arguments = Arguments(risks)
        return all(
            any(rule.allows(words) and arguments.are_covered(words, rule.words) for rule in rules)
            for words in commands
        )

    def refuse_script(self, script: str, names: Collection[str] = ("Bash",)) -> str | None:
        """Why it may not run."""
        if UNSANDBOXED in names and self.names(UNSANDBOXED):
            return "No command may run outside a sandbox."
        if not (rules := [rule for rule in self._commands if rule.name in names]):
            return None
        try:
            for words in possible_commands(script):
                for rule in rules:
                    if rule.text == script.strip() or rule.denies(words):
                        return f"The rule {rule.name}({rule.text}) forbids this command."
        except Unreadable:
            return (
                "Some commands are forbidden, and there is no telling what this one runs. Write it plainly."
            )
        return None

    def allow_path(self, tool_name: str, path: Path, cwd: Path, risks: Collection[Risk]) -> bool:
        rules = (rule for name, rule in self._paths if name in _ALLOWED_BY[tool_name])
        return any(rule.allows(path, cwd, risks) for rule in rules)

    def places(self, cwd: Path) -> list[Path]:
        return [place for _, rule in self._paths if (place := rule.place(cwd))]

    def path_denier(self, tool_name: str, cwd: Path) -> Callable[[str], bool] | None:
        tests = [rule.denier(cwd) for name, rule in self._paths if name in _DENIED_BY[tool_name]]
        return (lambda path: any(test(path) for test in tests)) if tests else None


def rule_for_path(tool_name: str, path: Path, cwd: Path) -> str:
    """The narrowest rule that allows the call."""
    name = f"./{seen_from(cwd, path)}" if path.is_relative_to(cwd) else path.as_posix()
    return f"{_ALLOWED_BY[tool_name][0]}({escape_glob(name)})"


def rule_for_script(name: str, script: str) -> str:
    """The narrowest rule that allows it, or one for each command if it has a `*`. Empty if there is none."""
    if len(script) > MAX_QUOTED_SCRIPT:
        return f"a {name}(...) rule for this command"
    commands = plain_commands(script) if "*" in script else None
    texts = [shlex.join(words) for words in commands] if commands else [script.strip()]
    rules = [f"{name}({text})" for text in dict.fromkeys(texts)]
    try:
        Rules(rules, "")
    except UserError:
        return ""
    return " and ".join(rules)
