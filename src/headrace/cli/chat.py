"""`headrace chat`: a conversation whose input line stays open while the reply streams."""

from __future__ import annotations

import asyncio
import re
import shlex
import sys
from typing import Any

import click
from prompt_toolkit.patch_stdout import patch_stdout

from ..core.tasks import in_thread
from ..faces.options import AgentOptions, listed
from ..faces.session import Client
from ..stores.sqlite_file import remove_old_chat_history
from .chat_commands import Chat
from .common import agent_options, keywords, personal_options
from .input_line import InputLine
from .prompt import as_text
from .run import answer
from .safe_text import spelled_out
from .screen import Screen
from .transcript import Transcript

WELCOME = "/help lists the commands, @ attaches a file, Esc stops the model and Ctrl-D leaves."
_URL_PASSWORD = re.compile(r"(?<=://)([^:/]*:).*(?=@)|(password=)[^&]*", re.I)


@click.command()
@agent_options
@personal_options
def chat(options: AgentOptions, timeout: float | None) -> None:
    """Talk with an agent. When piped, each line of input is a prompt."""
    remove_old_chat_history()
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    sys.exit(asyncio.run((_converse if interactive else _answer_lines)(options, timeout)))


async def _answer_lines(options: AgentOptions, timeout: float | None) -> int:
    transcript = Transcript()
    async with Client(**keywords(options)) as client:
        session = await client.create_session(streaming=True, wait_for_answers=False)
        while not transcript.exit_code and (line := await in_thread(sys.stdin.buffer.readline)):
            if prompt := as_text(line).strip():
                await answer(session, prompt, transcript, timeout)
    return transcript.exit_code


async def _converse(options: AgentOptions, timeout: float | None) -> int:
    screen = Screen(shows_prompts=True)
    async with Client(**keywords(options)) as client:
        await (talk := Chat(client, options, screen, timeout)).open()
        screen.note(WELCOME)
        with patch_stdout(raw=True):
            await InputLine(talk).serve()
        talk.session.interrupt()  # Leaving stops a turn that waits for an answer too.
    again = _same_command(
        resume=talk.session.session_id, continue_conversation=False, fork_session=False, **talk.changes
    )
    # The console would break it into lines, of which a shell would run the first without the rest.
    click.secho(f"To go on: {spelled_out(again)}", dim=True, err=True)
    return 0


def _same_command(**changes: Any) -> str:
    """The command that is running, with these values for its options. It holds no password."""
    context = click.get_current_context()
    values = context.params | changes
    if values["store"]:
        values["store"] = _URL_PASSWORD.sub(r"\1\2PASSWORD", values["store"])
    words = ["headrace", "chat"]
    for option in context.command.params:
        for value in listed(values.get(option.name or "")):
            if value is False:
                words += option.secondary_opts
            else:
                words += [option.opts[-1]] if value is True else [option.opts[-1], str(value)]
    return shlex.join(words)
