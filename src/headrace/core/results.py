"""Makes whatever a tool returns into data and files for the model. The tool has acted, so nothing raises."""

from __future__ import annotations

import base64
import dataclasses
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from itertools import islice
from types import SimpleNamespace
from typing import Any

import msgspec

from ..messages import BinaryContent
from ..messages.parts import MAX_NESTING
from ..messages.record import to_plain

MAX_ITEMS = 1_000_000
"""Of one iterable, which may be endless."""

_ATTACHED = "See the attached file."
_PRIVATE = re.compile(
    r"^_|passw|passphrase|credential|secret(?!ar)|token(_?hash)?$|(api|private|access|encryption|signing)_?key",
    re.I,
)


def split_files(value: Any) -> tuple[Any, tuple[BinaryContent, ...]]:
    """The content of a result, and the files in it. It is the value itself, if `to_plain` can read that."""
    if type(value) is str:
        return value, ()
    with suppress(TypeError, ValueError, RecursionError):
        json.dumps(value, ensure_ascii=False).encode()
        to_plain(value)
        return value, ()
    reading = _Reading()
    if isinstance(value, list) and (files := [each for each in value if isinstance(each, BinaryContent)]):
        rest = [each for each in value if not isinstance(each, BinaryContent)]
        value, reading.files, reading.changed = rest[0] if len(rest) == 1 else rest or _ATTACHED, files, True
    data = reading.read(value)
    return data if reading.changed else value, tuple(reading.files)


class _Reading:
    def __init__(self) -> None:
        self.files: list[BinaryContent] = []
        self.changed = False
        """Whether it met anything that `to_plain` would read otherwise."""
        self._path: list[int] = []
        self._objects: dict[int, object] = {}

    def read(self, value: Any) -> Any:
        if value is None or isinstance(value, str | int | float | Enum):
            return to_plain(value)
        if id(value) in self._path or len(self._path) > MAX_NESTING:
            return self._instead("[Left out: it holds itself, or is nested too deep.]")
        self._path.append(id(value))
        try:
            return self._contents(value)
        except Exception as error:
            return self._instead(_unreadable(value, error))
        finally:
            self._path.pop()

    def _instead(self, data: Any) -> Any:
        self.changed = True
        return data

    def _contents(self, value: Any) -> Any:
        if isinstance(value, dict) and isinstance(value.get("data"), bytes) and "media_type" in value:
            value = BinaryContent(value["data"], value["media_type"])  # As a Pydantic model dumps one.
        if isinstance(value, BinaryContent):
            self.files.append(value)
            return self._instead(f"[Attached file {len(self.files)}]" if self._path[1:] else _ATTACHED)
        if isinstance(value, bytes | bytearray | memoryview):
            try:
                return self._instead(str(value, "utf-8"))
            except UnicodeDecodeError:
                return self._instead({"base64": base64.b64encode(value).decode()})
        if isinstance(value, dict):
            return {self._key(key): self.read(each) for key, each in value.items()}
        if isinstance(value, list | set | frozenset) or type(value) is tuple:
            return [self.read(each) for each in value]
        if type(value).__name__ in ("NaTType", "NAType"):  # A missing value, in pandas.
            return self._instead(None)
        if hasattr(value, "model_dump"):
            with suppress(ValueError):
                return value.model_dump(mode="json", by_alias=True)
            return self._instead(self.read(value.model_dump(by_alias=True)))
        if dataclasses.is_dataclass(value):
            return self.read({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
        if (simpler := self._simpler(value)) is not value:
            return self._instead(self.read(simpler))
        return to_plain(value)

    def _key(self, key: object) -> str:
        with suppress(ValueError, TypeError):
            return str(*to_plain({key: None}))
        return str(self._instead(self.read(key)))

    def _simpler(self, value: Any) -> Any:
        """By the methods that database drivers and array libraries share. None of them is imported."""
        kind: Any = type(value)
        if isinstance(value, msgspec.Struct):
            return msgspec.structs.asdict(value)
        if hasattr(kind, "_fields") or (hasattr(kind, "keys") and kind.__name__ == "Row"):
            return _row(value._fields if hasattr(kind, "_fields") else value.keys(), value)
        if hasattr(kind, "reset_index"):
            return _pandas(value)
        if getattr(getattr(value, "dtype", None), "kind", "") in ("M", "m", "V"):
            return _numpy(value)
        for method in ("to_dicts", "to_pylist", "tolist"):
            if hasattr(kind, method):
                return getattr(value, method)()
        if isinstance(value, Mapping) or (hasattr(kind, "keys") and hasattr(kind, "__getitem__")):
            return {key: value[key] for key in value.keys()}  # noqa: SIM118 - a row iterates over its values.
        if columns := _columns(kind):
            return _attributes(value, columns)
        has_words = kind.__str__ is not object.__str__
        if isinstance(value, Iterator) or (
            isinstance(value, Iterable) and (not has_words or hasattr(kind, "all"))
        ):
            return _items(value)
        if kind is SimpleNamespace:
            return vars(value)
        if has_words or kind.__repr__ is not object.__repr__:
            return value
        if id(value) in self._objects:  # Records that refer to each other would be written without end.
            return f"[The same {kind.__name__} as above.]"
        self._objects[id(value)] = value
        names = getattr(value, "__dict__", None) or getattr(kind, "__slots__", ())
        return _attributes(value, [name for name in names if not name.startswith("_")]) or value


def _attributes(value: object, names: list[str]) -> dict[str, Any]:
    """Nobody chose these for the model, as they do a query's columns or a dict's keys."""
    return {name: "[hidden]" if _PRIVATE.search(name) else getattr(value, name, None) for name in names}


def _unreadable(value: object, error: Exception) -> str:
    """Without the error's own words, which may quote a query or a password."""
    return f"[The rest of this {type(value).__name__} could not be read: {type(error).__name__}.]"


def _items(value: Iterable[Any]) -> list[Any]:
    items: list[Any] = []
    try:
        items.extend(islice(value, MAX_ITEMS + 1))
    except Exception as error:
        return [*items, _unreadable(value, error)]
    return items if len(items) <= MAX_ITEMS else [*items[:-1], "[More items were left out.]"]


def _row(names: Iterable[Any], values: Iterable[Any]) -> dict[Any, Any]:
    """A join may give two columns one name."""
    row: dict[Any, Any] = {}
    for place, (name, value) in enumerate(zip(names, values, strict=True), 1):
        row[f"{name}_{place}" if name in row else name] = value
    return row


def _columns(kind: Any) -> list[str]:
    """Of a class that SQLAlchemy or Django maps to a table. Related rows are not fetched."""
    if hasattr(kind, "__mapper__"):
        return [column.key for column in kind.__mapper__.column_attrs]
    return [field.attname for field in getattr(getattr(kind, "_meta", None), "concrete_fields", ())]


def _pandas(value: Any) -> Any:
    """The index matters, unless it only counts rows."""
    counts = type(value.index).__name__ == "RangeIndex"
    if not hasattr(type(value), "columns"):
        return value.tolist() if counts else value.reset_index(allow_duplicates=True)
    table = value.reset_index(drop=counts, allow_duplicates=True)
    return [_row(table.columns, row) for row in table.itertuples(index=False, name=None)]


def _numpy(value: Any) -> Any:
    """For dates and named fields, which `tolist` would turn into bare numbers."""
    if value.ndim:
        return list(value)
    return {name: value[name] for name in value.dtype.names} if value.dtype.names else str(value)
