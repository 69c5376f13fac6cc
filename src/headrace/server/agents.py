"""Which agent a server runs for a user, and how it knows its own sessions from another agent's."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal, TypeAlias

import msgspec

from ..core.config import RunConfig
from ..core.store import SessionInfo, Store
from ..core.tasks import without_blocking
from ..exceptions import UserError
from ..faces.agent import Agent
from ..faces.assemble import assemble
from ..faces.opening import open_session
from ..faces.options import DEFAULTS, AgentOptions, overlay
from ..messages.questions import Answerer
from ..sessions.driver import Driver
from ..stores import open_store

AgentFor: TypeAlias = Callable[[Any], Agent[Any, Any] | Awaitable[Agent[Any, Any]]]
BuiltinApprover: TypeAlias = Literal["owner", "staff", "user"]

_UNNAMED = "(unnamed) "


class ServedAgent(msgspec.Struct):
    """The agent as one user has it."""

    agent: Agent[Any, Any] | None
    options: AgentOptions
    identity: str
    builtin_approver: Answerer | None
    """Who may approve a built-in tool in this user's sessions."""

    def has_run(self, info: SessionInfo) -> bool:
        """Whether the session is this agent's. An unnamed one is still itself if one thing has changed."""
        if not (info.host and info.host.startswith(_UNNAMED) and self.identity.startswith(_UNNAMED)):
            return info.host == self.identity
        (_, told, *tools), (_, told_now, *tools_now) = info.host.split(), self.identity.split()
        if told != told_now:
            return bool(tools) and tools == tools_now
        return tools == tools_now or ({*tools} < {*tools_now} and told != _digest([]))

    async def open(
        self, store: Store, chat_id: str | None = None, host: str | None = None, **options: Any
    ) -> Driver:
        return await open_session(
            store,
            overlay(self.options, options),
            listened=True,
            host=host or self.identity,
            chat_id=chat_id,
            agent=self.agent,
            builtin_approver=self.builtin_approver,
            deps_type=self.agent and self.agent.deps_type,
        )


class Agents:
    def __init__(
        self,
        source: Agent[Any, Any] | AgentFor | None,
        options: Mapping[str, Any],
        builtin_approver: BuiltinApprover,
    ) -> None:
        if builtin_approver not in ("owner", "staff", "user"):
            raise UserError(f"builtin_approver must be 'owner', 'staff' or 'user', not {builtin_approver!r}")
        if not (source is None or isinstance(source, Agent) or callable(source)):
            raise UserError(f"Give Server an Agent, or a function from a user's id to one, not {source!r}")
        self._source = source
        self._options = options
        self._users_approver = None if builtin_approver == "owner" else builtin_approver
        # A mistake shows at start-up, and not to the first caller.
        self.store = open_store(
            self._served(source if isinstance(source, Agent) else None, None).options.store
        )

    async def for_user(self, user: str | None) -> ServedAgent:
        if self._source is None or isinstance(self._source, Agent):
            return self._served(self._source, user)
        if not isinstance(agent := await without_blocking(self._source, user), Agent):
            raise TypeError(f"The function that Server was given must return an Agent, not {agent!r}")
        if agent.options.store is not None and self._options.get("store") is None:
            raise UserError(
                "All users' sessions are in one store, so give `store` to Server, not to each agent."
            )
        return self._served(agent, user)

    def _served(self, agent: Agent[Any, Any] | None, user: str | None) -> ServedAgent:
        options = overlay(agent.options if agent else AgentOptions(), self._options)
        one_session = options.session_id, options.resume, options.continue_conversation, options.fork_session
        if any([*one_session, options.resume_session_at, options.user]):
            raise UserError("A server has many sessions, so it takes no option that names one, or its user.")
        waits = options.wait_for_answers is not False
        options = overlay(
            options, {"user": user, "include_partial_messages": True, "wait_for_answers": waits}
        )
        if user is not None and options.builtin_tools is None and options.cwd is None:
            options.builtin_tools = False  # They would read the server's own folder to anyone who signs in.
        approver: Answerer | None = "user" if user is None else self._users_approver
        return ServedAgent(agent, options, self._identity(assemble(options)), approver)

    def _identity(self, config: RunConfig) -> str:
        """Its name. Without one, whatever is likeliest to tell it from others and to outlast a deploy."""
        if config.name != DEFAULTS["name"]:
            return config.name
        if inspect.isfunction(factory := self._source) and factory.__name__ != "<lambda>":
            # Every script is `__main__`, so its file tells it from another.
            file = inspect.getmodulename(factory.__code__.co_filename)
            return f"{factory.__module__.replace('__main__', file or '')}.{factory.__qualname__}"
        own = [
            tool.name for tool in config.tools if not tool.function.__module__.startswith("headrace.tools")
        ]
        told = [each for each in config.instructions if isinstance(each, str)]
        return _UNNAMED + " ".join([_digest(told), *sorted(map(_digest, own))])


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]
