"""MCP servers as other programs' `mcpServers` files give them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..capabilities import MCP
from ..exceptions import UserError
from ..faces.agent.spec_file import read_data

# Other programs' notes. No file approves a tool here.
_IGNORED = ("disabled", "description", "autoApprove", "alwaysAllow")


def read_mcp_config(path: str) -> dict[str, Any]:
    try:
        data = read_data(Path(path).expanduser())
        servers = data.get("mcpServers", data.get("servers")) if isinstance(data, dict) else None
        if not isinstance(servers, dict):
            raise UserError('It needs the key "mcpServers", with the servers by name.')
        return usable(servers)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def usable(servers: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are not disabled, with their variables filled in."""
    found: dict[str, Any] = {}
    for name, settings in servers.items():
        if not isinstance(settings, dict) or not isinstance(settings.get("disabled", False), bool):
            raise UserError(f"The MCP server {name!r} must be a mapping, and its `disabled` true or false.")
        if not settings.get("disabled"):
            found[name] = {key: _filled(value) for key, value in settings.items() if key not in _IGNORED}
    MCP(found)  # A mistake shows now, under the name of its file.
    return found


def _filled(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _filled(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_filled(each) for each in value]
    if isinstance(value, str):
        return re.sub(r"\$\{(?:env:)?([^{}]*?)(?::-([^{}]*))?\}", _variable, value)
    return value


def _variable(match: re.Match[str]) -> str:
    name, default = match.groups()
    if default is None and name not in os.environ:
        raise UserError(f"The variable {name} is not set. Set it, or give a default: ${{{name}:-default}}.")
    return os.environ.get(name) or default or ""
