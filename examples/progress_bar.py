"""A tool reports how far it has come with events of its own, and an observer draws them."""

import asyncio
from collections.abc import AsyncIterable
from dataclasses import dataclass

from rich.progress import Progress

from headrace import Agent, AgentStreamEvent, CustomEvent, ProcessEventStream, RunContext
from headrace.testing import TestModel


@dataclass
class IndexedEvent(CustomEvent):
    done: int
    total: int


async def index_documents(ctx: RunContext) -> str:
    """Add the documents to the search index."""
    total = 20
    for done in range(1, total + 1):
        await asyncio.sleep(0.02)
        await ctx.emit(IndexedEvent(done, total))
    return f"Indexed {total} documents."


async def draw(ctx: RunContext, events: AsyncIterable[AgentStreamEvent]) -> None:
    bars = {}
    with Progress() as progress:
        async for event in events:
            if isinstance(event, IndexedEvent):
                if event.tool_call_id not in bars:
                    bars[event.tool_call_id] = progress.add_task("Indexing", total=event.total)
                progress.update(bars[event.tool_call_id], completed=event.done)


# TestModel calls each tool and then answers. For a real model, give its name: "openai:gpt-5".
agent = Agent(TestModel(), tools=[index_documents], capabilities=[ProcessEventStream(draw)])
print(agent.run_sync("Index the documents.").output)
