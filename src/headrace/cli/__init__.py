"""The `headrace` command."""

from __future__ import annotations

import logging
import sys
from importlib import import_module
from typing import Any

import click

from ..exceptions import HeadraceError
from .safe_text import printable

COMMANDS = ("run", "chat", "events", "sessions", "serve", "voice")


class Commands(click.Group):
    """Each command is a module of its name, imported only when it is used."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return getattr(import_module(f".{cmd_name}", __name__), cmd_name) if cmd_name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except HeadraceError as error:
            raise click.ClickException(printable(str(error))) from error
        except KeyboardInterrupt:
            sys.exit(130)


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        cause = f": {record.exc_info[1]}" if record.exc_info else ""
        return printable(f"{record.levelname.title()}: {record.getMessage()}{cause}")


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="headrace")
def main() -> None:
    """Run LLM agents, and watch every event of the run."""
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine())
    logging.getLogger("headrace").handlers = [handler]
