"""Sessions over HTTP. docs/server.md lists the routes.

app.py                   the ASGI app
routes.py, websocket.py  the native API
vercel.py, ag_ui.py      other clients' protocols, on top of replies.py
auth.py, wire.py         who is calling; bodies, refusals and server-sent events
hub.py, commands.py      the sessions that this worker runs, and what callers ask of them
approvals.py             permission requests that wait for a viewer
relay.py                 commands for sessions that another worker runs
process.py               the event loop of `headrace serve`
feed.py                  one reader of a session for all its viewers
"""

from ..exceptions import needs_extra

with needs_extra("server"):
    from .app import Server
    from .auth import OWNER, BearerToken, bearer_token
    from .hub import Limits
    from .process import run

__all__ = ["OWNER", "BearerToken", "Limits", "Server", "bearer_token", "run"]
