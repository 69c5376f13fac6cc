"""Agno, through `Agent.arun(stream=True)`."""

from importlib import import_module

from agno.agent import Agent, RunContentEvent

from . import MODELS, Run, Show, Tools

CLASSES = {
    "openai-chat": ("openai", "OpenAIChat"),
    "openai-responses": ("openai", "OpenAIResponses"),
    "anthropic": ("anthropic", "Claude"),
    "google": ("google", "Gemini"),
}


def stream(dialect: str, tools: Tools) -> Run:
    module, name = CLASSES[dialect]
    model = getattr(import_module(f"agno.models.{module}"), name)(id=MODELS[dialect])
    agent = Agent(model=model, tools=list(tools))

    async def run(prompt: str, show: Show) -> str:
        async for event in agent.arun(prompt, stream=True, yield_run_output=True):
            if isinstance(event, RunContentEvent) and event.content:
                show(event.content)
        return event.content

    return run
