"""Finds what a command must not read or change. This blocks, so it is for a thread."""

from __future__ import annotations

import os
import re
import stat
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ....exceptions import ToolError
from ....tools.links import NOT_THE_PROJECTS_OWN
from ....tools.secrets_files import SecretsFiles, starts_with_private_key
from ..risks import names_run_by_programs
from .folders import within
from .settings import Limits

MAX_SECONDS = 60
SECONDS_TO_SETTLE = 2  # A file system's clock may be so coarse that it misses a second change.
LEVELS_IN_SOFTWARE = 3

_GITS_BULK = r"\.git/(modules/.+/)?(objects|refs|logs|lfs)$"
_ONLY_SOFTWARE = r"s?bin|lib(32|64|x32|exec)?|share|include"


@dataclass
class Findings:
    hidden: set[str] = field(default_factory=set)
    guarded: set[str] = field(default_factory=set)
    """What a command may neither change nor make."""
    read_only: set[str] = field(default_factory=set)
    """What it may make, but not change."""
    repositories: set[str] = field(default_factory=set)

    def add(self, other: Findings) -> None:
        for name, paths in vars(other).items():
            getattr(self, name).update(paths)


@dataclass
class _Listing:
    changed: int
    findings: Findings | None = None
    folders: list[tuple[str, bool]] = field(default_factory=list)
    """Those to look into, and whether each is guarded."""


class Survey:
    """It lists a folder again only when that has changed."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._secrets = SecretsFiles(limits.cwd)
        self._listings: dict[tuple[str, bool, bool], _Listing] = {}

    def of(self, roots: Iterable[Path], *, system: bool = False) -> Findings:
        """Links are among the findings, and are not followed."""
        found, deadline = Findings(), time.monotonic() + MAX_SECONDS
        for root in map(str, roots):
            folders = [(root, False)]
            for folder, guarded in folders:
                if time.monotonic() > deadline:
                    raise ToolError(
                        f"{root} has too many files for the sandbox to check. Use a smaller folder."
                    )
                try:
                    listing = self._listing(folder, guarded, system)
                except (FileNotFoundError, NotADirectoryError):
                    continue
                except OSError:
                    found.hidden.add(folder)  # The command could make it readable.
                    continue
                if listing.findings:
                    found.add(listing.findings)
                if not system or root == "/etc" or folder.count("/") < LEVELS_IN_SOFTWARE:
                    folders += listing.folders
        return found

    def _listing(self, folder: str, guarded: bool, system: bool) -> _Listing:
        changed, key = os.stat(folder).st_ctime_ns, (folder, guarded, system)  # No program can set this time.
        if (known := self._listings.get(key)) and known.changed == changed:
            return known
        listing, found = _Listing(changed), Findings()
        with os.scandir(folder) as scan:
            entries = list(scan)
        secrets = self._secrets.named_in(Path(folder), [entry.name for entry in entries])
        for entry in entries:
            path, is_folder = entry.path, entry.is_dir(follow_symlinks=False)
            if self._is_hidden(entry, entry.name in secrets, system):
                found.hidden.add(path)
            if system:
                if is_folder and path not in found.hidden and not re.fullmatch(_ONLY_SOFTWARE, entry.name):
                    listing.folders.append((path, False))
                continue
            # All in a guarded folder is covered by it, except what its links lead to.
            if entry.is_symlink() if guarded else self._is_guarded(entry):
                found.guarded.add(path)
            if entry.name == ".git":
                found.repositories.add(path)
            elif entry.name == "site-packages" and not self._limits.allows("Edit", Path(path), ()):
                found.read_only.add(path)  # Python runs any .pth file that is put there.
            skipped = entry.name in NOT_THE_PROJECTS_OWN - {".git"}
            if is_folder and not (skipped or path in found.hidden or re.search(_GITS_BULK, path)):
                listing.folders.append((path, guarded or path in found.guarded))
        listing.findings = found if found != Findings() else None
        if time.time() - changed / 1e9 > SECONDS_TO_SETTLE:
            self._listings[key] = listing
        return listing

    def _is_hidden(self, entry: os.DirEntry[str], has_secret_name: bool, system: bool) -> bool:
        limits, path = self._limits, entry.path
        if limits.denies_reading and limits.denies_reading(path):
            return True
        if entry.is_symlink():
            inside = "/any" * os.path.isdir(path)
            secret = not system and self._secrets.by_name(Path(path + inside))
        elif system and path.startswith("/etc/") and not entry.stat().st_mode & stat.S_IROTH:
            secret = True
        elif entry.is_dir():
            return False
        elif not entry.is_file():
            return True  # A socket or a pipe leads to a process outside.
        elif system:  # Certificates are named like keys, and programs need them.
            secret = has_secret_name and (not path.endswith(".pem") or starts_with_private_key(path))
        else:
            secret = has_secret_name or starts_with_private_key(path)
        return secret and not limits.allows("Read", Path(path), {"secret"})

    def _is_guarded(self, entry: os.DirEntry[str]) -> bool:
        limits, path = self._limits, entry.path
        denied = limits.denies_changing and limits.denies_changing(path)
        if denied and not (limits.denies_reading and limits.denies_reading(path)):
            return True
        names = path.rsplit("/", 2)[-2:]
        run_by_programs = names_run_by_programs("/".join(names))
        if run_by_programs and run_by_programs != names_run_by_programs(names[0]):
            return not limits.allows("Edit", Path(path, "any" * entry.is_dir()), {"run by programs"})
        if entry.name == "HEAD" and ".git" not in Path(path).parts:  # It makes any folder a repository.
            return any(os.path.exists(Path(path).with_name(name)) for name in ("refs", "commondir"))
        return False


def outermost(paths: Iterable[str]) -> list[str]:
    """Without those that lie in another."""
    kept: list[str] = []
    for path in sorted(paths, key=lambda path: path.split("/")):
        if not within(path, kept[-1:]):
            kept.append(path)
    return kept
