"""The middleware face."""

from .agent import Agent
from .nodes import AgentRun, CallToolsNode, End, ModelRequestNode, UserPromptNode
from .results import AgentRunEvents, AgentRunResult, AgentRunResultEvent
from .streamed import AgentStream, StreamedRunResult

__all__ = [
    "Agent",
    "AgentRun",
    "AgentRunEvents",
    "AgentRunResult",
    "AgentRunResultEvent",
    "AgentStream",
    "CallToolsNode",
    "End",
    "ModelRequestNode",
    "StreamedRunResult",
    "UserPromptNode",
]
