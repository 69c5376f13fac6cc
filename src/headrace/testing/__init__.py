"""Models for tests: they need no network, no key and no download."""

from .function_model import AgentInfo, DeltaThinkingPart, DeltaToolCall, DeltaToolCalls, FunctionModel
from .realtime import ScriptedRealtimeModel
from .store_conformance import StoreConformance
from .test_model import TestModel

__all__ = [
    "AgentInfo",
    "DeltaThinkingPart",
    "DeltaToolCall",
    "DeltaToolCalls",
    "FunctionModel",
    "ScriptedRealtimeModel",
    "StoreConformance",
    "TestModel",
]
