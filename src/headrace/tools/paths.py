"""Where a path leads, and whether it holds secrets. The tools and the policy must agree on both."""

from __future__ import annotations

import os
import re
import stat
from pathlib import Path
from typing import BinaryIO

from ..exceptions import ToolError

MAX_PATH = 4096

_SECRET_NAME = r"""(?ix) (^|/) (
      \.(ssh|aws|azure|gnupg|kube) (/|$)
    | ( \.env ([._-] (?!(.*\.)?(example|sample|template|dist)$) [^/]*)?
      | [^/]* \.(env|pem|key|p8|p12|pfx|ppk|jks|keystore|kdbx|tfstate|tfvars)
      | id_(rsa|dsa|ecdsa|ed25519) (?!.*\.pub$) [^/]*
      | [._]netrc | \.(envrc|npmrc|pypirc|pgpass|htpasswd|git-credentials|dev\.vars)
      | \.?(credentials|secrets?) (\.(json|ya?ml|toml|ini))?
      | \.git/config | \.docker/config\.json
      ) $
)"""
_PRIVATE_KEY = rb"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----(\r?\n|\\n)"


def as_written(cwd: Path, path: str) -> Path:
    """The absolute path, with its links still in it."""
    if "\0" in path or len(path) > MAX_PATH:
        raise ToolError(f"A path has at most {MAX_PATH} characters, and no NUL.")
    return cwd / os.path.expanduser(path)


def locate(cwd: Path, path: str) -> Path:
    """The absolute path, with no link or `..` left in it."""
    real = os.path.realpath(as_written(cwd, path))
    if os.path.realpath(real) != real:  # It gives up at a loop, and leaves later links unresolved.
        raise ToolError(f"The path goes through a loop of links: {path}")
    return Path(real)


def open_regular(path: Path) -> BinaryIO:
    """Opening a FIFO would wait for ever, and a device may never end."""
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        raise ToolError(f"{path} is a folder. Glob lists what is in it.")
    if not stat.S_ISREG(mode):
        raise ToolError(f"{path} is a device, pipe or socket, not a regular file.")
    return path.open("rb")


def find_program(name: str, project: Path) -> str | None:
    """On the PATH, but never in the project, whose files must not start by themselves."""
    for folder in filter(os.path.isabs, os.get_exec_path()):
        program = os.path.join(folder, name)
        if os.access(program, os.X_OK) and not Path(os.path.realpath(folder)).is_relative_to(project):
            return program
    return None


def has_secret_name(path: str) -> bool:
    return re.search(_SECRET_NAME, path) is not None


def is_secret(path: Path) -> bool:
    """By its name, or because it starts with a private key."""
    if has_secret_name(path.as_posix()):
        return True
    try:
        with open_regular(path) as file:
            return re.search(_PRIVATE_KEY, file.read(1024)) is not None
    except (OSError, ToolError):
        return False
