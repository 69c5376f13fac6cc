"""What a program says about one server."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeAlias, TypedDict
from urllib.parse import unquote

import msgspec

from ...exceptions import UserError
from ...messages.record import to_plain
from ...messages.several import Several
from ..redact import Redact

MIN_CREDENTIAL_CHARS = 8

_Transport: TypeAlias = Literal["stdio", "local", "http", "streamable-http", "sse", "sdk"]
_Seconds = Annotated[float, msgspec.Meta(gt=0)]


class McpOAuthConfig(TypedDict, total=False):
    open_url: Callable[[str], object]
    scopes: Several[str]
    client_id: str
    client_secret: str
    issuer: str
    redirect_uri: str


class McpServerConfig(TypedDict, total=False):
    """A value of `mcp_servers`, for type checkers. `Settings` is what it is read into."""

    type: _Transport
    command: str | os.PathLike[str]
    args: Several[str | os.PathLike[str]]
    env: Mapping[str, str]
    cwd: str | os.PathLike[str]
    url: str
    headers: Mapping[str, str]
    oauth: McpOAuthConfig | bool
    auth: object
    instance: object
    tools: Several[str]
    elicitation: bool
    connect_timeout: float
    call_timeout: float


class OAuthSettings(msgspec.Struct, forbid_unknown_fields=True):
    open_url: Any = None
    scopes: list[str] | None = None
    client_id: str = ""
    client_secret: str | None = None
    issuer: str | None = None
    redirect_uri: str | None = None

    def __post_init__(self) -> None:
        if self.open_url is not None and not callable(self.open_url):
            raise ValueError("`open_url` must be a function that takes a URL")
        if (self.client_id or self.client_secret) and not (self.client_id and self.issuer):
            raise ValueError("A client of your own needs a `client_id` and the `issuer` that gave it out")
        if self.redirect_uri and not self.issuer:
            raise ValueError("A `redirect_uri` needs the `issuer` that knows it")


class Settings(msgspec.Struct, forbid_unknown_fields=True):
    type: _Transport | None = None
    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str = "."
    url: str = ""
    headers: dict[str, str] = {}
    oauth: OAuthSettings | None = None
    auth: Any = None
    instance: Any = None
    tools: list[str] = msgspec.field(default_factory=lambda: ["*"])
    elicitation: bool = True
    connect_timeout: _Seconds = 30
    call_timeout: _Seconds = 300

    def __post_init__(self) -> None:
        if sum([bool(self.command), bool(self.url), self.instance is not None]) != 1:
            raise ValueError("Give either a `command`, a `url` or an `instance`")
        if (self.oauth or self.auth) and not self.url:
            raise ValueError("`oauth` and `auth` are for a server with a `url`")
        if self.oauth and (self.auth or "authorization" in map(str.lower, self.headers)):
            raise ValueError("Give either `oauth`, `auth` or an Authorization header")
        if self.auth is not None and not hasattr(self.auth, "async_auth_flow"):
            raise ValueError("`auth` must be an httpx2.Auth. A token goes in `headers`")
        # A token that was read from a file ends in a line break, which HTTP does not allow.
        self.headers = {name: value.strip() for name, value in self.headers.items()}

    def wants(self, tool: str) -> bool:
        return "*" in self.tools or tool in self.tools

    def without_credentials(self, text: str) -> str:
        """An error may quote what the server was given, and any of that but a path may be a key."""
        in_url = re.findall(r"(?<=[:/])[^:/@]+(?=@)|(?<==)[^&]+", self.url)
        values = [*self.env.values(), *self.headers.values(), *in_url, *map(unquote, in_url)]
        values += [word for value in self.headers.values() for word in value.split()]
        values.append((self.oauth and self.oauth.client_secret) or "")
        secrets = [each for each in values if len(each) >= MIN_CREDENTIAL_CHARS and not os.path.exists(each)]
        return Redact(secrets=secrets).mask(text)


def read_settings(name: str, given: object) -> Settings:
    try:
        return msgspec.convert(_plain(given), Settings)
    except msgspec.ValidationError as error:
        raise UserError(f"The settings of the MCP server {name!r} are wrong: {error}") from None


def _plain(value: object, key: str = "") -> Any:
    if key in ("instance", "auth", "open_url"):
        return value
    if key == "oauth" and isinstance(value, bool):
        return {} if value else None
    if key in ("", "oauth") and isinstance(value, Mapping):
        return {name: _plain(each, name) for name, each in value.items()}
    return to_plain(value)
