"""The one seam through which a run touches the world. A durable engine wraps it."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from ..messages import ModelResponse, ToolReturnPart
from .model import ModelRequestContext
from .response_writer import ResponseWriter
from .tool import ToolCall

if TYPE_CHECKING:
    from .context import RunContext

T = TypeVar("T")


class Effects:
    """Does each thing at once. Given the same answers from here, the loop takes the same steps."""

    durable = False
    """If true, the engine retries failed requests, and tool results are reported in call order."""

    def now(self) -> float:
        """Seconds on a clock that is only good for durations."""
        return time.monotonic()

    def new_id(self) -> str:
        return os.urandom(16).hex()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def request(
        self, ctx: RunContext[Any], request: ModelRequestContext, writer: ResponseWriter | None
    ) -> ModelResponse:
        """Streamed if there is a writer."""
        arguments = request.messages, request.model_settings, request.model_request_parameters
        if writer is None:
            return await request.model.request(*arguments)
        await request.model.request_stream(*arguments, writer)
        return await writer.finish()

    async def call_tool(self, ctx: RunContext[Any], call: ToolCall) -> ToolReturnPart:
        return await call.tool.run(ctx, call)

    async def ask(self, ctx: RunContext[Any], call: ToolCall, ask: Callable[[], Awaitable[T]]) -> T:
        """Wait for a decision on a call that needs approval."""
        return await ask()


DIRECT = Effects()
