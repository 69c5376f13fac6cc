"""The native routes."""

from __future__ import annotations

import json
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response

from ..core.store import SessionInfo, SessionQuery
from ..core.tasks import in_thread
from ..faces.options import listed
from ..messages import UserPromptPart
from ..sessions import commands, unattended
from ..sessions.engines import DurableEngine
from ..sessions.events import SessionEvent
from ..sessions.ledger import Queued
from ..sessions.questions import open_questions
from ..sessions.recorder import CRASH_GAP
from ..sessions.spending import spending_of
from ..sessions.stored import read_records
from . import bodies
from .access import batches, find
from .auth import Caller
from .hub import Hub
from .refusals import Refusal
from .wire import EventStream, convert, json_response, read_body

MAX_PAGE = 1000


def _number(text: str, name: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 16):
        raise Refusal(400, f"{name} must be a whole number, not {text[:40]!r}.")
    return int(text)


def _time(request: Request, name: str) -> datetime | None:
    if not (text := request.query_params.get(name)):
        return None
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise Refusal(400, f"{name} must be an ISO 8601 date or time, not {text[:40]!r}.") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def cursor_of(connection: HTTPConnection, info: SessionInfo) -> int:
    """The header wins, since `EventSource` reconnects to the URL that it began with."""
    given = connection.headers.get("last-event-id") or connection.query_params.get("after") or "0"
    after = _number(given, "The cursor")
    # While a session is open, viewers can be ahead of the store.
    if after > info.cursor + (0 if info.closed else CRASH_GAP):
        raise Refusal(400, f"This session has not reached the cursor {after}.")
    return after


# Reading.


def _name(caller: Caller, info: SessionInfo) -> str:
    return info.chat_id if info.chat_id and not caller.staff else info.session_id


def _describe(caller: Caller, info: SessionInfo) -> dict[str, Any]:
    return {
        "session_id": _name(caller, info),
        "summary": info.summary,
        "created": info.start_time,
        "modified": info.modified_time,
        "cursor": info.cursor,
        "status": info.status,
        "user": info.user,
        "metadata": info.metadata,
    }


def _whose(request: Request, caller: Caller, *, everyones: bool = False) -> SessionQuery:
    """`?user=` names another user, or all with `*`. That is for staff."""
    named = request.query_params.get("user", "*" if everyones and caller.staff else caller.user)
    if named == caller.user:
        return SessionQuery(user=named, ownerless=named is None)
    if not caller.staff:
        raise Refusal(403, "Only staff can ask about other users.")
    if "\0" in (named or ""):
        raise Refusal(400, "A user's id cannot hold a NUL.")
    return SessionQuery(user=None if named == "*" else named)


async def _page(hub: Hub, request: Request, query: SessionQuery) -> tuple[list[SessionInfo], str | None]:
    """Some sessions, and the value of `?before=` that gives the next ones."""
    limit = min(_number(request.query_params.get("limit", "100"), "limit"), MAX_PAGE)
    if before := request.query_params.get("before"):
        modified, _, id = before.partition("_")
        try:
            query = replace(query, before=(float(modified), id))
        except ValueError:
            raise Refusal(400, "before must be the `next` of an earlier page.") from None
    found = await hub.store.find(replace(query, limit=limit))
    more = f"{found[-1].modified!r}_{found[-1].session_id}" if found and len(found) == limit else None
    return _within(query, found), more


def _within(query: SessionQuery, found: list[SessionInfo]) -> list[SessionInfo]:
    """Sessions without a user are the owner's alone."""
    return [info for info in found if info.user is not None or query.ownerless]


async def listing(hub: Hub, request: Request, caller: Caller) -> Response:
    query = replace(_whose(request, caller), text=request.query_params.get("search"))
    found, more = await _page(hub, request, query)
    return json_response({"sessions": [_describe(caller, info) for info in found], "next": more})


async def questions(hub: Hub, request: Request, caller: Caller) -> Response:
    found, more = await _page(hub, request, replace(_whose(request, caller, everyones=True), asking=True))
    waiting = [
        {
            "session_id": _name(caller, info),
            "user": info.user,
            "kind": each.kind,
            "request_id": each.request_id,
        }
        | {"event": json.loads(each.event.to_json())}
        for info in found
        for each in await open_questions(hub.store, [info])
    ]
    return json_response({"questions": waiting, "next": more})


async def usage(hub: Hub, request: Request, caller: Caller) -> Response:
    since, until = _time(request, "since"), _time(request, "until")
    if id := request.path_params.get("id"):
        found = [await find(hub, caller, id, staff_too=True)]
    else:
        query = replace(_whose(request, caller), since=since.timestamp() if since else None)
        found = _within(query, await hub.store.find(query))
    spending = await spending_of(hub.store, found, since, until)
    return json_response(await in_thread(spending.to_dict))  # Looking up prices is slow.


async def describe(hub: Hub, request: Request, caller: Caller) -> Response:
    info = await find(hub, caller, request.path_params["id"], staff_too=True)
    held = await hub.store.is_claimed(info.session_id)
    more = {
        "can": await _actions(hub, caller, info, held),
        "questions": list(info.questions),
        "held": held or info.in_durable_run,
    }
    return json_response(_describe(caller, info) | more)


