"""The environment that a command inherits, which holds no credential."""

from __future__ import annotations

import os
import re

from ..models.providers import PROVIDERS

_PROVIDER_KEYS = {name for provider in PROVIDERS.values() for name in provider.key_variables}

_SECRET_NAME = r"""(?ix)
      (token|secret|password|passwd|passphrase|credentials?|(api|access|secret|private)key|sshpass) (\d*$|_)
    | (^|_) (keys?|sk|secrets|pass|pw|pat|auth|jwt|cookie|creds|webhook) (\d*$|_)
    | _pwd$
"""
# These say where a credential is, or only sound like one.
_HARMLESS_NAME = r"(?i)_(file|path|dir|sock)$|^GIT_CONFIG_KEY_\d+$"
_SECRET_VALUE = r"""(?ix)
      (password|passwd|pwd|secret|token|(api|account|access)[_-]?key|\bsig) "? \s* (=|(?<="):)
    | authorization \s* [:=] | PRIVATE\ KEY | ^[\w.-]+:\S+@tcp\(
    | ^(sk-|[sr]k_(live|test)_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|hf_|npm_|pypi-|AIza) [\w-]{16,}$
    | ^eyJ[\w-]+\.eyJ | //hooks\.slack\.com/ | /api/webhooks/\d+/
"""
# In an HTTP URL, a user without a password is a token.
_URL_CREDENTIALS = r"(?i)(?<=://)[^\s/:@]*:(?!\d+/)(?:(?!://)\S)*@|(?:(?<=http://)|(?<=https://))[^\s/@]+@"


def inherited_environment() -> dict[str, str]:
    """A URL stays, without its password. A program that lacked it might turn to another host."""
    kept = {
        name: re.sub(_URL_CREDENTIALS, "", value) if "@" in value else value
        for name, value in os.environ.items()
        if not _is_credential(name, value)
    }
    if any(name.startswith("GIT_CONFIG_VALUE_") and name not in kept for name in os.environ):
        kept.pop("GIT_CONFIG_COUNT", None)  # Git does not start if one of the values is missing.
    return kept


def without_credentials(setting: str) -> str:
    """A line such as `name = value`, or nothing if the value itself is a credential."""
    name, _, value = setting.partition("=")
    return "" if _is_credential(name.strip(), value.strip()) else re.sub(_URL_CREDENTIALS, "", setting)


def _is_credential(name: str, value: str) -> bool:
    if name.upper() in _PROVIDER_KEYS or re.search(_SECRET_VALUE, value):
        return True
    return bool(re.search(_SECRET_NAME, name)) and not (
        re.search(_HARMLESS_NAME, name) or (os.path.isabs(value) and os.path.exists(value))
    )
