"""Sessions over HTTP. docs/server.md lists the routes.

app.py, websocket.py     the routes
auth.py, wire.py         who is calling; bodies, refusals and server-sent events
hub.py, commands.py      the sessions that this worker runs, and what callers ask of them
feed.py                  one reader of a session for all its viewers
"""

from ..exceptions import needs_extra

with needs_extra("server"):
    from .app import Server
    from .auth import OWNER, BearerToken, bearer_token
    from .hub import Limits

__all__ = ["OWNER", "BearerToken", "Limits", "Server", "bearer_token"]
