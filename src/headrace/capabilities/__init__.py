"""Things that watch, reshape or extend a run. Every face takes them as `capabilities=[...]`."""

from ..core.capability import AbstractCapability, on_event
from ..core.tool import ToolCall
from .process_event_stream import EventStreamHandler, EventStreamProcessor, ProcessEventStream

__all__ = [
    "AbstractCapability",
    "EventStreamHandler",
    "EventStreamProcessor",
    "ProcessEventStream",
    "ToolCall",
    "on_event",
]
