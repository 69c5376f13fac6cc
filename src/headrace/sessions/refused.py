"""Keeps what a provider refused in one prompt from failing every later one.

A status such as 400 may also mean an empty account or a wrong setting. So nothing is left out of the history
until a request has failed with it, and has then succeeded without it.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from ..core.capability import AbstractCapability
from ..core.context import RunContext
from ..core.journal import Journal, JournalRecord
from ..core.model import ModelRequestContext
from ..exceptions import ContentBlockedError, ContextTooLongError, ModelError
from ..messages import (
    ModelMessage,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    ToolReturnPart,
    UserContent,
    UserPromptPart,
)

LEFT_OUT = "[Left out, because the model's provider refused it.]"
KEPT_OF_REFUSED_TEXT = 20_000


class LeftOut(JournalRecord, frozen=True, tag="left_out"):
    all_text: bool
    """Otherwise only files go, and the end of long text."""

    def applied_to(self, journal: Journal) -> list[ModelMessage]:
        """The provider took all up to its latest response, so the fault is in what came after that."""
        messages = list(journal.messages)
        for index in reversed(range(len(messages))):
            if not isinstance(request := messages[index], ModelRequest):
                break
            if request.state == "complete" and index < journal.run_start:
                messages[index] = replace(request, parts=[*map(self._part, request.parts)])
        return messages

    def _part(self, part: ModelRequestPart) -> ModelRequestPart:
        if isinstance(part, UserPromptPart):
            items = [part.content] if isinstance(part.content, str) else part.content
            return replace(part, content="\n".join(map(self._item, items)))
        if isinstance(part, ToolReturnPart):
            text = part.model_response_str()
            if (reduced := "\n".join([self._item(text), *map(self._item, part.files)])) != text:
                return replace(part, content=reduced, files=())
        return part

    def _item(self, item: UserContent) -> str:
        if self.all_text or not isinstance(item, str):
            return LEFT_OUT
        return item if len(item) <= KEPT_OF_REFUSED_TEXT else f"{item[:KEPT_OF_REFUSED_TEXT]}\n{LEFT_OUT}"


def follows_a_request(journal: Journal) -> bool:
    """Whether the last request before this run got no response. Only then is `TryWithout` of any use."""
    return journal.run_start > 0 and isinstance(journal.messages[journal.run_start - 1], ModelRequest)


class TryWithout(AbstractCapability[Any]):
    def __init__(self, enter: Callable[[LeftOut], None]) -> None:
        self._enter = enter

    async def wrap_model_request(
        self,
        ctx: RunContext[Any],
        *,
        request_context: ModelRequestContext,
        handler: Callable[[ModelRequestContext], Awaitable[ModelResponse]],
    ) -> ModelResponse:
        try:
            return await handler(replace(request_context))
        except ModelError as error:
            record = LeftOut(all_text=isinstance(error, ContentBlockedError))
            about_content = isinstance(error, ContextTooLongError) or error.status_code in (
                400,
                413,
                415,
                422,
            )
            reduced = record.applied_to(ctx.conversation.journal)
            if not (record.all_text or about_content) or reduced == ctx.messages:
                raise
        response = await handler(replace(request_context, messages=reduced))
        self._enter(record)
        return response
