"""Strands Agents, through `Agent.stream_async`. An agent holds one conversation, so each run makes one."""

from importlib import import_module
from typing import Any

from strands import Agent, tool

from . import MODELS, Run, Show, Tools

CLASSES = {
    "openai-chat": ("openai", "OpenAIModel"),
    "openai-responses": ("openai_responses", "OpenAIResponsesModel"),
    "anthropic": ("anthropic", "AnthropicModel"),
    "google": ("gemini", "GeminiModel"),
}


def settings(dialect: str) -> dict[str, Any]:
    """Unless it is given a client, Strands builds one for each OpenAI or Gemini request, at about 20 ms."""
    if dialect == "anthropic":
        return {"max_tokens": 16384}
    if dialect == "google":
        return {"client": import_module("google.genai").Client()}
    return {"client": import_module("openai").AsyncOpenAI()}


def stream(dialect: str, tools: Tools) -> Run:
    module, name = CLASSES[dialect]
    model_class = getattr(import_module(f"strands.models.{module}"), name)
    model, own_tools = model_class(model_id=MODELS[dialect], **settings(dialect)), [*map(tool, tools)]

    async def run(prompt: str, show: Show) -> str:
        # The default callback handler prints the reply.
        async for event in Agent(model, tools=own_tools, callback_handler=None).stream_async(prompt):
            if "data" in event:
                show(event["data"])
        return event["result"].message["content"][0]["text"]

    return run
