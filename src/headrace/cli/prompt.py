"""The prompt of `run` and `events`: the argument, followed by what is piped in."""

from __future__ import annotations

import select
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from .pipeline import is_fed_by_a_pipeline

MAX_BYTES = 32 << 20
SECONDS_TO_BEGIN = 3

_ADVICE = "Put - after the prompt to wait for the input, or </dev/null if there is none."
_CAME_LATE = f"Standard input began after the prompt had gone, so the model never saw it. {_ADVICE}"


def prompt_argument(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets the whole text as `prompt`."""

    @click.argument("prompt", required=False)
    @click.argument("dash", required=False, type=click.Choice(["-"]), metavar="[-]")
    @wraps(command)
    def with_prompt(prompt: str | None, dash: str | None, **others: Any) -> None:
        texts = [] if prompt in (None, "-") else [prompt]
        is_piped = bool(sys.stdin) and not sys.stdin.isatty()
        is_idle = is_piped and bool(texts) and not dash and not _begins_to_come()
        if sys.stdin and (dash or prompt == "-" or (is_piped and not is_idle)):
            texts.append(_read_input())
        if not (whole := "\n\n".join(text for text in texts if text and not text.isspace())):
            raise click.UsageError("Give a prompt, as an argument or on standard input.")
        try:
            command(prompt=whole, **others)
        except SystemExit as ending:
            if is_idle and not ending.code and _is_readable(0) and sys.stdin.buffer.read(1):
                raise click.ClickException(_CAME_LATE) from None
            raise

    return with_prompt


def _begins_to_come() -> bool:
    """A command before us in a pipeline may take its time. Our caller may just have left the pipe open."""
    if _is_readable(SECONDS_TO_BEGIN) or is_fed_by_a_pipeline(sys.stdin.fileno()):
        return True
    click.echo(f"Standard input is open but idle, so the prompt goes alone. {_ADVICE}", err=True)
    return False


def _is_readable(seconds: float) -> bool:
    try:
        return bool(select.select([sys.stdin], [], [], seconds)[0])
    except OSError:  # A stream that cannot be polled is simply read.
        return True


def _read_input() -> str:
    data = sys.stdin.buffer.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise click.UsageError(f"Standard input may be at most {MAX_BYTES >> 20} MiB.")
    return as_text(data)


def as_text(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise click.UsageError("Standard input is not UTF-8 text.") from None
