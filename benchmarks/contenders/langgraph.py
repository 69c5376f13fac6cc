"""LangGraph, through LangChain's `create_agent` and `astream`."""

from langchain.agents import create_agent
from langchain.chat_models import init_chat_model
from langchain.messages import AIMessageChunk

from . import MODELS, Run, Show, Tools

PROVIDERS = {
    "openai-chat": {"model_provider": "openai"},
    "openai-responses": {"model_provider": "openai", "use_responses_api": True},
    "anthropic": {"model_provider": "anthropic"},
    "google": {"model_provider": "google_genai"},
}


def stream(dialect: str, tools: Tools) -> Run:
    agent = create_agent(init_chat_model(MODELS[dialect], **PROVIDERS[dialect]), tools)

    async def run(prompt: str, show: Show) -> str:
        question = {"messages": [{"role": "user", "content": prompt}]}
        async for mode, data in agent.astream(question, stream_mode=["messages", "updates"]):
            if mode == "updates":
                update = data
            elif isinstance(data[0], AIMessageChunk):
                show(data[0].text)
        return update["model"]["messages"][-1].text

    return run
