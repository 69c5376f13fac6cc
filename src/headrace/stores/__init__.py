"""Where sessions are kept."""

from __future__ import annotations

import os
from pathlib import Path
from weakref import WeakValueDictionary

from ..core.store import Entry, SessionInfo, Store
from ..exceptions import UserError
from .memory import MemoryStore
from .sqlite import SQLiteStore

__all__ = ["Entry", "MemoryStore", "SQLiteStore", "SessionInfo", "Store", "home_folder", "open_store"]

# Sessions that use one file share its thread and its connection. A forked process starts afresh.
_in_use: WeakValueDictionary[tuple[int, Path], SQLiteStore] = WeakValueDictionary()


def home_folder() -> Path:
    if home := os.environ.get("HEADRACE_HOME"):
        return Path(home).expanduser()
    import platformdirs

    return platformdirs.user_data_path("headrace", appauthor=False)


def open_store(store: Store | str | os.PathLike[str] | None = None) -> Store:
    """The store that the `store` option names."""
    if isinstance(store, Store):
        return store
    if store in ("memory", ":memory:"):
        return MemoryStore()
    location = os.fspath(store or home_folder() / "sessions.db").removeprefix("sqlite:///")
    if location.lower().startswith(("redis://", "rediss://")):
        from .redis import RedisStore

        return RedisStore(location)
    if "://" in location:
        scheme = location.partition("://")[0]
        raise UserError(
            f"Unknown store {scheme}://. Give 'memory', the path of a SQLite file or a redis:// URL."
        )
    path = Path(location).expanduser().resolve()
    return _in_use.get(key := (os.getpid(), path)) or _in_use.setdefault(key, SQLiteStore(path))
