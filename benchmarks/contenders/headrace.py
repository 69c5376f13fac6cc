"""Headrace. `query()` and sessions keep their defaults: built-in tools, permissions and the SQLite store."""

from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

import headrace

from . import MODELS, Run, Show, Tools, read_snapshots


def new_agent(dialect: str, **options: Any) -> Any:
    limits = headrace.UsageLimits(request_limit=None)
    return headrace.Agent(f"{dialect}:{MODELS[dialect]}", usage_limits=limits, **options)


def agent(dialect: str, tools: Tools, *capabilities: Any) -> Run:
    from headrace import PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta

    agent = new_agent(dialect, tools=tools, capabilities=capabilities)

    async def run(prompt: str, show: Show) -> str:
        async with agent.run_stream_events(prompt) as events:
            async for event in events:
                if isinstance(event, PartDeltaEvent):
                    if isinstance(event.delta, TextPartDelta):
                        show(event.delta.content_delta)
                elif isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                    show(event.part.content)
        return event.result.output

    return run


def face_options(dialect: str, tools: Tools) -> dict[str, Any]:
    # An empty list would turn the built-in tools off.
    return {"model": f"{dialect}:{MODELS[dialect]}", "tools": tools or None}


def query(dialect: str, tools: Tools) -> Run:
    options = headrace.AgentOptions(**face_options(dialect, tools), include_partial_messages=True)

    async def run(prompt: str, show: Show) -> str:
        async for message in headrace.query(prompt=prompt, options=options):
            if message.type == "stream_event" and message.event["type"] == "content_block_delta":
                show(message.event["delta"].get("text", ""))
        if message.is_error:
            raise RuntimeError(message)
        return message.result

    return run


def session(dialect: str, tools: Tools) -> Run:
    client, delta = headrace.Client(), headrace.SessionEventType.ASSISTANT_MESSAGE_DELTA

    async def run(prompt: str, show: Show) -> str:
        def on_event(event: Any) -> None:
            if event.type is delta:
                show(event.data.delta_content)

        async with await client.create_session(**face_options(dialect, tools), streaming=True) as session:
            session.on(on_event)
            reply = await session.send_and_wait(prompt)
        return reply.data.content

    return run


def run_stream(dialect: str, tools: Tools) -> Run:
    agent = new_agent(dialect, tools=tools)

    async def run(prompt: str, show: Show) -> str:
        async with agent.run_stream(prompt) as result:
            async for delta in result.stream_text(delta=True, debounce_by=None):
                show(delta)
            return await result.get_output()

    return run


async def pass_on(ctx: Any, events: AsyncIterable[Any]) -> AsyncIterator[Any]:
    async for event in events:
        yield event


async def watch(ctx: Any, events: AsyncIterable[Any]) -> None:
    async for _ in events:
        pass


def with_handlers(dialect: str, tools: Tools, *handlers: Any) -> Run:
    from headrace.capabilities import ProcessEventStream

    return agent(dialect, tools, *map(ProcessEventStream, handlers))


def processor(dialect: str, tools: Tools) -> Run:
    return with_handlers(dialect, tools, pass_on)


def observer(dialect: str, tools: Tools) -> Run:
    return with_handlers(dialect, tools, watch)


def three_observers(dialect: str, tools: Tools) -> Run:
    return with_handlers(dialect, tools, watch, watch, watch)


def redact(dialect: str, tools: Tools) -> Run:
    """Nothing in the reply matches, but many words could be the start of a match."""
    from headrace.capabilities import Redact

    patterns = [r"sk-[A-Za-z0-9]{20,}", r"\b\d{3}-\d{2}-\d{4}\b", r"[\w.+-]+@[\w-]+\.[\w.]+"]
    return agent(dialect, tools, Redact(patterns=patterns, secrets=["correct horse battery staple"]))


def snapshots(output_type: type) -> Run:
    return read_snapshots(new_agent("openai-chat", output_type=output_type))
