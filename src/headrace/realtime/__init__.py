"""Voice conversations. One is a run like any other, whose steps follow a socket in place of the loop.

session.py    the face: what a program calls
views.py      what it reads, from the end of the chain
call.py       the steps: the connection, reconnecting, and tools beside the audio
dialogue.py   what each frame means, without I/O
turns.py      the turns as they grow, and their place in the history
protocol.py   the frames
model.py      the contract for a model, and the websocket
"""

from ..messages import AgentStreamEvent as RealtimeEvent
from .audio import SAMPLE_RATE
from .model import Connection, OpenAIRealtimeModel, RealtimeModel
from .protocol import RealtimeSettings
from .session import Realtime, RealtimeSession
from .views import TranscriptUpdate

__all__ = [
    "SAMPLE_RATE",
    "Connection",
    "OpenAIRealtimeModel",
    "Realtime",
    "RealtimeEvent",
    "RealtimeModel",
    "RealtimeSession",
    "RealtimeSettings",
    "TranscriptUpdate",
]
