"""The options and the signal handling that the commands share."""

from __future__ import annotations

import asyncio
import re
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, get_args

import click

from ..capabilities.permissions import PermissionMode, Sandbox
from ..core.signals import handling
from ..exceptions import UserError
from ..faces.options import NAMES, AgentOptions, listed, overlay
from ..faces.session import Client
from .agent_source import load_options
from .log import log_to_stderr
from .settings import ADDED, with_settings

TIMED_OUT = 124
INTERRUPTED = 130

# A rule such as `Bash(git log *)` may hold spaces and commas.
_RULE = re.compile(r"(?:[^,\s(]|\((?:[^()]|\([^()]*\))*\)?)+")


def rules_in(text: str) -> list[str]:
    return _RULE.findall(text)


def split_rules(ctx: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[str]:
    return [rule for value in values for rule in rules_in(value)]


store_option = click.option(
    "--store", metavar="WHERE", help="A SQLite file, 'memory', or a postgresql:// or redis:// URL."
)

_AGENT_OPTIONS = [
    click.option("-m", "--model", help="provider:name. By default HEADRACE_MODEL, then the embedded model."),
    click.option("--agent", metavar="FILE", help="An agent spec (YAML or JSON), or module:name of an Agent."),
    click.option("--cwd", type=click.Path(exists=True, file_okay=False), help="The project folder."),
    click.option("--instructions", help="Added to the system prompt."),
    click.option(
        "--allowed-tools",
        multiple=True,
        callback=split_rules,
        help="Approve in advance, as in 'Edit,Bash(git log *)'.",
    ),
    click.option(
        "--disallowed-tools", multiple=True, callback=split_rules, help="Refuse, whatever else allows them."
    ),
    click.option("--permission-mode", type=click.Choice(get_args(PermissionMode))),
    click.option(
        "--sandbox/--no-sandbox", default=None, help="Confine commands, which then need no approval."
    ),
    click.option("--sandbox-network", is_flag=True, help="The same, and let them use the network."),
    click.option("--mcp-config", metavar="FILE", multiple=True, help="A file with mcpServers."),
    click.option("--max-turns", type=click.IntRange(min=1), help="The most model requests for one prompt."),
    click.option("--max-budget-usd", type=click.FloatRange(min=0), help="The most that one prompt may cost."),
    store_option,
]
_PERSONAL_OPTIONS = [
    click.option("-r", "--resume", metavar="ID", help="Go on with a stored session."),
    click.option(
        "-c", "--continue", "continue_conversation", is_flag=True, help="Go on with this folder's latest."
    ),
    click.option("--fork-session", is_flag=True, help="With --resume or --continue: go on in a copy."),
    click.option(
        "--timeout",
        metavar="SECONDS",
        type=click.FloatRange(0, 1e9, min_open=True),
        help="Stop a prompt that takes longer.",
    ),
    click.option("--no-settings", is_flag=True, help="Do not read your settings file."),
]


def agent_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the shared options. The command gets them, and any other field of `AgentOptions`, as `options`."""

    @wraps(command)
    def with_options(
        agent: str | None,
        sandbox: bool | None,
        sandbox_network: bool,
        mcp_config: tuple[str, ...],
        no_settings: bool = True,
        **given: Any,
    ) -> None:
        served = click.get_current_context().command.name == "serve"
        loaded = load_options(agent, served=served) if agent else None
        resuming = bool(given.get("resume") or given.get("continue_conversation"))
        options = (loaded or AgentOptions()) if no_settings else with_settings(loaded, resuming=resuming)
        log_to_stderr(listed(options.capabilities))
        chosen = {name: given.pop(name) for name in given.keys() & NAMES}
        changes = {
            name: value for name, value in chosen.items() if value is not False and value not in (None, [])
        }
        if "resume" in changes:
            changes["resume"] = whole_id(changes.get("store", options.store), changes["resume"])
        if sandbox is False:
            changes["sandbox"] = False
        elif sandbox or sandbox_network:
            own = Sandbox.of(options.sandbox) or Sandbox()
            changes["sandbox"] = Sandbox(own.network or sandbox_network, own.readable)
        for path in mcp_config:
            from .mcp_config import read_mcp_config

            changes["mcp_servers"] = {
                **changes.get("mcp_servers", options.mcp_servers or {}),
                **read_mcp_config(path),
            }
        command(options=overlay(options, changes, adding=ADDED), **given)

    return _with(_AGENT_OPTIONS, with_options)


def personal_options(command: Callable[..., None]) -> Callable[..., None]:
    """For a command that only the user talks to. It reads their settings, and gets `timeout`."""
    return _with(_PERSONAL_OPTIONS, command)


def _with(options: list[Any], command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(options):
        command = option(command)
    return command


def keywords(options: AgentOptions) -> dict[str, Any]:
    """For `Client(...)`."""
    return {name: getattr(options, name) for name in NAMES}


def whole_id(store: Any, start: str) -> str:
    return asyncio.run(find_id(Client(store=store), start))


async def find_id(client: Client, start: str) -> str:
    """The id of the one session that starts so."""
    ids = [info.session_id for info in await client.list_sessions()]
    matches = [start] if start in ids else [id for id in ids if start and id.startswith(start)]
    if len(matches) > 1:
        raise UserError(f"{len(matches)} sessions start with {start!r}. Give more of the id.")
    return matches[0] if matches else start


@contextmanager
def on_interrupt(stop: Callable[[], object]) -> Iterator[None]:
    """Ctrl-C, or being told to end, calls `stop` on the event loop. A second time, it is not caught."""
    loop = asyncio.get_running_loop()
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]

    def handle(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        loop.call_soon_threadsafe(stop)

    with handling([each for each in numbers if signal.getsignal(each) is not signal.SIG_IGN], handle):
        yield


class TimeLimit:
    """Calls `stop` when a prompt has had the seconds of `--timeout`."""

    def __init__(self, seconds: float | None, stop: Callable[[], object]) -> None:
        self._seconds = seconds
        self._stop = stop
        self._timer: asyncio.TimerHandle | None = None
        self.passed = False
        self.message = f"Error: the prompt took more than {seconds or 0:g} seconds (--timeout)."

    def start(self) -> None:
        self.cancel()
        if self._seconds:
            self._timer = asyncio.get_running_loop().call_later(self._seconds, self._pass)

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _pass(self) -> None:
        self.passed = True
        self._stop()


@contextmanager
def stopping(stop: Callable[[], object], timeout: float | None) -> Iterator[TimeLimit]:
    """Around one prompt, which ends at Ctrl-C or when its time is up."""
    (limit := TimeLimit(timeout, stop)).start()
    try:
        with on_interrupt(stop):
            yield limit
    finally:
        limit.cancel()
