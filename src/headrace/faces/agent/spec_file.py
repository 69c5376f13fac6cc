"""Reads a YAML or JSON file as plain data."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from ...exceptions import UserError

MAX_BYTES = 1 << 20
MAX_DEPTH = 64
# With every alias written out. A value weighs its characters and `NODE_WEIGHT`.
MAX_WEIGHT = 16 << 20
NODE_WEIGHT = 32


def read_data(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise UserError("A spec may be at most 1 MiB")
        if path.suffix.lower() == ".json":
            return json.loads(data, object_pairs_hook=_json_object)
        return yaml.load(data, _Loader)
    except OSError as error:
        raise UserError(f"Cannot read it: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may hold a key.
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise UserError(line + ", ".join(filter(None, [error.context, error.problem]))) from None
    except (UnicodeError, yaml.reader.ReaderError):
        raise UserError("It is not text in UTF-8. Save it as that.") from None
    except (ValueError, LookupError) as error:
        raise UserError(str(error)) from None
    except RecursionError:
        raise UserError("It is nested too deeply") from None


def refuse_repeats(keys: Iterable[object], place: str = "") -> None:
    for key, count in Counter(keys).items():
        if count > 1:
            raise UserError(f"The key {key!r} is given twice{place}")


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    refuse_repeats(key for key, _ in pairs)
    return dict(pairs)


class _Loader(yaml.SafeLoader):
    # Only what JSON would take for one is a number or a boolean, so `no`, `1:30` and `007` stay text.
    yaml_implicit_resolvers = {
        None: [
            (f"tag:yaml.org,2002:{tag}", re.compile(rf"(?:{pattern})\Z"))
            for tag, pattern in {
                "null": "~|null|Null|NULL|",
                "bool": "true|True|TRUE|false|False|FALSE",
                "int": "[-+]?(0|[1-9][0-9_]*)",
                "float": r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?",
                "merge": "<<",
            }.items()
        ]
    }

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._depth = 0
        self._weights: dict[yaml.Node, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise RecursionError
        node = super().compose_node(parent, index)
        self._depth -= 1
        if node and node not in self._weights:
            self._weights[node] = weight = NODE_WEIGHT + self._weigh(node)
            if weight > MAX_WEIGHT:
                raise UserError(f"line {node.start_mark.line + 1}: Its aliases make it too large")
        return node

    def _weigh(self, node: yaml.Node) -> int:
        if isinstance(node, yaml.ScalarNode):
            return len(node.value)
        if node.end_mark is None:  # An alias of something that has not ended yet.
            raise UserError(f"line {node.start_mark.line + 1}: An alias refers to itself")
        children = node.value
        if isinstance(node, yaml.MappingNode):
            keys = (key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            refuse_repeats(keys, f" in the mapping at line {node.start_mark.line + 1}")
            children = [child for pair in node.value for child in pair]
        return sum(self._weights[child] for child in children)
