"""ASGI apps that stream a model's reply to a browser."""

from collections.abc import Callable
from typing import Any, NamedTuple

from . import MODELS

MODEL = f"openai-chat:{MODELS['openai-chat']}"


class Served(NamedTuple):
    app: Any
    protocol: str
    """How viewers read it: `vercel` or `native`."""


def pydantic_ai() -> Served:
    from pydantic_ai import Agent
    from pydantic_ai.ui.vercel_ai import VercelAIAdapter
    from starlette.applications import Starlette
    from starlette.routing import Route

    agent = Agent(MODEL)

    async def chat(request: Any) -> Any:
        return await VercelAIAdapter.dispatch_request(request, agent=agent)

    return Served(Starlette(routes=[Route("/vercel", chat, methods=["POST"])]), "vercel")


def _ours(protocol: str) -> Callable[[], Served]:
    def serve() -> Served:
        from headrace import Agent
        from headrace.server import BearerToken, Server

        return Served(Server(Agent(MODEL), authenticate=BearerToken("dummy")), protocol)

    return serve


vercel, native = _ours("vercel"), _ours("native")
