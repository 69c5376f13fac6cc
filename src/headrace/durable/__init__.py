"""Runs that outlive their process. The engines are in `.temporal`, `.dbos` and `.prefect`.

    workflow: loop -> `Workflow` effects -> Job -> the engine -> Result -> loop -> the chain
    unit:                                   Job -> model or tool -> Redact -> the handler and the store

A unit is an activity, a step or a task. Only its `Result` is recorded.
"""

from .durability import Durability, session_id_of
from .jobs import UnitFailed
from .live import LiveEvents

__all__ = ["Durability", "LiveEvents", "UnitFailed", "session_id_of"]
