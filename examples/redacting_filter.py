"""Streams an answer without its secrets, although the chunks cut them in pieces."""

import asyncio
from collections.abc import AsyncIterator

from headrace import Agent, ModelMessage, Redact
from headrace.testing import AgentInfo, FunctionModel

ANSWER = "Sign in with the password correct-horse and pay with card 4111 1111 1111 1111, please."


async def three_characters_at_a_time(messages: list[ModelMessage], info: AgentInfo) -> AsyncIterator[str]:
    for start in range(0, len(ANSWER), 3):
        await asyncio.sleep(0.01)
        yield ANSWER[start : start + 3]


async def main() -> None:
    redact = Redact(patterns=[r"\b(?:\d{4} ?){3}\d{4}\b"], secrets=["correct-horse"])
    agent = Agent(FunctionModel(stream_function=three_characters_at_a_time), capabilities=[redact])
    async with agent.run_stream("How do I pay?") as result:
        async for text in result.stream_text(delta=True, debounce_by=None):
            print(text, end="", flush=True)
    print()


asyncio.run(main())
