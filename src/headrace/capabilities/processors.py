"""Tells a capability that may change the stream from one that only watches it."""

from __future__ import annotations

import inspect

from ..core.capability import AnyCapability
from .audit_log import AuditLog
from .process_event_stream import ProcessEventStream
from .redact import Redact


def processor_name(capability: AnyCapability) -> str | None:
    """None for an observer, and for `Redact`, which every view can apply by itself."""
    if type(capability) is ProcessEventStream:
        handler = capability.handler
        observes = inspect.iscoroutinefunction(handler) or inspect.iscoroutinefunction(type(handler).__call__)
        return None if observes else f"The handler {getattr(handler, '__name__', type(handler).__name__)}"
    has_stage = capability.overrides("wrap_run_event_stream") or capability.overrides("run_stage")
    return type(capability).__name__ if has_stage and not isinstance(capability, Redact | AuditLog) else None
