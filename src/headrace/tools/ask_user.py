"""AskUser, with which the model puts a question to the user, and waits for the answer."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import cache
from typing import Any, TypeAlias, TypedDict

from ..core import questions
from ..core.context import RunContext
from ..core.journal import Answer, OpenCall
from ..core.run import run_of
from ..core.tasks import without_blocking
from ..core.tool import Tool
from ..exceptions import CallDeferred, ToolError, UserError
from ..messages import Question, ToolCallPart
from ..messages.questions import Answerer

NAME = "AskUser"
DESCRIPTION = """\
Ask the user one question, and wait for the answer. Use it only when you cannot go on without their decision \
or knowledge. `choices` are answers that they can pick, though they may also write their own.\
"""


class UserInputRequest(TypedDict):
    question: str
    choices: list[str]
    allowFreeform: bool


UserInputResponse: TypeAlias = str | Mapping[str, Any]
UserInputHandler: TypeAlias = Callable[
    [UserInputRequest, dict[str, str]], UserInputResponse | Awaitable[UserInputResponse]
]


@cache
def ask_user_tool() -> Tool:
    async def ask_user(ctx: RunContext[Any], question: str, choices: list[str] | None = None) -> str:
        if not run_of(ctx).root.config.on_user_input_request:
            raise CallDeferred(kind="question")  # It waits in the session, for any process to answer.
        return await _ask(ctx, question, choices, while_running=False)

    # One question at a time, and no limit on how long a person may think.
    return Tool(ask_user, name=NAME, description=DESCRIPTION, idempotent=True, sequential=True, timeout=1e9)


async def ask_while_running(
    ctx: RunContext[Any], question: str, choices: list[str] | None = None
) -> str | None:
    """For a tool that needs an answer in the middle of its work. None if there is nobody to ask."""
    run, root = run_of(ctx), run_of(ctx).root
    has_viewers = root.in_session and root.config.takes_answers and "question" in root.config.waits_for
    if not (root.config.on_user_input_request or has_viewers):
        return None
    try:
        return await _ask(ctx, question, choices, while_running=True)
    except asyncio.CancelledError:
        # A tool that gives up on its question goes on, and a late answer must not pass for its next one's.
        call = run.journal.call(ctx.tool_call_id)
        if call and call.question and not run.lifetime.stopping:
            run.conversation.add(Answer(call.question.request_id, outcome="interrupted"))
            questions.conclude(run, call)
        raise


async def _ask(ctx: RunContext[Any], text: str, choices: list[str] | None, *, while_running: bool) -> str:
    run, args = run_of(ctx), {"question": text, **({"choices": choices} if choices else {})}
    part = ToolCallPart(ctx.tool_name or NAME, args, ctx.tool_call_id or "")
    call = run.journal.call(part.tool_call_id) or OpenCall(part, started=True)
    id, handler = questions.request_id(run, call), run.root.config.on_user_input_request
    answerer: Answerer = "callback" if handler else "user"
    question = Question(
        id, "question", part.tool_call_id, part.tool_name, args, answerer, while_running=while_running
    )
    await questions.ask(run, call, question)
    if handler:
        request = UserInputRequest(question=text, choices=choices or [], allowFreeform=True)
        given = await without_blocking(handler, request, {"session_id": run.root.conversation.id})
        answer = given.get("answer") if isinstance(given, Mapping) else given
        if not isinstance(answer, str):
            raise UserError(f'on_user_input_request must return a str or {{"answer": str}}, not {given!r}')
        run.conversation.add(Answer(id, answer))
    else:
        received = await questions.answer_to(run, call)
        questions.raise_if_denied(run, call)
        if received.outcome != "success":
            questions.conclude(run, call)
            raise ToolError(f"The question was not answered: {received.content}")
        answer = received.content
    questions.conclude(run, call)
    return str(answer)
