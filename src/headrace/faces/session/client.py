"""Makes, finds and closes sessions."""

from __future__ import annotations

import dataclasses
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any, Self

from ...core.store import SessionInfo
from ...exceptions import SessionNotFound
from ...models import ModelInfo, list_models
from ...stores import open_store
from ..assemble import model_of
from ..options import AgentOptions
from .engine import Engine
from .events import SessionEvent
from .opening import fork
from .session import Session, SessionEventHandler
from .stored import read_events, read_page

if TYPE_CHECKING:
    from ..agent import Agent


class Client:
    """Leaving `async with` closes every session that is still open."""

    def __init__(self, **defaults: Any) -> None:
        """`defaults` are fields of `AgentOptions`, such as `store` or `model`, for all its sessions."""
        self.store = open_store(defaults.pop("store", None))
        self._defaults = defaults
        self._options = AgentOptions(**defaults)
        self.sessions: dict[str, Session] = {}
        """Those that are open, by id."""
        self._exits = AsyncExitStack()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def start(self) -> None:
        await self._exits.enter_async_context(self.store)

    async def stop(self) -> None:
        for session in self.sessions.values():
            self._exits.push_async_callback(session.disconnect)
        await self._exits.aclose()

    async def create_session(
        self,
        *,
        agent: Agent[Any, Any] | None = None,
        streaming: bool | None = None,
        on_event: SessionEventHandler | None = None,
        user: str | None = None,
        **options: Any,
    ) -> Session:
        """`options` are fields of `AgentOptions`. They override those of `agent` and of the client.

        Args:
            streaming: Whether there are delta events. Another name for `include_partial_messages`.
            user: Whom the session belongs to, for `list_sessions`.
        """
        if streaming is not None:
            options["include_partial_messages"] = streaming
        base = dataclasses.replace(agent.options, **self._defaults) if agent else self._options
        chosen = dataclasses.replace(base, **options)
        store = self.store if chosen.store is None else open_store(chosen.store)
        engine = await Engine.open(store, chosen, listened=True, user=user)
        session = self.sessions[engine.session_id] = Session(engine, self._forget)
        if on_event:
            session.on(on_event)
        return session

    async def resume_session(self, session_id: str, **options: Any) -> Session:
        """Takes what `create_session` takes. Only `cwd` is remembered, so give the model and tools again."""
        if not session_id:
            raise SessionNotFound("resume_session() needs a session id")
        return await self.create_session(resume=session_id, **options)

    def _forget(self, session: Session) -> None:
        if self.sessions.get(session.session_id) is session:
            del self.sessions[session.session_id]

    async def fork_session(self, session_id: str, new_id: str | None = None) -> str:
        """The id of a copy, which `resume_session` opens."""
        async with self.store:
            return await fork(self.store, session_id, new_id)

    async def list_sessions(
        self, *, cwd: str | None = None, user: str | None = None, limit: int | None = None
    ) -> list[SessionInfo]:
        """The most recently used first."""
        async with self.store:
            return await self.store.sessions(cwd=cwd, user=user, limit=limit)

    async def get_session_metadata(self, session_id: str) -> SessionInfo:
        async with self.store:
            return await self.store.info(session_id)

    async def get_last_session_id(self) -> str | None:
        return next((info.session_id for info in await self.list_sessions(limit=1)), None)

    async def delete_session(self, session_id: str) -> None:
        if session := self.sessions.get(session_id):
            await session.disconnect()
        async with self.store:
            await self.store.delete(session_id)

    async def list_models(self) -> list[ModelInfo]:
        """What the provider of the client's model offers."""
        options = self._options
        return await list_models(model_of(options), base_url=options.base_url, api_key=options.api_key)

    async def stored_events(self, session_id: str, after: int = 0) -> list[SessionEvent]:
        """Every stored event above the cursor, ephemeral ones too, without opening the session."""
        async with self.store:
            return [
                event async for event in read_events(self.store, await self.store.info(session_id), after)
            ]

    async def watch(self, session_id: str, after: int = 0) -> AsyncIterator[list[SessionEvent]]:
        """Batches of the events above the cursor, for ever, whichever process drives the session."""
        async with self.store:
            info = await self.store.info(session_id)
            while True:
                session = self.sessions.get(session_id)
                if events := (session and await session.read(after)) or await read_page(
                    self.store, info, after
                ):
                    after = events[-1].cursor
                    yield events
                else:
                    await self.store.wait(session_id, after)
