"""Typed snapshots of an answer that is still being written.

The answer's own Pydantic schema validates each one, so aliases, unions and validators work as they do at
the end. Only its collections are swapped, for ones that remember the items that are finished.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

from ...core.output import OUTPUT_TOOL, WRAPPER_KEY, Output
from ...core.schema import TypeShape
from .partial_json import PartialJson

_NOTHING: Any = object()

_CHILDREN = {"schema", "choices", "fields", "definitions", "steps"}
_COLLECTIONS = {"set": set, "frozenset": frozenset, "tuple": tuple}
# The first characters of one of these can pass for another value: "20" is a moment in 1970.
_WHOLE_STRINGS = {"date", "datetime", "time", "timedelta", "decimal", "enum", "literal", "url"}
# These may keep or change the very object that they are given.
_HANDS_ON = {"any", "is-instance", "generator", "function-before", "function-wrap", "function-plain"}
# These may change a collection that is already validated.
_SEES_RESULT = {"function-after", "function-wrap"}


class Progress:
    """How far one collection has been validated."""

    __slots__ = ("count", "done", "failed", "source", "tail", "value")

    def __init__(self, source: Any, kind: type) -> None:
        self.source = source  # Keeps its id from being used again.
        self.count = 0
        self.done = kind()  # A set stays a set here, so that no item is hashed again.
        self.tail = kind()  # The unfinished item, as it last was valid.
        self.value: Any = None
        self.failed = False


class Snapshots:
    def __init__(self, output: Output) -> None:
        form = output.forms[OUTPUT_TOOL]
        self._json = PartialJson()
        self._wrapped = form.wrapped
        self._last = _NOTHING
        self._progress: dict[tuple[int, int], Progress] = {}
        self._open: dict[int, Any] = {}  # By the id of what the validator is given for each.
        self._growing: Any = _NOTHING
        self._validate: Callable[[Any], Any] = lambda value: value
        self._copies = not isinstance(form.shape, TypeShape)
        self._reuses_collections = True
        if isinstance(form.shape, TypeShape):
            from pydantic_core import SchemaValidator

            validator = SchemaValidator(self._adapted(form.shape.adapter.core_schema), _use_prebuilt=False)
            # Lax mode takes from Python what strict mode takes from JSON, such as a string for a date.
            self._validate = partial(validator.validate_python, strict=False)

    def feed(self, chunk: str) -> None:
        self._json.feed(chunk)

    def latest(self, default: Any) -> Any:
        """The value so far, or `default` if it is not yet valid or has not changed."""
        json = self._json
        if not json.changed:
            return default
        json.changed = False
        json.settle()
        given = json.copy_open() if self._copies else json.open
        self._open = dict(zip(map(id, given), json.open, strict=True))
        self._growing = _NOTHING if json.growing is None else json.growing
        root = given[0] if given else json.root
        try:
            value = self._validate(root[WRAPPER_KEY] if self._wrapped and type(root) is dict else root)
            if value is self._last or (not _dict_grew(value, self._last) and value == self._last):
                return default
        except Exception:  # A validator may fail in any way on half an answer. It gets the whole one later.
            return default
        self._last = value
        return value

    def _adapted(self, node: Any, in_union: bool = False) -> Any:
        """A copy of a core schema."""
        from pydantic_core import core_schema

        if isinstance(node, list | tuple):
            return type(node)(self._adapted(each, in_union) for each in node)
        if not isinstance(node, dict):
            return node
        if not isinstance(kind := node.get("type"), str):
            return {name: self._adapted(each) for name, each in node.items()}
        node = {
            key: self._adapted(each, kind == "union") if key in _CHILDREN or key.endswith("_schema") else each
            for key, each in node.items()
        }
        extra = node.get("extra_behavior") or node.get("config", {}).get("extra_fields_behavior")
        self._copies |= kind in _HANDS_ON or extra == "allow" or bool(node.get("custom_init"))
        if kind in _SEES_RESULT or node.get("post_init") or node.get("custom_init"):
            self._reuses_collections = False
        if kind == "json-or-python":
            return node | {"python_schema": node["json_schema"]}
        if kind in _WHOLE_STRINGS:
            ref = node.pop("ref", None)
            return core_schema.no_info_before_validator_function(self._whole, node, ref=ref)
        if kind == "tuple" and (node.get("variadic_item_index") != 0 or len(node["items_schema"]) != 1):
            return node
        if kind not in ("list", "dict", *_COLLECTIONS):
            return node
        ref, sizes = (
            node.pop("ref", None),
            range(node.pop("min_length", 0), node.pop("max_length", sys.maxsize) + 1),
        )
        if kind in _COLLECTIONS:
            node = core_schema.list_schema(
                node["items_schema"][0] if kind == "tuple" else node["items_schema"]
            )

        def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
            if in_union and type(value) is list:
                self._try(handler, value[:1])  # A union picks by how well the items that it sees fit.
            collect = _COLLECTIONS.get(kind)
            items = self._items(
                id(node), value, (lambda part: collect(handler(part))) if collect else handler
            )
            if len(items) not in sizes:
                raise ValueError("too few or too many items")
            return items

        return core_schema.no_info_wrap_validator_function(validate, node, ref=ref)

    def _whole(self, value: Any) -> Any:
        if value is self._growing:
            raise ValueError("not yet whole")
        return value

    def _items(self, schema: int, value: Any, validate: Callable[[Any], Any]) -> Any:
        source = self._open.get(id(value), value)
        if (progress := self._progress.get((schema, id(source)))) is None:
            if id(value) not in self._open:
                return validate(value)
            empty = validate(type(source)())  # Fails if the schema wants the other kind of container.
            progress = self._progress[schema, id(source)] = Progress(source, type(empty))
        if progress.failed:
            raise ValueError("an item is wrong")

        json = self._json
        unfinished = id(value) in self._open and (source is not json.open[-1] or json.growing is not None)
        finished = len(value) - unfinished
        if finished > progress.count:
            # Short strings are shared objects, so a finished one could be taken for the growing one.
            growing, self._growing, progress.failed = self._growing, _NOTHING, True
            try:
                new = validate(_part(value, progress.count, finished))
            finally:
                self._growing = growing
            if isinstance(new, list | tuple):
                progress.done += new
            else:
                progress.done |= new
            if new != progress.tail:
                progress.value = None
            progress.count, progress.tail, progress.failed = finished, type(new)(), False
        if (
            unfinished
            and (tail := self._try(validate, _part(value, finished, len(value))))
            and tail != progress.tail
        ):
            progress.tail, progress.value = tail, None
        if progress.value is None or not self._reuses_collections:
            done = progress.done
            progress.value = done + progress.tail if isinstance(done, list | tuple) else done | progress.tail
        return progress.value

    @staticmethod
    def _try(validate: Callable[[Any], Any], items: Any) -> Any:
        try:
            return validate(items)
        except Exception:
            return None


def _dict_grew(new: Any, old: Any) -> bool:
    """Looks at the end of a dict, or of a model's dicts. `==` would read all that comes before it."""
    if type(new) is dict and type(old) is dict:
        return any(item not in old.items() for item in islice(reversed(new.items()), 1))
    fields = getattr(new, "__dict__", {}).items()
    return any(type(each) is dict and _dict_grew(each, getattr(old, name, None)) for name, each in fields)


def _part(items: Any, start: int, end: int) -> Any:
    """A slice from near the end of a list or a dict."""
    if type(items) is list:
        return items[start:end]
    return dict(reversed([*islice(reversed(items.items()), len(items) - end, len(items) - start)]))
