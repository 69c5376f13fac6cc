"""The push face, and the stored conversation that `query()` shares with it.

client.py, session.py    what users hold
events.py                what they are given
engine.py                the queue of prompts, and one run after another
narrator.py              log events -> session events
recorder.py, stored.py   cursors, and the stored form
opening.py, recovery.py  resuming, forking, and tidying up after a crash
"""

from .client import Client
from .events import SessionEvent, SessionEventType
from .session import Session

__all__ = ["Client", "Session", "SessionEvent", "SessionEventType"]
