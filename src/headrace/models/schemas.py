"""Fits a JSON schema to the subsets that providers can enforce."""

from __future__ import annotations

import re
from typing import Any

_SHAPE = {"type", "enum", "const", "title", "description", "required", "$ref"}
_NOTES = {"default", "examples", "discriminator", "deprecated", "$schema", "$comment"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minItems", "maxItems"}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_VALUE_RULES = _BOUNDS | {"minLength", "maxLength", "pattern", "format", "uniqueItems"}


class _Inexpressible(Exception):
    pass


def openai_format(schema: dict[str, Any]) -> dict[str, Any]:
    """Strict if every field is required and every rule is one that OpenAI enforces."""
    strict = _closed_or_none(schema, exact=True) if schema.get("type") == "object" else None
    name = re.sub(r"[^a-zA-Z0-9_-]", "_", str(schema.get("title") or "output"))[:64]
    return {"name": name, "schema": strict or schema, "strict": strict is not None}


def anthropic_schema(schema: dict[str, Any]) -> dict[str, Any] | None:
    """Rules on values move into descriptions. None if the shape itself cannot be enforced."""
    return None if _is_recursive(schema) else _closed_or_none(schema, exact=False)


def _closed_or_none(schema: dict[str, Any], exact: bool) -> dict[str, Any] | None:
    try:
        return _closed(schema, exact)
    except _Inexpressible:
        return None


def _closed(schema: Any, exact: bool) -> dict[str, Any]:
    """A copy in which objects have only the fields that they declare."""
    if not isinstance(schema, dict) or not schema.keys() & {
        "type",
        "enum",
        "const",
        "$ref",
        "anyOf",
        "oneOf",
    }:
        raise _Inexpressible
    closed: dict[str, Any] = {}
    described = []
    for key, value in schema.items():
        if key in ("properties", "$defs"):
            closed[key] = {name: _closed(child, exact) for name, child in value.items()}
        elif key == "anyOf" or (key == "oneOf" and "discriminator" in schema):
            closed["anyOf"] = [_closed(child, exact) for child in value]
        elif key == "items":
            closed[key] = _closed(value, exact)
        elif key in _SHAPE or (key == "format" and value in _FORMATS) or (exact and key in _BOUNDS):
            closed[key] = value
        elif key in _VALUE_RULES and not exact:
            described.append(f"{key}: {value}")
        elif key not in _NOTES and (key, value) != ("additionalProperties", False):
            raise _Inexpressible
    if described:
        closed["description"] = f"{schema.get('description', '')} ({', '.join(described)})".lstrip()
    kinds = schema.get("type", ())
    if "array" in kinds and "items" not in schema:
        raise _Inexpressible
    if "object" in kinds:
        if "properties" not in schema or (
            exact and set(schema["properties"]) != set(schema.get("required", ()))
        ):
            raise _Inexpressible
        closed |= {"required": schema.get("required", []), "additionalProperties": False}
    if "$ref" in closed and len(closed) > 1 and "$defs" not in closed:  # A reference may have no siblings.
        closed["anyOf"] = [{"$ref": closed.pop("$ref")}]
    return closed


def _is_recursive(schema: dict[str, Any]) -> bool:
    uses = {f"#/$defs/{name}": _references(child) for name, child in schema.get("$defs", {}).items()}
    uses["#"] = _references({**schema, "$defs": None})
    while leaves := [name for name, used in uses.items() if not used & uses.keys()]:
        for name in leaves:
            del uses[name]
    return bool(uses)


def _references(node: Any) -> set[str]:
    if isinstance(node, list):
        return set().union(*map(_references, node))
    if not isinstance(node, dict):
        return set()
    own = {node["$ref"]} if isinstance(node.get("$ref"), str) else set()
    return own | _references(list(node.values()))
