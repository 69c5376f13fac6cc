"""Makes, finds and closes sessions."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Self, Unpack

from msgspec.structs import replace

from ...capabilities.permissions.decisions import as_answer
from ...core.store import SessionInfo, SessionQuery, Store, not_found
from ...exceptions import SessionBusy, SessionNotFound, UserError
from ...models import ModelInfo, list_models
from ...sessions import unattended
from ...sessions.commands import Delete, Respond
from ...sessions.engines import tell_durable_run
from ...sessions.host import Host
from ...sessions.narrowing import SessionEvent
from ...sessions.questions import OpenQuestion, open_questions
from ...sessions.spending import Spending, spending_of
from ...sessions.stored import read_events
from ...stores import open_store
from ..assemble import model_of
from ..opening import open_session
from ..options import AgentOptions, DepsT, Options, listed, overlay
from .session import Session, SessionEventHandler

if TYPE_CHECKING:
    from ..agent import Agent

__all__ = ["Client", "OpenQuestion"]


class SessionOptions(Options[DepsT], total=False):
    agent: Agent[DepsT, Any] | None
    streaming: bool | None
    """Whether there are delta events. Another name for `include_partial_messages`."""
    on_event: SessionEventHandler | None


class Client:
    """Leaving `async with` closes every session that is still open."""

    def __init__(self, **defaults: Unpack[Options]) -> None:
        """`defaults` are fields of `AgentOptions`, such as `store` or `model`, for all its sessions."""
        self._options = overlay(AgentOptions(), defaults)
        self.store = open_store(self._options.store)
        self._defaults: dict[str, Any] = {**defaults, "store": self.store}
        if self._options.store is None:
            del self._defaults["store"]  # An agent may then name its own.
        self.sessions: dict[str, Session] = {}
        """Those that are open, by id."""
        self._host = Host(self.store)
        self._elsewhere: dict[str, Host] = {}  # For sessions that it made in another store.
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

    def _host_of(self, session_id: str) -> Host:
        return self._elsewhere.get(session_id, self._host)

    @asynccontextmanager
    async def _reaching(self, session_id: str) -> AsyncIterator[tuple[Host, SessionInfo]]:
        """To a client that has a user, another user's session looks like none."""
        async with (host := self._host_of(session_id)).store:
            if self._options.user not in (None, (info := await host.store.info(session_id)).user):
                raise not_found(session_id)
            yield host, info

    @asynccontextmanager
    async def _finding(
        self, query: SessionQuery, session_id: str | None = None
    ) -> AsyncIterator[tuple[Store, list[SessionInfo]]]:
        if session_id:
            async with self._reaching(session_id) as (host, info):
                yield host.store, [info]
            return
        async with self.store:
            yield self.store, await self.store.find(replace(query, user=self._user_for(query.user)))

    def _user_for(self, asked: str | None) -> str | None:
        if (own := self._options.user) and asked not in (None, own):
            raise UserError(f"This client is for the user {own!r}, and cannot reach another's sessions.")
        return own or asked

    async def create_session(self, **options: Unpack[SessionOptions[DepsT]]) -> Session:
        """The options override those of the client, and then the agent's."""
        agent, on_event = options.pop("agent", None), options.pop("on_event", None)
        if (streaming := options.pop("streaming", None)) is not None:
            options["include_partial_messages"] = streaming
        chosen = overlay(agent.options if agent else AgentOptions(), {**self._defaults, **options})
        chosen.user = self._user_for(chosen.user)
        store = self._host_of(chosen.resume or "").store if chosen.store is None else open_store(chosen.store)
        # A tool without a function is there for the program to answer.
        waits: dict[str, Any] = (
            {"waits_for": ("external", "question")} if chosen.wait_for_answers is None else {}
        )
        driver = await open_session(
            store, chosen, listened=True, agent=agent, deps_type=agent and agent.deps_type, **waits
        )
        if store is not self._host_of(driver.session_id).store:
            self._elsewhere[driver.session_id] = Host(store)
        session = Session(driver, self._host_of(driver.session_id), self._forget)
        self.sessions[session.session_id] = session
        if on_event:
            session.on(on_event)
        return session

    async def resume_session(
        self, session_id: str = "", /, **options: Unpack[SessionOptions[DepsT]]
    ) -> Session:
        """Takes what `create_session` takes. Give the model and the tools again."""
        if not (session_id := session_id or options.pop("session_id", None) or ""):
            raise SessionNotFound("resume_session() needs a session id")
        options["resume"] = session_id
        return await self.create_session(**options)

    def _forget(self, session: Session) -> None:
        if self.sessions.get(session.session_id) is session:
            del self.sessions[session.session_id]

    async def fork_session(
        self, session_id: str, new_id: str | None = None, *, up_to_message_id: str | None = None
    ) -> str:
        """The id of a copy, which `resume_session` opens. With a message's id, the copy ends after that."""
        async with self._reaching(session_id) as (host, _):
            copy = await unattended.fork(host.store, session_id, new_id, up_to_message_id)
        if host is not self._host:
            self._elsewhere[copy] = host
        return copy

    async def list_sessions(
        self,
        *,
        cwd: str | None = None,
        user: str | None = None,
        search: str | None = None,
        limit: int | None = None,
        before: SessionInfo | None = None,
    ) -> list[SessionInfo]:
        """The most recently used first. `search` looks in titles, and `before` is the last of a page."""
        place = (before.modified, before.session_id) if before else None
        return await self._find(SessionQuery(cwd=cwd, user=user, text=search, limit=limit, before=place))

    async def _find(self, query: SessionQuery) -> list[SessionInfo]:
        async with self._finding(query) as (_, found):
            return found

    async def usage(
        self,
        session_id: str | None = None,
        *,
        user: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> Spending:
        """What one session, one user or everyone has used and cost, in all or in a period."""
        used = SessionQuery(user=user, since=since.timestamp() if since else None)
        async with self._finding(used, session_id) as (store, sessions):
            return await spending_of(store, sessions, since, until)

    async def get_session_metadata(self, session_id: str) -> SessionInfo:
        async with self._reaching(session_id) as (_, info):
            return info

    async def get_last_session_id(self, *, user: str | None = None) -> str | None:
        """Of this user's sessions, or of those without a user."""
        user = self._user_for(user)
        found = await self._find(SessionQuery(user=user, ownerless=user is None, limit=1))
        return found[0].session_id if found else None

    async def delete_session(self, session_id: str) -> None:
        """A server that has it open stops it first. Any other program that has makes this `SessionBusy`."""
        async with self._reaching(session_id) as (host, _):
            await host.route(session_id, Delete())
        self._elsewhere.pop(session_id, None)

    async def delete_user(self, user: str) -> int:
        """Delete all of a user's sessions, and say how many there were."""
        if not user:
            raise UserError("delete_user() needs a user's id")
        return await self._delete_all(SessionQuery(user=user))

    async def prune_sessions(self, older_than: timedelta) -> int:
        """Delete the sessions that have been unused for so long and are not open, and say how many."""
        unused = SessionQuery(before=(time.time() - older_than.total_seconds(), ""), unclaimed=True)
        return await self._delete_all(unused, SessionBusy)

    async def _delete_all(self, query: SessionQuery, *unless: type[Exception]) -> int:
        async with self._finding(query) as (store, found):
            deleted = await unattended.delete_all([self.delete_session(e.session_id) for e in found], *unless)
            await store.reclaim_space()
        return deleted

    async def list_questions(
        self, session_id: str | None = None, *, user: str | None = None
    ) -> list[OpenQuestion]:
        """The questions that wait for an answer: in one session, in a user's, or in all."""
        async with self._finding(SessionQuery(user=user, asking=True), session_id) as (store, sessions):
            return await open_questions(store, sessions)

    async def answer(
        self,
        session_id: str,
        request_id: str,
        answer: object,
        *,
        by: str | None = None,
        agent: Agent[Any, Any] | None = None,
    ) -> None:
        """Like `Session.answer`, whichever process has the session open, and also if none has.

        Args:
            agent: For a durable run. Its durability capability carries the answer.
        """
        respond = Respond(replace(as_answer(request_id, answer), by=by))
        async with self._reaching(session_id) as (host, info):
            if info.in_durable_run and not host.open(session_id):
                capabilities = listed((agent.options if agent else self._options).capabilities)
                await tell_durable_run(host.store, info, respond, capabilities)
            else:
                await host.route(session_id, respond)

    async def list_models(self) -> list[ModelInfo]:
        """What the provider of the client's model offers."""
        options = self._options
        return await list_models(model_of(options), base_url=options.base_url, api_key=options.api_key)

    async def stored_events(self, session_id: str, after: int = 0) -> list[SessionEvent]:
        """Every stored event above the cursor, ephemeral ones too, without opening the session."""
        async with self._reaching(session_id) as (host, info):
            return [event async for event in read_events(host.store, info, after)]

    async def watch(self, session_id: str, after: int = 0) -> AsyncIterator[list[SessionEvent]]:
        """Batches of the events above the cursor, for ever, whichever process drives the session."""
        async with self._reaching(session_id) as (host, info):
            feed = host.feed(info)
            while batch := await feed.read(after):
                after = batch.cursor
                yield list(batch.events)
