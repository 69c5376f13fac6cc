"""The tools of MCP servers, through the official `mcp` package.

Only this module and `settings` load with Headrace. Most others import `mcp`, which takes over half a second.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from importlib import import_module
from typing import Any

from ...core.capability import AbstractCapability
from ...core.conversation import Conversation
from ...core.tasks import in_thread, stop
from ...exceptions import needs_extra
from .settings import McpServerConfig, read_settings


class MCP(AbstractCapability[Any]):
    """Connects to each server for as long as a conversation lasts. Its tools are `mcp__<server>__<tool>`."""

    def __init__(self, servers: Mapping[str, McpServerConfig]) -> None:
        self._settings = {name: read_settings(name, given) for name, given in servers.items()}

    @asynccontextmanager
    async def for_conversation(self, conversation: Conversation) -> AsyncIterator[AbstractCapability[Any]]:
        with needs_extra("mcp"):
            await in_thread(import_module, ".opened", __name__)
        from .opened import OpenedServers

        opened = OpenedServers(self._settings, conversation)
        try:
            await opened.started()
            yield opened
        finally:
            await stop(server.task for server in opened.servers)
