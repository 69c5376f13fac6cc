"""The ASGI app: its life, and what every request passes through."""

from __future__ import annotations

import asyncio
import signal
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeAlias, Unpack

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import Route, Router, WebSocketRoute
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket

from ..core.signals import handling
from ..core.store import SessionQuery
from ..core.tasks import stop
from ..faces.agent import Agent
from ..faces.options import DepsT, Options
from ..messages.several import Several
from . import ag_ui, routes, vercel
from .access import find
from .agents import AgentFor, Agents, BuiltinApprover
from .auth import Authenticate, BearerToken, Caller, Gate
from .hub import Hub, Limits
from .refusals import Refusal, shutting_down
from .upkeep import Upkeep
from .websocket import converse
from .wire import EventStream, json_response

Endpoint: TypeAlias = Callable[[Hub, Request, Caller], Awaitable[Response]]

# Python takes these from the system, and on Windows they are often wrong.
MEDIA_TYPES = {".js": "text/javascript", ".mjs": "text/javascript", ".css": "text/css"}
PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; object-src 'none'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "cache-control": "no-cache",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",
}


class Server:
    """An ASGI app that runs an agent's sessions. Run it by itself, or mount it and pass on `lifespan`."""

    def __init__(
        self,
        agent: Agent[DepsT, Any] | AgentFor | None = None,
        *,
        authenticate: Authenticate,
        allowed_hosts: Several[str] = (),
        allowed_origins: Several[str] = (),
        limits: Limits | None = None,
        builtin_approver: BuiltinApprover = "owner",
        **options: Unpack[Options[DepsT]],
    ) -> None:
        """`options` are fields of `AgentOptions`. They override those of `agent`.

        Args:
            agent: Or a function from a user's id to their agent, called whenever a session is loaded.
            builtin_approver: Who may approve a built-in tool in a user's session. The owner is never in one.
            authenticate: Given a request or WebSocket, returns the caller's id, or None to refuse it.
            allowed_hosts: Names that the server goes by, besides `localhost`. `*` is a wildcard.
            allowed_origins: Other sites whose pages may call it.
        """
        self._gate = Gate(authenticate, allowed_hosts, allowed_origins)
        self._hub = Hub(Agents(agent, options, builtin_approver), limits or Limits())
        self._starting: asyncio.Task[asyncio.Task[None]] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._files = StaticFiles(directory=Path(__file__).with_name("static"), check_dir=False)
        endpoints = [
            *routes.ROUTES,
            *vercel.ROUTES,
            *ag_ui.ROUTES,
            ("POST", "/sessions/{id}/viewer", self._grant_cookie),
        ]
        self._app: ASGIApp = Router(
            [
                *(Route(path, self._guarded(each), methods=[method]) for method, path, each in endpoints),
                WebSocketRoute("/sessions/{id}/ws", self._websocket),
                Route("/health/live", _live),
                Route("/health/ready", self._ready),
                Route("/", self._page),
                Route("/static/{file:path}", self._page),
            ],
            lifespan=self.lifespan,
        )
        if origins := self._gate.origins:
            self._app = CORSMiddleware(self._app, origins, ["*"], ["*"], allow_credentials=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    # Its life.

    async def __aenter__(self) -> Self:
        if self._closing and self._closing.done():
            self._starting = self._closing = None
        await self._start()
        return self

    async def _start(self) -> None:
        """The first request does it, if there is no lifespan. If it fails, the next one tries again."""
        if not self._starting or (self._starting.done() and self._starting.exception()):
            self._starting = asyncio.create_task(self._open())
        await asyncio.shield(self._starting)

    async def __aexit__(self, *_: object) -> None:
        await asyncio.shield(self._close())

    def _close(self) -> asyncio.Task[None]:
        self._closing = self._closing or asyncio.create_task(self._shut_down())
        return self._closing

    async def _open(self) -> asyncio.Task[None]:
        await self._hub.start()
        return asyncio.create_task(Upkeep(self._hub).run())

    async def _shut_down(self) -> None:
        if self._starting:
            upkeep = await self._starting  # A signal can come before start-up has ended.
            self._hub.closing = True
            await stop([upkeep])
            await self._hub.close()

    @asynccontextmanager
    async def lifespan(self, _: object = None) -> AsyncIterator[None]:
        """For `FastAPI(lifespan=...)`, since a mounted app is not told of start-up and shutdown."""
        # An ASGI server ends the lifespan only when all responses have ended, and ours never would.
        with _also_on_exit_signals(self._close):
            async with self:
                yield

    # Its requests.

    def _guarded(self, endpoint: Endpoint) -> Callable[[Request], Awaitable[Response]]:
        async def guarded(request: Request) -> Response:
            try:
                response = await endpoint(self._hub, request, caller := await self._admit(request))
                if isinstance(response, EventStream):
                    response.may_go_on = partial(self._gate.still_admits, request, caller)
                return response
            except ClientDisconnect:
                return Response(status_code=400)
            except Exception as error:
                return _refuse(error)

        return guarded

    async def _admit(self, connection: HTTPConnection) -> Caller:
        caller = await self._gate.caller(connection)
        await self._start()
        if self._hub.closed:
            raise shutting_down()
        return caller

    async def _ready(self, request: Request) -> Response:
        """Whether it can take a prompt now. A load balancer asks, so it needs no credentials."""
        try:
            await self._start()
            if self._hub.closing:
                raise shutting_down()
            await self._hub.store.find(SessionQuery(limit=1))
        except Exception as error:
            return _refuse(error)
        return json_response({})

    async def _websocket(self, socket: WebSocket) -> None:
        try:
            caller = await self._admit(socket)
            info = await find(self._hub, caller, socket.path_params["id"], staff_too=True)
            after = routes.cursor_of(socket, info)
        except Exception as error:
            if "websocket.http.response" in socket.scope.get("extensions", ()):
                return await socket.send_denial_response(_refuse(error))
            return await socket.close()
        return await converse(
            socket, self._hub, caller, info, after, partial(self._gate.still_admits, socket, caller)
        )

    async def _grant_cookie(self, hub: Hub, request: Request, caller: Caller) -> Response:
        await find(hub, caller, request.path_params["id"], staff_too=True)
        response = json_response({})
        if isinstance(token := self._gate.authenticate, BearerToken):
            events = request.url.path.removesuffix("viewer") + "events"
            token.grant(response, events, secure=request.url.is_secure)
        return response

    async def _page(self, request: Request) -> Response:
        try:
            self._gate.check_source(request)
            response = await self._files.get_response(
                request.path_params.get("file", "index.html"), request.scope
            )
        except (Refusal, HTTPException) as error:
            return _refuse(error)
        response.headers.update(PAGE_HEADERS)
        if media_type := MEDIA_TYPES.get(Path(request.url.path).suffix):
            response.headers["content-type"] = f"{media_type}; charset=utf-8"
        return response


async def _live(request: Request) -> Response:
    return json_response({})


def _refuse(error: Exception) -> Response:
    refusal = (
        Refusal(error.status_code, error.detail) if isinstance(error, HTTPException) else Refusal.of(error)
    )
    return json_response({"error": str(refusal)}, refusal.status)


@contextmanager
def _also_on_exit_signals(callback: Callable[[], object]) -> Iterator[None]:
    """Joins the handlers that the ASGI server has set."""
    loop = asyncio.get_running_loop()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}

    def handle(number: Any, frame: Any) -> None:
        loop.call_soon_threadsafe(callback)
        earlier[number](number, frame)

    with handling(earlier, handle):
        yield
