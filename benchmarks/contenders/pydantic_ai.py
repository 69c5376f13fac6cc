"""Pydantic AI, through `Agent.run_stream_events`."""

from pydantic_ai import Agent, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta, UsageLimits

from . import MODELS, Run, Show, Tools, read_snapshots


def stream(dialect: str, tools: Tools) -> Run:
    agent, limits = Agent(f"{dialect}:{MODELS[dialect]}", tools=tools), UsageLimits(request_limit=None)

    async def run(prompt: str, show: Show) -> str:
        async with agent.run_stream_events(prompt, usage_limits=limits) as events:
            async for event in events:
                if isinstance(event, PartDeltaEvent):
                    if isinstance(event.delta, TextPartDelta):
                        show(event.delta.content_delta)
                elif isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                    show(event.part.content)
        return event.result.output

    return run


def snapshots(output_type: type) -> Run:
    return read_snapshots(Agent(f"openai-chat:{MODELS['openai-chat']}", output_type=output_type))
