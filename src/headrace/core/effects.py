"""The one seam through which a run touches the world. A durable engine wraps it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from ..messages import ModelResponse, Question, ToolReturnPart
from .clock import Clock
from .context import RunContext
from .model import ModelRequestContext
from .response_writer import ResponseWriter
from .tool import ToolCall

T = TypeVar("T")


class Effects(Clock):
    """Does each thing at once. Given the same answers from here, the loop takes the same steps."""

    def stand_in_for(self, capability: T) -> T:
        """A workflow cannot open a capability that does I/O, so it gets one that replays what that found."""
        return capability

    def question_id(self, tool_call_id: str) -> str:
        return self.new_id()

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

    async def judge(self, ctx: RunContext[Any], call: ToolCall, judge: Callable[[], Awaitable[T]]) -> T:
        """Apply the permission rules to a call. They may read the disk."""
        return await judge()

    async def ask(self, ctx: RunContext[Any], question: Question, ask: Callable[[], Awaitable[T]]) -> T:
        """Wait for a decision on a call that needs approval."""
        return await ask()


DIRECT = Effects()
