"""The tools that the model gets: each server's own, and two for its resources."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

import mcp
import msgspec
from mcp import types

from ...core.context import RunContext
from ...core.tool import Tool
from ...exceptions import ToolError
from ...messages import BinaryContent
from .elicitation import ToolExchange
from .naming import CheckedByServer, tool_names
from .results import cut, read_content
from .server import Server

UNANSWERED = "[The server had a question for the user, and got no answer.]"


class _Offer(msgspec.Struct):
    server: Server
    own_name: str
    description: str | None
    schema: dict[str, Any]
    function: Callable[..., Awaitable[Any]]


class Toolbox:
    """A tool stays the same object for as long as its server describes it in the same way."""

    def __init__(self, servers: list[Server]) -> None:
        self._servers = servers
        self._listings: list[object] = []
        self._made: dict[str, tuple[_Offer, Tool]] = {}
        self._tools: list[Tool] = []

    def tools(self) -> list[Tool]:
        listings: list[object] = [server.listing for server in self._servers]
        if listings != self._listings:  # A list compares by identity first.
            earlier, self._made = self._made, {}
            for name, offer in _named([offer for server in self._servers for offer in _offers(server)]):
                known = name in earlier and earlier[name][0] == offer
                self._made[name] = earlier[name] if known else (offer, _tool(name, offer))
            self._tools = [tool for _, tool in self._made.values()]
        self._listings = listings
        return self._tools


def _offers(server: Server) -> Iterator[_Offer]:
    for tool in server.listing.tools:
        yield _Offer(server, tool.name, tool.description, tool.input_schema, _call_tool)
    if server.listing.has_resources:
        for name, (description, schema, function) in _RESOURCE_TOOLS.items():
            if server.settings.wants(name):
                yield _Offer(server, name, description.format(server.name), schema, function)


def _named(offers: list[_Offer]) -> Iterator[tuple[str, _Offer]]:
    return zip(tool_names((offer.server.name, offer.own_name) for offer in offers), offers, strict=True)


def _tool(name: str, offer: _Offer) -> Tool:
    async def call(ctx: RunContext[Any], /, **arguments: Any) -> Any:
        result = await offer.server.request(ctx, partial(offer.function, offer.own_name, arguments))
        text = "\n".join(filter(None, [cut(result.text, ctx), UNANSWERED * result.call.went_unanswered]))
        if result.is_error:
            raise ToolError(text or "The call failed.")
        return [*filter(None, [text]), *result.files] if result.files else text

    tool = Tool(
        call,
        name=name,
        description=offer.description,
        takes_ctx=True,
        requires_approval=True,
        json_schema=offer.schema,
    )
    tool.mcp_server_name = offer.server.name
    if offer.function is _call_tool:
        tool.shape = CheckedByServer(offer.schema)
    return tool


class _Result(msgspec.Struct):
    call: ToolExchange
    text: str
    files: list[BinaryContent] = []
    is_error: bool = False


async def _call_tool(name: str, arguments: dict[str, Any], client: mcp.Client, call: ToolExchange) -> _Result:
    result = await client.call_tool(name, arguments, progress_callback=call.report_progress)
    return _Result(call, *read_content(result.content, result.structured_content), result.is_error)


async def _read_resource(
    _: str, arguments: dict[str, Any], client: mcp.Client, call: ToolExchange
) -> _Result:
    return _Result(call, *read_content((await client.read_resource(arguments["uri"])).contents))


async def _list_resources(
    _: str, arguments: dict[str, Any], client: mcp.Client, call: ToolExchange
) -> _Result:
    """A page of each kind. Our cursor is the server's, after the name of the kind that it is for."""
    wanted, _, cursor = arguments.get("cursor", "").partition(":")
    kinds: dict[str, Callable[..., Awaitable[Any]]] = {
        "resource_templates": client.list_resource_templates,
        "resources": client.list_resources,
    }
    lines = []
    for kind in [wanted] if wanted in kinds else kinds:
        try:
            page = await kinds[kind](cursor=cursor if wanted in kinds else None)
        except mcp.MCPError as error:
            if error.code != types.METHOD_NOT_FOUND:
                raise
            continue
        if page.next_cursor:  # It comes first, since a long list is cut at the end.
            lines.append(f"[There is more, with the cursor {kind}:{page.next_cursor}]")
        lines += (each.model_dump_json(by_alias=True, exclude_defaults=True) for each in getattr(page, kind))
    return _Result(call, "\n".join(lines) or "There are none.")


_RESOURCE_TOOLS = {
    "list_resources": (
        "List the resources, such as files or records, of the MCP server {!r}, and templates for their URIs.",
        {"type": "object", "properties": {"cursor": {"type": "string", "description": "For a later page."}}},
        _list_resources,
    ),
    "read_resource": (
        "Read a resource of the MCP server {!r}.",
        {"type": "object", "properties": {"uri": {"type": "string"}}, "required": ["uri"]},
        _read_resource,
    ),
}
