"""Keeps a history in the form that every provider accepts: each call is followed by its result."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from ..exceptions import UserError
from ..messages import ModelMessage, ModelRequest, ModelResponse, ToolCallPart, ToolReturnPart


def interrupted(call: ToolCallPart) -> ToolReturnPart:
    message = "The call was interrupted. It may have had some of its effects, or none."
    return ToolReturnPart(call.tool_name, message, call.tool_call_id, "interrupted")


def mended(messages: Iterable[ModelMessage]) -> list[ModelMessage]:
    """The history with each response's results straight after it, in call order.

    A call without a result is reported as interrupted, and a result without a call is left out.
    """
    turns: list[tuple[ModelResponse | None, list[ModelRequest]]] = [(None, [])]
    for message in messages:
        if isinstance(message, ModelResponse):
            turns.append((message, []))
        elif isinstance(message, ModelRequest):
            turns[-1][1].append(message)
        else:
            raise UserError("message_history must be a list of messages. Read JSON with messages_from_json.")

    history: list[ModelMessage] = []
    for response, requests in turns:
        if response:
            history.append(response)
        calls = response.tool_calls if response else []
        if calls and requests and _answers(requests[0], calls):
            history.append(requests.pop(0))
        elif calls:
            history.append(_gather(calls, requests))
        for request in requests:
            parts = [part for part in request.parts if not isinstance(part, ToolReturnPart)]
            if parts:
                history.append(
                    request if len(parts) == len(request.parts) else replace(request, parts=[*parts])
                )
    return history


def _answers(request: ModelRequest, calls: list[ToolCallPart]) -> bool:
    results = [part.tool_call_id for part in request.parts if isinstance(part, ToolReturnPart)]
    return results == [call.tool_call_id for call in calls]


def _gather(calls: list[ToolCallPart], requests: list[ModelRequest]) -> ModelRequest:
    results: defaultdict[str, list[ToolReturnPart]] = defaultdict(list)
    for request in requests:
        for part in request.parts:
            if isinstance(part, ToolReturnPart):
                results[part.tool_call_id].append(part)
    return ModelRequest(
        [
            results[call.tool_call_id].pop(0) if results[call.tool_call_id] else interrupted(call)
            for call in calls
        ]
    )
