"""The OpenAI Agents SDK, through `Runner.run_streamed`."""

from agents import Agent, OpenAIChatCompletionsModel, OpenAIResponsesModel, Runner, function_tool
from openai import AsyncOpenAI

from . import MODELS, Run, Show, Tools


def stream(dialect: str, tools: Tools) -> Run:
    model = OpenAIChatCompletionsModel if dialect == "openai-chat" else OpenAIResponsesModel
    agent = Agent("agent", model=model(MODELS[dialect], AsyncOpenAI()), tools=[*map(function_tool, tools)])

    async def run(prompt: str, show: Show) -> str:
        result = Runner.run_streamed(agent, prompt, max_turns=None)
        async for event in result.stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                show(event.data.delta)
        return result.final_output

    return run
