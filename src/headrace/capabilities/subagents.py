"""The `Agent` tool: the model hands a task to a child that has a context of its own."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Mapping
from functools import cache
from typing import Any

from msgspec.structs import replace

from ..core.capability import AbstractCapability, AnyCapability, using
from ..core.config import RunConfig
from ..core.context import RunContext
from ..core.model import Model, ModelRequestContext
from ..core.output import Output
from ..core.run import run_of
from ..core.subagent import run_subagent
from ..core.tool import Tool
from ..exceptions import ModelRetry, UserError
from ..messages import ModelResponse
from ..messages.record import Record
from ..messages.several import Several
from .compaction import Compaction

TOOL_NAME = "Agent"
TOOL_DESCRIPTION = """\
Hand a self-contained task to a sub-agent, and get its report. Use it for work that would fill your context, \
or call it several times at once for independent tasks. The sub-agent sees nothing of this conversation, so \
`prompt` must say all that it needs. `description` names the task in a few words. `subagent_type` is one of:\
"""

logger = logging.getLogger("headrace")


class AgentDefinition(Record, frozen=True):
    description: str
    """What the parent reads to decide when to use it."""
    prompt: str
    """Its system prompt."""
    tools: Several[str] | None = None
    """The names of the parent's tools that it gets. By default, all."""
    model: Model | str | None = None
    """By default, the parent's."""


GENERAL_PURPOSE = AgentDefinition(
    "Researches a question or carries out a task of several steps, with your tools.",
    "Another agent gave you this task, and will see only your last message. Make that a complete report.",
)


class Subagents(AbstractCapability[Any]):
    """Offers the given agents, or else a general-purpose one."""

    def __init__(self, agents: Mapping[str, AgentDefinition] | None = None) -> None:
        if not all(isinstance(agent, AgentDefinition) for agent in (agents or {}).values()):
            raise UserError("Each value of `agents` must be an AgentDefinition(description, prompt)")
        self._tool = _agent_tool(dict(agents)) if agents else _general_purpose_tool()

    def get_tools(self) -> list[Tool]:
        return [self._tool]


@cache
def _general_purpose_tool() -> Tool:
    return _agent_tool({"general-purpose": GENERAL_PURPOSE})


def _agent_tool(agents: dict[str, AgentDefinition]) -> Tool:
    async def delegate(
        ctx: RunContext[Any], description: str, prompt: str, subagent_type: str = next(iter(agents))
    ) -> Any:
        if subagent_type not in agents:
            raise ModelRetry(f"There is no sub-agent {subagent_type!r}. Choose from: {', '.join(agents)}.")
        config = _child_config(ctx, subagent_type, agents[subagent_type])
        return await run_subagent(ctx, config, prompt, description)

    choices = [f"- {name}: {agent.description}" for name, agent in agents.items()]
    return Tool(
        delegate, name=TOOL_NAME, description="\n".join([TOOL_DESCRIPTION, *choices]), idempotent=True
    )


def _child_config(ctx: RunContext[Any], name: str, agent: AgentDefinition) -> RunConfig:
    parent = run_of(ctx)
    tools = {key: tool for key, tool in parent.tools.items() if key != TOOL_NAME}
    if agent.tools is not None:
        if missing := [key for key in agent.tools if key not in tools]:
            logger.warning("The sub-agent %r names tools that its parent cannot give it: %s", name, missing)
        tools = {key: tool for key, tool in tools.items() if key in agent.tools}
    config = replace(
        parent.config,
        name=name,
        model=agent.model or (parent.config.model if ctx.realtime else ctx.model),
        instructions=[*(parent.config.instructions if agent is GENERAL_PURPOSE else ()), agent.prompt],
        tools=list(tools.values()),
        capabilities=[
            each if isinstance(each, Compaction) else _RequestWrapper(each)
            for each in using(parent.capabilities, "wrap_model_request")
            if not each.inherited
        ],
        output=Output(),
    )
    return replace(config, instructions=config.all_instructions(parent.capabilities))


class _RequestWrapper(AbstractCapability[Any]):
    """A parent's `wrap_model_request` alone: what it keeps from a provider, a child must not send."""

    def __init__(self, capability: AnyCapability) -> None:
        self._capability = capability

    async def wrap_model_request(
        self,
        ctx: RunContext[Any],
        *,
        request_context: ModelRequestContext,
        handler: Callable[[ModelRequestContext], Awaitable[ModelResponse]],
    ) -> ModelResponse:
        return await self._capability.wrap_model_request(
            ctx, request_context=request_context, handler=handler
        )
