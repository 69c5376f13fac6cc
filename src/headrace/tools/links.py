"""Finds a project's symbolic links, quickly enough to be asked on every call of a tool."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import TypeAlias

NOT_THE_PROJECTS_OWN = {".git", "node_modules", "site-packages", "__pycache__"}

TOP_FOLDERS = 2000
"""So many are looked at on every call. A search of more than that is reused for a while."""

Wanted: TypeAlias = Callable[[str], bool]
_Scan: TypeAlias = tuple[list[str], list[str]]


def links_in(project: str, wanted: Wanted) -> set[str]:
    found, is_whole = _walk(project, lambda it: _scan_as_of(it, wanted, os.stat(it).st_mtime_ns), TOP_FOLDERS)
    return found if is_whole else found | _WholeSearch(project, wanted).links()


@lru_cache(256)
class _WholeSearch:
    """It takes at most a hundredth of the program's time, however large the project is."""

    def __init__(self, project: str, wanted: Wanted) -> None:
        self._project, self._wanted = project, wanted
        self._found, self._good_until = set[str](), 0.0

    def links(self) -> set[str]:
        if (start := time.monotonic()) > self._good_until:
            self._found, _ = _walk(self._project, lambda folder: _scan(folder, self._wanted))
            self._good_until = start + 100 * (time.monotonic() - start)
        return self._found


def _walk(top: str, scan: Callable[[str], _Scan], limit: int | None = None) -> tuple[set[str], bool]:
    """From the top down. It also says whether it reached every folder."""
    folders, found = [top], set[str]()
    for count, folder in enumerate(folders):
        if count == limit:
            return found, False
        with suppress(OSError):
            inner, links = scan(folder)
            folders += inner
            found.update(links)
    return found, True


def _scan(folder: str, wanted: Wanted) -> _Scan:
    """The folders in it, and the links."""
    with os.scandir(folder) as scan:
        entries = [
            it for it in scan if it.name not in NOT_THE_PROJECTS_OWN and it.path not in ("/proc", "/sys")
        ]
    return (
        [each.path for each in entries if each.is_dir(follow_symlinks=False)],
        [each.path for each in entries if each.is_symlink() and wanted(each.path)],
    )


@lru_cache(4 * TOP_FOLDERS)
def _scan_as_of(folder: str, wanted: Wanted, changed: int) -> _Scan:
    return _scan(folder, wanted)
