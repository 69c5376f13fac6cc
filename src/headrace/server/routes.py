"""The native routes."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from typing import Any

from msgspec.structs import replace
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response

from ..core.store import SessionInfo
from ..faces.session.recorder import CRASH_GAP
from .commands import Abort, Answer, Delete, Refusal, Send, Strict
from .hub import Hub
from .wire import EventStream, json_response, read_body


def _number(text: str, name: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 16):
        raise Refusal(400, f"{name} must be a whole number, not {text[:40]!r}.")
    return int(text)


def cursor_of(connection: HTTPConnection, info: SessionInfo) -> int:
    """The header wins, since `EventSource` reconnects to the URL that it began with."""
    given = connection.headers.get("last-event-id") or connection.query_params.get("after") or "0"
    after = _number(given, "The cursor")
    # While a session is open, viewers can be ahead of the store.
    if after > info.cursor + (0 if info.closed else CRASH_GAP):
        raise Refusal(400, f"This session has not reached the cursor {after}.")
    return after


def _describe(info: SessionInfo) -> dict[str, Any]:
    return {
        "session_id": info.session_id,
        "summary": info.summary,
        "created": info.start_time,
        "modified": info.modified_time,
        "cursor": info.cursor,
    }


async def create(hub: Hub, request: Request, user: str | None) -> Response:
    await read_body(request, Strict, hub.limits.max_body_bytes)
    return json_response({"session_id": await hub.create(user)}, 201)


async def listing(hub: Hub, request: Request, user: str | None) -> Response:
    limit = _number(request.query_params.get("limit", "100"), "limit")
    return json_response({"sessions": [_describe(info) for info in await hub.sessions(user, limit)]})


async def describe(hub: Hub, request: Request, user: str | None) -> Response:
    return json_response(_describe(await hub.find(user, request.path_params["id"])))


async def delete(hub: Hub, request: Request, user: str | None) -> Response:
    return json_response(await hub.do(await hub.find(user, request.path_params["id"]), Delete()))


async def send(hub: Hub, request: Request, user: str | None) -> Response:
    info = await hub.find(user, request.path_params["id"])
    return json_response(await hub.do(info, await read_body(request, Send, hub.limits.max_body_bytes)), 202)


async def abort(hub: Hub, request: Request, user: str | None) -> Response:
    return json_response(await hub.do(await hub.find(user, request.path_params["id"]), Abort()))


async def answer(hub: Hub, request: Request, user: str | None) -> Response:
    info = await hub.find(user, request.path_params["id"])
    given = await read_body(request, Answer, hub.limits.max_body_bytes)
    return json_response(await hub.do(info, replace(given, request_id=request.path_params["request_id"])))


async def events(hub: Hub, request: Request, user: str | None) -> Response:
    info = await hub.find(user, request.path_params["id"])

    async def chunks(after: int) -> AsyncGenerator[bytes]:
        async with hub.feed(info) as feed:
            while batch := await feed.read(after):
                after = batch.cursor
                if frames := batch.frames():
                    yield frames

    return EventStream(chunks(cursor_of(request, info)), hub.limits.heartbeat)


ROUTES = [
    ("POST", "/sessions", create),
    ("GET", "/sessions", listing),
    ("GET", "/sessions/{id}", describe),
    ("DELETE", "/sessions/{id}", delete),
    ("GET", "/sessions/{id}/events", events),
    ("POST", "/sessions/{id}/messages", send),
    ("POST", "/sessions/{id}/abort", abort),
    ("POST", "/sessions/{id}/permissions/{request_id}", answer),
]
