"""The same few replies in every dialect."""

from tests.loopback import chunk, deltas, events, finish, thinking


def item(index, done, *streamed):
    """A Responses item. Each delta is `(kind, text)`."""
    added = {
        k: v for k, v in done.items() if k not in ("arguments", "content", "summary", "encrypted_content")
    }
    return events(
        {"type": "response.output_item.added", "output_index": index, "item": added},
        *({"type": f"response.{k}.delta", "output_index": index, "delta": text} for k, text in streamed),
        {"type": "response.output_item.done", "output_index": index, "item": done},
    )


def ending(status="completed", **response):
    return events({"type": f"response.{status}", "response": {"id": "reply", "status": status, **response}})


def block(index, start, *changes):
    """An Anthropic content block."""
    return events(
        {"type": "content_block_start", "index": index, "content_block": start},
        *({"type": "content_block_delta", "index": index, "delta": change} for change in changes),
        {"type": "content_block_stop", "index": index},
    )


def stop(reason="end_turn", **usage):
    return events(
        {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}, {"type": "message_stop"}
    )


def parts(*content, usage=None, **candidate):
    """One Gemini event."""
    candidates = [{"content": {"role": "model", "parts": content}, **candidate}]
    return events({"responseId": "reply", "candidates": candidates, "usageMetadata": usage or {}})


def function(call_id, name, arguments):
    return {
        "type": "function_call",
        "id": f"fc_{call_id}",
        "call_id": call_id,
        "name": name,
        "arguments": arguments,
    }


def chat_call(index, name, arguments):
    return chunk(
        tool_calls=[{"index": index, "id": f"c{index}", "function": {"name": name, "arguments": arguments}}]
    )


SECRET = "c2VjcmV0"
"""The signature, or the encrypted reasoning."""
CORK = '{"port":"Cork"}'

ANSWER = {
    "openai-chat": deltas("Do", "ne.") + finish(),
    "openai-responses": item(0, {"type": "message"}, ("output_text", "Do"), ("output_text", "ne."))
    + ending(),
    "anthropic": block(0, {"type": "text", "text": ""}, {"text": "Do"}, {"text": "ne."}) + stop(),
    "google": parts({"text": "Do"}) + parts({"text": "ne."}, finishReason="STOP"),
}

ROUND = {
    "openai-chat": [
        *thinking("Two ", "ports."),
        *chunk(reasoning_details=[{"type": "reasoning.encrypted", "data": SECRET}]),
        *deltas("Looking ", "🌊"),
        *chat_call(0, "tide", CORK),
        *chat_call(1, "clock", ""),
        *chunk("tool_calls"),
        *events(
            {
                "usage": {
                    "prompt_tokens": 30,
                    "completion_tokens": 12,
                    "prompt_tokens_details": {"cached_tokens": 20},
                    "completion_tokens_details": {"reasoning_tokens": 4},
                }
            }
        ),
    ],
    "openai-responses": [
        *item(
            0,
            {
                "type": "reasoning",
                "id": "rs_1",
                "summary": [{"type": "summary_text", "text": "Two ports."}],
                "encrypted_content": SECRET,
            },
            ("reasoning_summary_text", "Two "),
            ("reasoning_summary_text", "ports."),
        ),
        *item(
            1,
            {"type": "message", "id": "msg_1", "phase": "commentary", "content": [{"text": "Looking 🌊"}]},
            ("output_text", "Looking "),
            ("output_text", "🌊"),
        ),
        *item(2, function("c0", "tide", CORK), ("function_call_arguments", CORK)),
        *item(3, function("c1", "clock", "")),
        *ending(
            usage={
                "input_tokens": 30,
                "output_tokens": 12,
                "input_tokens_details": {"cached_tokens": 20},
                "output_tokens_details": {"reasoning_tokens": 4},
            }
        ),
    ],
    "anthropic": [
        *events(
            {
                "type": "message_start",
                "message": {"id": "reply", "usage": {"input_tokens": 10, "cache_read_input_tokens": 20}},
            }
        ),
        *block(0, {"type": "thinking"}, {"thinking": "Two "}, {"thinking": "ports."}, {"signature": SECRET}),
        *block(1, {"type": "redacted_thinking", "data": SECRET}),
        *block(2, {"type": "text", "text": ""}, {"text": "Looking "}, {"text": "🌊"}),
        *block(3, {"type": "tool_use", "id": "c0", "name": "tide", "input": {}}, {"partial_json": CORK}),
        *block(4, {"type": "tool_use", "id": "c1", "name": "clock", "input": {}}),
        *stop("tool_use", output_tokens=12, output_tokens_details={"thinking_tokens": 4}),
    ],
    "google": [
        *parts({"text": "Two ", "thought": True}, {"text": "ports.", "thought": True}),
        *parts({"text": "Looking "}),
        *parts({"text": "🌊"}),
        *parts({"functionCall": {"name": "tide", "args": {"port": "Cork"}}, "thoughtSignature": SECRET}),
        *parts(
            {"functionCall": {"name": "clock"}},
            finishReason="STOP",
            usage={
                "promptTokenCount": 30,
                "cachedContentTokenCount": 20,
                "candidatesTokenCount": 8,
                "thoughtsTokenCount": 4,
            },
        ),
    ],
}

CUT_CALL = {
    "openai-chat": chat_call(0, "tide", "") + finish("length"),
    "openai-responses": item(0, function("c0", "tide", '{"po') | {"status": "incomplete"})
    + ending("incomplete", incomplete_details={"reason": "max_output_tokens"}),
    "anthropic": block(0, {"type": "tool_use", "id": "c0", "name": "tide"}) + stop("max_tokens"),
    "google": parts({"functionCall": {"name": "tide", "willContinue": True}}, finishReason="MAX_TOKENS"),
}

SEARCH = {
    "openai-responses": item(
        0,
        {
            "type": "web_search_call",
            "id": "ws",
            "status": "completed",
            "action": {"type": "search", "query": SECRET},
        },
    )
    + ending(),
    "anthropic": [
        *block(
            0,
            {"type": "server_tool_use", "id": "ws", "name": "web_search"},
            {"partial_json": f'{{"query":"{SECRET}"}}'},
        ),
        *block(1, {"type": "web_search_tool_result", "tool_use_id": "ws", "content": []}),
        *stop(),
    ],
    "google": parts(
        {"executableCode": {"language": "PYTHON", "code": SECRET}},
        {"codeExecutionResult": {"outcome": "OUTCOME_OK", "output": "1"}},
        finishReason="STOP",
    ),
}
