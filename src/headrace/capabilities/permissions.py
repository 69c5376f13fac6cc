"""The one permission policy."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, TypeAlias

from ..core.capability import AbstractCapability
from ..core.context import RunContext
from ..core.tool import Tool, ToolCall
from ..exceptions import ToolDenied
from ..messages import ToolReturnPart

PermissionMode: TypeAlias = Literal["default", "acceptEdits", "plan", "bypassPermissions"]
CanUseTool: TypeAlias = Callable[..., Any]


class Permissions(AbstractCapability[Any]):
    def __init__(
        self,
        *,
        allowed_tools: Sequence[str] = (),
        disallowed_tools: Sequence[str] = (),
        can_use_tool: CanUseTool | None = None,
        mode: PermissionMode = "default",
        add_dirs: Sequence[Any] = (),
    ) -> None:
        self.allowed_tools = allowed_tools
        self.disallowed_tools = disallowed_tools

    def offers(self, tool: Tool) -> bool:
        return tool.name not in self.disallowed_tools

    async def wrap_tool_call(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCall,
        handler: Callable[[ToolCall], Awaitable[ToolReturnPart]],
    ) -> ToolReturnPart:
        if call.tool.requires_approval and call.tool.name not in self.allowed_tools:
            raise ToolDenied(f"{call.tool.name} needs approval, and there is nobody to ask.")
        return await handler(call)
