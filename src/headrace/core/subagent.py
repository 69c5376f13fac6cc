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
from .channel import Channel
from .config import RunConfig
from .context import RunContext
from .conversation import Conversation
from .journal import ChildStarted, Journal
from .run import Run, run_of
from .runner import Runner

MAX_DEPTH = 8


async def run_subagent(ctx: RunContext[Any], config: RunConfig, prompt: str, description: str = "") -> Any:
    """The child's output. It spends the parent's usage and obeys the parent's tool hooks and rules.

    Called again for the same call, it goes on with the same child. So the tool should be `idempotent`.
    """
    parent, call_id = run_of(ctx), ctx.tool_call_id
    if call_id is None:
        raise UserError("A sub-agent must be started by a tool")
    if parent.depth >= MAX_DEPTH:
        raise ToolError(f"Sub-agents may be nested at most {MAX_DEPTH} deep.")
    outer, stream, journal = parent.conversation, parent.stream, _child_journal(parent, call_id)
    id = journal.agent_id
    log: Channel[LogEvent] = Channel()
    child = Runner(
        Run(
            replace(config, limits=parent.config.limits, cwd=outer.cwd, user=parent.config.user),
            [] if journal.messages else [UserPromptPart(prompt)],
            Conversation(id, outer.cwd, journal, outer, stored=outer.stored),
            id=id,
            log=log,
            streaming="off" if stream.unread else "if-possible",
            usage=ctx.usage,
            parent=parent,
        )
    )

    def relay(batch: list[LogEvent]) -> None:
        for event in batch:
            if isinstance(event, SubagentStart | SubagentLifecycle | SubagentEvent):
                stream.record(event)  # A grandchild's is already marked.
            elif isinstance(event, LifecycleEvent):
                stream.record(SubagentLifecycle(id, call_id, event))
            else:
                stream.record(SubagentEvent(id, call_id, event))

    stream.record(SubagentStart(id, call_id, config.name, description))
    child.start()
    try:
        batch: list[LogEvent] = []
        while not (batch and isinstance(batch[-1], RunEnd)):
            relay(batch := await log.read(hold=True))
            await stream.chain.drained()
            log.release()
    finally:
        await child.stop()
        relay(log.unread)
    try:
        output = await child.result()
    except RunCancelled:
        parent.lifetime.cancel()
        raise
    except UsageLimitExceeded:
        raise
    except AgentRunError as error:
        raise ToolError(f"The sub-agent failed: {error}") from error
    cause = isinstance(output, str) and child.run.cut_short_by()
    return f"{output}\n\n[The {cause} cut this answer short.]" if cause else output


def _child_journal(parent: Run, call_id: str) -> Journal:
    call = parent.journal.call(call_id)
    if call and not call.child:
        parent.conversation.add(ChildStarted(call_id, parent.effects.new_id()))
    # A durable engine's unit has the call, but not the journal that it came from.
    return (call and call.child) or Journal((), parent.journal, parent.effects.new_id())
