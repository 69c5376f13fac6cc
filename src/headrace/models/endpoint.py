"""Settles a provider's address and key from arguments and the environment."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from ..exceptions import AuthenticationError, UserError
from .providers import Provider

_SHORTEST_KEY = 8


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


@lru_cache(maxsize=64)
def _parse(url: str, root: str, source: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:  # The value is not shown, as it could hold a key.
        raise UserError(f"{source} is not a web address. Write it like http://localhost:8000/v1.")
    path = parts.path.rstrip("/")
    return parts._replace(path=path if re.search(r"/v\d\w*$", path) else path + root, fragment="")


class Endpoint:
    """Its `repr` and its advice never hold the key."""

    __slots__ = ("_key", "_key_source", "_keyless", "_provider", "_url", "_url_source", "host")

    def __init__(self, provider: Provider, base_url: str | None, api_key: str | None) -> None:
        self._provider = provider
        usual = _variable(provider.url_variable) or provider.url
        url = base_url.strip() if base_url else usual
        if not url:
            raise UserError(
                f"{provider.name} needs your account's URL: set {provider.url_variable}, or pass base_url."
            )
        self._url_source = "base_url" if base_url else provider.url_variable
        self._url = _parse(url, provider.root, self._url_source)
        self.host = self._url.hostname or ""
        hosted = provider.url is not None and not provider.self_hosted
        at_home = hosted and self._is_at(provider.url)
        self._keyless = not at_home
        if api_key is not None:
            self._key, self._key_source = api_key.strip(), "api_key"
        elif base_url and hosted and not at_home and not self._is_at(usual):
            self._key = ""  # The key in the environment was issued by someone else.
            self._key_source = f"api_key ({provider.key_variables[0]} is not sent to another base_url)"
        else:
            found = ((key, name) for name in provider.key_variables if (key := _variable(name)))
            self._key, self._key_source = next(found, ("", provider.key_variables[0]))

    def _is_at(self, url: str | None) -> bool:
        return f"{url}/".startswith(f"{self._url.scheme}://{self._url.netloc}/")

    def __repr__(self) -> str:
        path = self._url.path.replace(self._key, "***") if len(self._key) >= _SHORTEST_KEY else self._url.path
        return f"{self._url.scheme}://{self._url.netloc.rpartition('@')[2]}{path}"

    def url(self, path: str) -> str:
        scheme, netloc, root, query, _ = self._url
        if query:
            path += ("&" if "?" in path else "?") + query
        return f"{scheme}://{netloc}{root}{path}"

    def headers(self, usual: Mapping[str, str], extra: Mapping[str, str] | None) -> dict[str, str]:
        headers = {"content-type": "application/json", "user-agent": "headrace", **usual}
        name = self._provider.key_header.lower()
        if key := self._key:
            if not (key.isascii() and key.isprintable()):
                raise UserError(f"{self._key_source} holds a character that no key has. Copy the key again.")
            headers[name] = f"Bearer {key}" if name == "authorization" else key
        for header, value in (extra or {}).items():
            if (header := header.lower()) == "anthropic-beta" and header in usual:  # It is a list.
                value = f"{usual[header]},{value}"
            headers[header] = value
        if not (self._keyless or name in headers or "authorization" in headers):
            variable = self._provider.key_variables[0]
            raise AuthenticationError(f"there is no API key. Set {variable}, or pass api_key.")
        return headers

    def key_advice(self) -> str:
        return f"Check the key in {self._key_source}." if self._key else f"Set a key in {self._key_source}."

    def url_advice(self) -> str:
        return f"Check that the server is running, and its address in {self._url_source}."

    def redact(self, text: str, extra_headers: Mapping[str, str] | None) -> str:
        """`text` without our secrets, which servers and libraries like to quote."""
        named = [*parse_qsl(self._url.query), *(extra_headers or {}).items()]
        secrets = [self._key, unquote(self._url.password or "")]
        secrets += [
            v.removeprefix("Bearer ") for k, v in named if re.search("(?i)key|auth|token|secret|sig", k)
        ]
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            # A dummy such as "x" must not eat letters out of words.
            pattern = re.escape(secret) if len(secret) >= _SHORTEST_KEY else rf"\b{re.escape(secret)}\b"
            text = re.sub(pattern, "***", text)
        return re.sub(r"(https?://)(?:[^\s/@]*@)?([^\s?'\"]*)(?:\?[^\s'\"]*)?", r"\1\2", text)
