"""Which files may hold secrets. The tools and the policy must agree on it."""

from __future__ import annotations

import os
import re
from functools import cached_property
from pathlib import Path

from ..exceptions import ToolError
from .links import links_in
from .paths import open_regular, seen_from

# What editors, backups and file managers add to the name of a copy.
_COPY = r"""(?:
    [~\#\d()\ ._-] | (?<![a-z]) (?:bak|backup|bk|blocked|old|orig|save|copy|te?mp|sw[a-p]|new|prev|txt)
)*+"""
_CODE = r"\.(py[ci]?|[cm]?[jt]sx?|go|rs|rb|java|kt|swift|scala|cs|php|exs?|[ch](pp)?|cc|vue|tf)$"
_NO_SAMPLE = r"(?! (.*[._-])? (example|sample|template|dist) (\.(json|ya?ml|toml))? $)"

_SECRET_NAME = rf"""(?ix) (^|/) [\#.]? (
      \.env {_NO_SAMPLE} ([^a-z/] [^/]*)?
    | [^/]* \.(env|envrc|flaskenv|dev\.vars|pem|key|p8|p12|pfx|ppk|jks|keystore|kdbx|tfstate|tfvars)
      ( {_COPY} | (?!.*({_CODE}|\.(md|html|pub)$)) \. {_NO_SAMPLE} [^/]* )
    | id_(rsa|dsa|ecdsa|ed25519) (?!.*\.pub$) [^/]*
    | ( [._]netrc | \.(npmrc|pypirc|pgpass|my\.cnf|s3cfg|htpasswd|git-credentials|vault-token|[a-z]+_history)
      | credentials | secrets? | kubeconfig | \.(mcp|claude) {_COPY} json
      | [^/]*\.git/ ((modules|worktrees)/.+/)? config (\.worktree)?
      | \.docker/config\.json | \.config/gh/hosts\.yml | \.config/headrace/[^/]+
      ) {_COPY}
    | (?=[^/]* (?<![a-z]) (credentials|secrets?) (?![a-z])) {_NO_SAMPLE}
      [^/]* \.(json|ya?ml|toml|ini|cfg|conf|properties|xml|csv|txt) {_COPY}
) $"""
_SECRET_FOLDER = (
    r"(?i)(^|/)\.(ssh|aws|azure|gnupg|kube|config/gcloud)([._~-][^/]*)?(/|$)|^/proc/\d+/|^/etc/g?shadow"
)
# These are also the names of packages of code, and of folders that a whole project lies in.
_PROJECT_SECRET_FOLDER = rf"(?i)(^|/)\.?(secrets?|credentials)/(?!.*{_CODE})"
_PRIVATE_KEY = rb"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----(\r?\n|\\n)"


def has_secret_name(path: str) -> bool:
    """For a path from the project's folder."""
    return any(re.search(each, path) for each in (_SECRET_NAME, _SECRET_FOLDER, _PROJECT_SECRET_FOLDER))


def starts_with_private_key(path: str | Path) -> bool:
    try:
        with open_regular(Path(path)) as file:
            return re.search(_PRIVATE_KEY, file.read(1024)) is not None
    except (OSError, ToolError):
        return False


class SecretsFiles:
    """Those of a project as it is now. Make a new one for each call."""

    def __init__(self, cwd: Path) -> None:
        self._cwd = cwd

    def __contains__(self, path: Path) -> bool:
        """By its name, by the name of a link to it, or because it starts with a private key."""
        if self.by_name(path) or any(
            self.by_name(link / path.relative_to(target))
            for link, target in self._links
            if path.is_relative_to(target)
        ):
            return True
        return starts_with_private_key(path)

    def by_name(self, path: Path) -> bool:
        if re.search(_SECRET_FOLDER, path.as_posix()):
            return True
        return has_secret_name(seen_from(self._cwd, path))

    def named_in(self, folder: Path, names: list[str]) -> set[str]:
        """`by_name`, for the entries of one folder."""
        if re.search(_SECRET_FOLDER, f"{folder.as_posix()}/"):
            return set(names)
        way = seen_from(self._cwd, folder)
        return {name for name in names if has_secret_name(f"{way}/{name}")}

    @cached_property
    def _links(self) -> list[tuple[Path, Path]]:
        """Each link with the name of a secret, and where it leads."""
        return [
            (Path(link), Path(os.path.realpath(link))) for link in links_in(str(self._cwd), _is_secret_link)
        ]


def _is_secret_link(path: str) -> bool:
    return has_secret_name("/".join(Path(path).parts[-2:]))
