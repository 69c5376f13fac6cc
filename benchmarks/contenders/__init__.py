"""A contender builds its agent once, from a dialect and tools, and returns a function that does one run.

That function hands each text delta to `show` as it arrives, and returns the final answer.
Base URLs and keys come from the providers' usual environment variables.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

Show: TypeAlias = Callable[[Any], object]
Run: TypeAlias = Callable[[str, Show], Awaitable[Any]]
Tools: TypeAlias = Sequence[Callable[..., Any]]
Contender: TypeAlias = Callable[[str, Tools], Run]

MODELS = {
    "openai-chat": "gpt-4.1",
    "openai-responses": "gpt-4.1",
    "anthropic": "claude-sonnet-4-6",
    "google": "gemini-2.5-flash",
}


def read_snapshots(agent: Any) -> Run:
    """The same code reads Headrace's agent and Pydantic AI's."""

    async def run(prompt: str, show: Show) -> Any:
        async with agent.run_stream(prompt) as result:
            async for snapshot in result.stream_output(debounce_by=None):
                show(snapshot)
            return await result.get_output()

    return run
