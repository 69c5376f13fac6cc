"""Where each provider is, and how it differs from the others that speak its dialect."""

from __future__ import annotations

import msgspec


class Provider(msgspec.Struct, frozen=True, eq=False):
    name: str
    dialect: str
    """The module that speaks to it."""
    url: str | None
    """None if each account has its own."""
    url_variable: str
    key_variables: tuple[str, ...]
    root: str = ""
    """Added to a base URL that does not end in a version."""
    key_header: str = "Authorization"
    self_hosted: bool = False
    renames: dict[str, str | None] = {}
    """Request fields that it knows by another name, or (None) rejects."""
    call_ids: str | None = None
    """The only ids that it accepts for tool calls, as a pattern."""
    strict_roles: bool = False
    """It rejects a user message straight after a tool's."""
    needs_reasoning: bool = False
    """It rejects a tool call with no `reasoning_content`, even one that another model made."""


_CHAT = "openai_chat"
_OPENAI = ("https://api.openai.com/v1", "OPENAI_BASE_URL", ("OPENAI_API_KEY",))
_MAX_TOKENS: dict[str, str | None] = {"max_completion_tokens": "max_tokens"}


def _hosted(name: str, url: str | None) -> tuple[str, str, str | None, str, tuple[str]]:
    return name, _CHAT, url, f"{name.upper()}_BASE_URL", (f"{name.upper()}_API_KEY",)


def _self_hosted(name: str, port: int) -> Provider:
    return Provider(*_hosted(name, f"http://localhost:{port}"), "/v1", self_hosted=True, renames=_MAX_TOKENS)


PROVIDERS = {
    provider.name: provider
    for provider in (
        Provider("openai", "openai_responses", *_OPENAI),
        Provider("openai-responses", "openai_responses", *_OPENAI),
        Provider("openai-chat", _CHAT, *_OPENAI),
        Provider(
            "anthropic",
            "anthropic",
            "https://api.anthropic.com",
            "ANTHROPIC_BASE_URL",
            ("ANTHROPIC_API_KEY",),
            root="/v1",
            key_header="x-api-key",
        ),
        Provider(
            "google",
            "google",
            "https://generativelanguage.googleapis.com",
            "GOOGLE_GEMINI_BASE_URL",
            ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
            root="/v1beta",
            key_header="x-goog-api-key",
        ),
        _self_hosted("ollama", 11434),
        _self_hosted("llamacpp", 8080),
        _self_hosted("vllm", 8000),
        _self_hosted("lmstudio", 1234),
        Provider(*_hosted("openrouter", "https://openrouter.ai/api/v1"), renames=_MAX_TOKENS),
        Provider(*_hosted("groq", "https://api.groq.com/openai/v1")),
        Provider(*_hosted("deepseek", "https://api.deepseek.com"), renames=_MAX_TOKENS, needs_reasoning=True),
        Provider(
            *_hosted("mistral", "https://api.mistral.ai/v1"),
            renames={**_MAX_TOKENS, "seed": "random_seed", "stream_options": None},
            call_ids="[a-zA-Z0-9]{9}",
            strict_roles=True,
        ),
        Provider(*_hosted("xai", "https://api.x.ai/v1")),
        Provider(
            "azure",
            _CHAT,
            None,
            "AZURE_OPENAI_ENDPOINT",
            ("AZURE_OPENAI_API_KEY",),
            root="/openai/v1",
            key_header="api-key",
        ),
        Provider("snowflake", _CHAT, None, "SNOWFLAKE_BASE_URL", ("SNOWFLAKE_TOKEN",), "/api/v2/cortex/v1"),
    )
}


def split_model_name(model: str) -> tuple[str, str]:
    """The provider, in lower case, and its name for the model."""
    prefix, _, name = model.partition(":")
    return prefix.strip().lower(), name.strip()
