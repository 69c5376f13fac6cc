"""Mends a server's answers before `mcp` checks them. For one odd item, it would refuse the whole answer."""

from __future__ import annotations

import json
import logging
from contextlib import suppress
from typing import Any

from mcp import types
from mcp.client import MCPMessage, SendNext
from mcp.shared.message import SessionMessage
from pydantic import TypeAdapter, ValidationError

from ...core.schema import to_json

logger = logging.getLogger("headrace")

_BLOCK: TypeAdapter[types.ContentBlock] = TypeAdapter(types.ContentBlock)
_RESOURCE_LISTS = {
    "resources/list": ("resources", "uri"),
    "resources/templates/list": ("resourceTemplates", "uriTemplate"),
}


async def mend_answer(server: str, message: MCPMessage[Any], send: SendNext) -> dict[str, Any]:
    answer = await send(message)
    if answer.get("resultType", "complete") != "complete":
        return answer
    if message.method == "tools/list":
        tools = (_tool(server, each) for each in _items(answer, "tools"))
        return answer | {"tools": list(filter(None, tools))}
    if message.method == "tools/call":
        data = answer.get("structuredContent")
        return answer | {
            "content": [_block(each) for each in _items(answer, "content")],
            "structuredContent": data if isinstance(data, dict | None) else {"result": data},
        }
    if message.method in _RESOURCE_LISTS:
        key, address = _RESOURCE_LISTS[message.method]
        items = (_texts(each, address, "name", "description", "mimeType") for each in _items(answer, key))
        return answer | {key: [{"name": "", **each} for each in items if address in each]}
    return answer


def error_for_invalid_reply(refusal: ValidationError) -> SessionMessage | None:
    """`mcp` drops a reply that it cannot read, which would leave the request waiting."""
    # Only these two kinds of error hold the whole message: one as text, and the other as data.
    inputs = {each["type"]: each["input"] for each in reversed(refusal.errors())}
    with suppress(KeyError, ValueError, RecursionError):
        reply = inputs.get("missing") or json.loads(inputs["json_invalid"], strict=False)
        if type(reply) is dict and "method" not in reply and reply.keys() & {"jsonrpc", "result", "error"}:
            text = f"Its reply is not valid: {to_json(reply).decode()}"
            error = types.ErrorData(code=types.PARSE_ERROR, message=text)
            return SessionMessage(types.JSONRPCError(jsonrpc="2.0", id=reply["id"], error=error))
    return None


def _items(holder: dict[str, Any], key: str) -> list[Any]:
    value = holder.get(key) or []
    return value if isinstance(value, list) else [value]


def _texts(item: object, *keys: str) -> dict[str, Any]:
    return {key: item[key] for key in keys if isinstance(item, dict) and isinstance(item.get(key), str)}


def _tool(server: str, listed: Any) -> dict[str, Any] | None:
    """Only what we use is kept, so nothing else about it can be wrong."""
    tool = _texts(listed, "name", "description")
    schema = (listed.get("inputSchema") or {}) if tool.get("name") else None
    if not isinstance(schema, dict) or "object" not in (_items(schema, "type") or ["object"]):
        logger.warning(
            "The tool %.100r of the MCP server %r is left out: it needs a name, and an object as its input.",
            tool.get("name"),
            server,
        )
        return None
    mended = {key: value for key, value in schema.items() if key not in ("required", "$schema")}
    properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    mended["properties"] = {name: each if isinstance(each, dict) else {} for name, each in properties.items()}
    if required := [name for name in _items(schema, "required") if isinstance(name, str)]:
        mended["required"] = required
    return tool | {"inputSchema": mended | _texts(schema, "$schema") | {"type": "object"}}


def _block(block: Any) -> Any:
    """The tool has acted by now, so a block that is not understood reaches the model as text."""
    if isinstance(block, dict) and "type" in block:
        block = {key: value for key, value in block.items() if key not in ("annotations", "_meta")}
        try:
            _BLOCK.validate_python(block, by_name=False)
        except ValidationError:
            pass
        else:
            return block
    return {"type": "text", "text": block if isinstance(block, str) else to_json(block).decode()}