async def _actions(hub: Hub, caller: Caller, info: SessionInfo, held: bool) -> list[str]:
    """What the hub would now do for this caller. `change` is to send, withdraw, rewind, rename or delete."""
    if info.in_durable_run:
        capabilities = listed((await hub.agents.for_user(info.user)).options.capabilities)
        reachable = any(isinstance(each, DurableEngine) and each.drives(info) for each in capabilities)
        actions = ["fork", "answer", "abort"] if reachable else ["fork"]
    elif held and not info.host:
        actions = ["fork", "answer"]
    else:
        actions = ["fork", "answer", "abort"]
        left = not held and info.status != "idle" and (info.host or info.status == "waiting")
        if not left or (await hub.agents.for_user(info.user)).has_run(info):
            actions.append("change")
    return [each for each in actions if info.user == caller.user or each == "answer"]


async def who(hub: Hub, request: Request, caller: Caller) -> Response:
    """A viewer needs the server's clock to say how long ago an event was."""
    server = {"max_body_bytes": hub.limits.max_body_bytes, "now": datetime.now(UTC)}
    return json_response({"user": caller.user, "staff": caller.staff, **server})


async def events(hub: Hub, request: Request, caller: Caller) -> Response:
    info = await find(hub, caller, request.path_params["id"], staff_too=True)
    chunks = batches(hub, caller, hub.feed(info), cursor_of(request, info), _frames)
    return EventStream(chunks, hub.limits.heartbeat)


def _frames(events: list[SessionEvent]) -> bytes:
    return b"".join([b"id: %d\ndata: %b\n\n" % (event.cursor, event.to_json()) for event in events])


# Changing.


async def create(hub: Hub, request: Request, caller: Caller) -> Response:
    body = await read_body(request, bodies.NewSession, hub.limits.max_body_bytes)
    return json_response({"session_id": await hub.create(caller.user, metadata=body.metadata)}, 201)


async def fork(hub: Hub, request: Request, caller: Caller) -> Response:
    # The body comes first, since the id may pass to another user while it arrives.
    body = await read_body(request, bodies.Fork, hub.limits.max_body_bytes)
    info = await find(hub, caller, request.path_params["id"])
    copy = await hub.in_background(unattended.fork(hub.store, info.session_id, None, body.up_to_message_id))
    return json_response({"session_id": copy}, 201)


async def resend(hub: Hub, request: Request, caller: Caller) -> Response:
    """Viewers have neither a prompt's files nor what redaction hid, so those come from the store."""
    info, id = await find(hub, caller, request.path_params["id"]), request.path_params["message_id"]
    body = await read_body(request, bodies.Resend, hub.limits.max_body_bytes)
    for record in await read_records(hub.store, info.session_id):
        for part in [record.prompt] if isinstance(record, Queued) else getattr(record, "parts", ()):
            if isinstance(part, UserPromptPart) and part.id == id:
                compacts = isinstance(record, Queued) and record.compacts
                return json_response(await hub.do(info, body.command(part, compacts)), 202)
    raise Refusal(400, f"The session has no prompt {id[:64]!r}.")


async def delete(hub: Hub, request: Request, caller: Caller) -> Response:
    return json_response(await hub.do(await find(hub, caller, request.path_params["id"]), commands.Delete()))


async def delete_user(hub: Hub, request: Request, caller: Caller) -> Response:
    if request.path_params["user"] != caller.user:
        raise Refusal(403, "A user can delete only what is their own.")
    found = await hub.store.find(SessionQuery(user=caller.user))
    deleted = await unattended.delete_all([hub.do(info, commands.Delete()) for info in found])
    return json_response({"deleted": deleted})


def _command(shape: Any, status: int = 200) -> Any:
    """A route whose body, with the rest of its path, is a command for the session."""

    async def endpoint(hub: Hub, request: Request, caller: Caller) -> Response:
        from_path = dict(request.path_params)
        answers = shape in (bodies.Permission, bodies.Result)
        info = await find(hub, caller, from_path.pop("id"), staff_too=answers)
        if key := shape is bodies.Message and request.headers.get("idempotency-key"):
            from_path["idempotency_key"] = key[:256]
        if request.method == "DELETE":
            body = convert(from_path, shape)
        else:
            body = replace(await read_body(request, shape, hub.limits.max_body_bytes), **from_path)
        return json_response(await hub.do(info, bodies.command_of(body, caller)), status)

    return endpoint


ROUTES = [
    ("POST", "/sessions", create),
    ("GET", "/sessions", listing),
    ("GET", "/sessions/{id}", describe),
    ("DELETE", "/sessions/{id}", delete),
    ("PATCH", "/sessions/{id}", _command(commands.Rename)),
    ("GET", "/sessions/{id}/events", events),
    ("GET", "/sessions/{id}/usage", usage),
    ("POST", "/sessions/{id}/fork", fork),
    ("POST", "/sessions/{id}/messages", _command(bodies.Message, 202)),
    ("DELETE", "/sessions/{id}/messages/{message_id}", _command(commands.Withdraw)),
    ("POST", "/sessions/{id}/messages/{message_id}/resend", resend),
    ("POST", "/sessions/{id}/abort", _command(commands.Abort)),
    ("POST", "/sessions/{id}/rewind", _command(commands.Rewind)),
    ("POST", "/sessions/{id}/rewind_files", _command(commands.RewindFiles)),
    ("POST", "/sessions/{id}/permissions/{request_id}", _command(bodies.Permission)),
    ("POST", "/sessions/{id}/answers/{request_id}", _command(bodies.Result)),
    ("GET", "/me", who),
    ("GET", "/questions", questions),
    ("GET", "/usage", usage),
    ("DELETE", "/users/{user:path}", delete_user),
]
