"""The one loop: prompt, model request, tools, and round again until there is an answer."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ..exceptions import ModelRetry, PromptBlocked
from ..messages import (
    ModelRequest,
    ModelResponse,
    PromptSteered,
    RetryFeedbackPart,
    TurnEnd,
    TurnStart,
    UserPromptPart,
)
from .capability import using
from .model_call import call_model
from .retries import answer_context, reject_answer
from .tool_calls import Answer, run_tool_calls

if TYPE_CHECKING:
    from .run import Run


async def take_steps(run: Run) -> Any:
    for earlier in run.prompts[:-1]:
        with suppress(PromptBlocked):  # It has had its outcome already, so it must not fail this one.
            await accept_prompt(run, earlier)
    if run.prompts:
        await accept_prompt(run, run.prompts[-1])
    while True:
        answer = await _take_turn(run)
        if answer:
            for capability in using(run.capabilities, "before_stop"):
                await capability.before_stop(run.ctx, output=answer.value)
            if not run.inbox:
                return answer.value


async def accept_prompt(run: Run, prompt: UserPromptPart) -> None:
    for capability in using(run.capabilities, "before_prompt"):
        prompt = await capability.before_prompt(run.ctx, prompt=prompt)
    run.conversation.add(ModelRequest([prompt], run.instructions))


async def _take_turn(run: Run) -> Answer | None:
    conversation, limits = run.conversation, run.config.limits
    await run.checkpoint()
    while conversation.steering:
        with suppress(PromptBlocked):  # It then waits its turn, and fails alone.
            await accept_prompt(run, prompt := conversation.steering.pop(0))
            run.record(PromptSteered(prompt))
    while run.inbox:
        conversation.add(ModelRequest([run.inbox.pop(0)], run.instructions))
    await run.pause()
    limits.check_request(run.usage)

    run.ctx.run_step = turn = run.ctx.run_step + 1
    run.record(TurnStart(turn, len(conversation.messages)))
    try:
        response = await call_model(run)
        conversation.add(response)
        limits.check_spending(run.usage)
        await run.pause()
        if response.tool_calls:
            return await run_tool_calls(run, response)
        return None if response.state == "suspended" else await _read_answer(run, response)
    finally:
        run.record(TurnEnd(turn))


async def _read_answer(run: Run, response: ModelResponse) -> Answer | None:
    try:
        return Answer(await run.config.output.from_text(answer_context(run), response))
    except ModelRetry as retry:
        attempt = reject_answer(run, response, retry.message)
        run.conversation.add(ModelRequest([RetryFeedbackPart(retry.message, attempt)], run.instructions))
        return None
