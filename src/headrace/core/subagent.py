"""A run inside a tool call. Its events appear, wrapped, in the parent's stream."""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from ..exceptions import AgentRunError, RunCancelled, ToolError, UsageLimitExceeded, UserError
from ..messages import (
    LifecycleEvent,
    LogEvent,
    RunEnd,
    SubagentEvent,
    SubagentLifecycle,
    SubagentStart,
    UserPromptPart,
)
from .config import RunConfig
from .context import RunContext
from .log import Log
from .run import Run

MAX_DEPTH = 8


async def run_subagent(ctx: RunContext[Any], config: RunConfig, prompt: str, description: str = "") -> Any:
    """The child's output. It spends the parent's usage and obeys the parent's tool hooks and rules."""
    parent, call_id = ctx.run, ctx.tool_call_id
    if call_id is None:
        raise UserError("A sub-agent must be started by a tool")
    if parent.depth >= MAX_DEPTH:
        raise ToolError(f"Sub-agents may be nested at most {MAX_DEPTH} deep.")
    log: Log[LogEvent] = Log()
    child = Run(
        replace(config, limits=parent.config.limits, cwd=ctx.conversation.cwd),
        [UserPromptPart(prompt)],
        log=log,
        streaming="off" if parent.chain.head.closed else "if-possible",
        usage=ctx.usage,
        parent=parent,
    )

    def relay(batch: list[LogEvent]) -> None:
        for event in batch:
            if isinstance(event, SubagentStart | SubagentLifecycle | SubagentEvent):
                parent.record(event)  # A grandchild's is already marked.
            elif isinstance(event, LifecycleEvent):
                parent.record(SubagentLifecycle(child.id, call_id, event))
            else:
                parent.record(SubagentEvent(child.id, call_id, event))

    parent.record(SubagentStart(child.id, call_id, config.name, description))
    child.start()
    try:
        batch: list[LogEvent] = []
        while not (batch and isinstance(batch[-1], RunEnd)):
            relay(batch := await log.read(hold=True))
            await parent.chain.drained()
            log.release()
    finally:
        await child.stop()
        relay(log.unread)
    try:
        return await child.result()
    except RunCancelled:
        parent.cancel()
        raise
    except UsageLimitExceeded:
        raise
    except AgentRunError as error:
        raise ToolError(f"The sub-agent failed: {error}") from error
