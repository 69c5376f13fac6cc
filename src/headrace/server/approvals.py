"""Permission requests that wait for a viewer's answer."""

from __future__ import annotations

import asyncio
import copy
from typing import Any

from ..capabilities.permissions import (
    PermissionResult,
    PermissionResultAllow,
    PermissionResultDeny,
    Permissions,
    ToolPermissionContext,
)
from ..faces.assemble import listed
from ..faces.options import AgentOptions
from .commands import Answer, Refusal


class Approvals:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._waiting: dict[tuple[str, str], asyncio.Future[Answer]] = {}

    def options_for(self, agent: AgentOptions) -> dict[str, Any]:
        """What makes the agent ask viewers. Nothing, if it has a `can_use_tool` of its own."""
        capabilities = listed(agent.capabilities)
        policy = next((each for each in capabilities if isinstance(each, Permissions)), None)
        if (policy or agent).can_use_tool:
            return {}
        if not policy:
            return {"can_use_tool": self._ask}
        asking = copy.copy(policy)
        asking.can_use_tool = self._ask
        return {"capabilities": [asking if each is policy else each for each in capabilities]}

    async def _ask(self, _name: str, _input: object, context: ToolPermissionContext) -> PermissionResult:
        key = context.session_id, context.request_id
        self._waiting[key] = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(self._timeout):
                answer = await self._waiting[key]
        except TimeoutError:
            return PermissionResultDeny("Nobody answered the request for approval.", interrupt=True)
        finally:
            del self._waiting[key]
        if answer.behavior == "deny":
            return PermissionResultDeny(answer.message)
        return PermissionResultAllow(for_session=answer.for_session)

    def answer(self, session_id: str, answer: Answer) -> None:
        waiting = self._waiting.get((session_id, answer.request_id))
        if not waiting or waiting.done():
            raise Refusal(409, "That permission request is not waiting for an answer.")
        waiting.set_result(answer)
