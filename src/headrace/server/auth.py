"""Who is calling, and from where."""

from __future__ import annotations

import hmac
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from fnmatch import fnmatchcase
from ipaddress import ip_address
from typing import TypeAlias
from urllib.parse import quote, unquote, urlsplit

from starlette.requests import HTTPConnection
from starlette.responses import Response

from ..core.tasks import without_blocking
from ..exceptions import UserError
from ..messages.several import Several
from .refusals import Refusal


class Owner(Enum):
    OWNER = "owner"


OWNER = Owner.OWNER
"""The caller whose sessions are those without a user, such as the command line's."""


@dataclass(frozen=True)
class Staff:
    """A user who may also list, watch and answer for other users."""

    id: str


@dataclass(frozen=True, slots=True)
class Caller:
    user: str | None
    staff: bool = False

    @property
    def owner(self) -> bool:
        return self.user is None


Identity: TypeAlias = str | Staff | Owner | None
Authenticate: TypeAlias = Callable[[HTTPConnection], Identity | Awaitable[Identity]]

COOKIE = "headrace_viewer"
COOKIE_SECONDS = 12 * 3600


def bearer_token(connection: HTTPConnection) -> str | None:
    """From the Authorization header, or from a WebSocket's `bearer.<token>` subprotocol."""
    scheme, _, token = connection.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return token.strip()
    offered = connection.scope.get("subprotocols", ())
    return next(
        (unquote(each.removeprefix("bearer.")) for each in offered if each.startswith("bearer.")), None
    )


class BearerToken:
    """Whoever has the token is `OWNER`."""

    def __init__(self, token: str) -> None:
        token = token.strip()
        if not (token and token.isascii() and token.isprintable()):
            raise UserError("The token must be printable ASCII, and not empty.")
        self._token = token.encode()

    async def __call__(self, connection: HTTPConnection) -> Owner | None:
        if (given := bearer_token(connection)) is not None:
            return OWNER if hmac.compare_digest(given.encode(), self._token) else None
        cookie = connection.cookies.get(COOKIE, "")
        expires = cookie.partition(".")[0]
        signed = hmac.compare_digest(cookie.encode(), self._sign(connection.url.path, expires).encode())
        return OWNER if signed and int(expires) > time.time() else None

    def _sign(self, path: str, expires: str) -> str:
        return f"{expires}.{hmac.digest(self._token, f'{expires}.{path}'.encode(), 'sha256').hex()}"

    def grant(self, response: Response, path: str, *, secure: bool) -> None:
        """Set a cookie that opens this one path, for `EventSource`, which cannot send a header."""
        value = self._sign(path, str(int(time.time()) + COOKIE_SECONDS))
        response.set_cookie(
            COOKIE, value, COOKIE_SECONDS, path=quote(path), secure=secure, httponly=True, samesite="strict"
        )


class Gate:
    def __init__(self, authenticate: Authenticate, hosts: Several[str], origins: Several[str]) -> None:
        if not callable(authenticate):
            raise UserError("authenticate must be BearerToken(...), or a function that names the caller.")
        if isinstance(hosts, str) or isinstance(origins, str):
            raise UserError("allowed_hosts and allowed_origins are lists.")
        self.authenticate = authenticate
        self.hosts = ["localhost", *(host.lower() for host in hosts)]
        self.origins = [origin.lower().rstrip("/") for origin in origins]
        for origin in self.origins:
            if "://" not in origin or "*" in origin:
                raise UserError(
                    f"Give each allowed origin in full, like https://example.com, not {origin!r}."
                )

    def check_source(self, connection: HTTPConnection) -> None:
        """Refuses other sites' pages, also those that have pointed their own name at our address."""
        host = connection.headers.get("host", "").lower()
        if not self._is_ours(host):
            raise Refusal(403, f"The host {host!r} is not allowed. Add it to allowed_hosts (--allow-host).")
        origin = connection.headers.get("origin", "").lower()
        if origin and origin.partition("://")[2] != host and origin not in self.origins:
            raise Refusal(
                403, f"The origin {origin!r} is not allowed. Add it to allowed_origins (--allow-origin)."
            )

    def _is_ours(self, host: str) -> bool:
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            # An address, unlike a name, cannot be made to point elsewhere.
            return any(host == each or fnmatchcase(name, each) for each in self.hosts) or bool(
                ip_address(name)
            )
        return False

    async def caller(self, connection: HTTPConnection) -> Caller:
        self.check_source(connection)
        check = self.authenticate
        given = await (
            check(connection) if isinstance(check, BearerToken) else without_blocking(check, connection)
        )
        if given is OWNER:
            return Caller(None)
        if not (user := given.id if isinstance(given, Staff) else given):
            raise Refusal(401, "The credentials are missing or wrong.")
        if not isinstance(user, str):
            raise TypeError(f"authenticate must return a user's id as a str, or None, not {type(user)}")
        return Caller(user, isinstance(given, Staff))

    async def still_admits(self, connection: HTTPConnection, caller: Caller) -> bool:
        try:
            return await self.caller(connection) == caller
        except Exception as error:
            Refusal.of(error)
            return False
