"""Failed requests: retries, fallbacks, and never repeating what was shown."""

import pytest

from headrace import Agent, AgentOptions, query
from headrace.core import model_call
from headrace.exceptions import AuthenticationError, ModelError, RateLimitError, StreamTruncatedError
from tests.loopback import CUT, Loopback, deltas, status, text


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(model_call, "FIRST_BACKOFF", 0.001)


async def test_retries_honour_the_hint_and_show_in_the_stream():
    async with Loopback(status(429, headers={"retry-after-ms": "7"}), status(503), text("ok")) as server:
        messages = [m async for m in query(prompt="go", options=AgentOptions(server.model(), tools=[]))]
    first, second = (m for m in messages if m.type == "system" and m.subtype == "api_retry")
    assert (first.attempt, first.error_status, first.retry_delay_ms, second.error_status) == (1, 429, 7, 503)
    assert messages[-1].result == "ok"


@pytest.mark.parametrize(
    ("reply", "error", "requests"),
    [
        (status(500), ModelError, 3),
        (status(401), AuthenticationError, 1),
        (status(429, headers={"retry-after": "3600"}), RateLimitError, 1),
    ],
)
async def test_retries_end(reply, error, requests):
    async with Loopback(default=reply) as server:
        with pytest.raises(error):
            await Agent(server.model()).run("go")
    assert len(server.requests) == requests


async def test_nothing_is_retried_once_output_was_shown():
    async with Loopback([*deltas("Low ")], text("again"), [*deltas("Low "), CUT], text("whole")) as server:
        agent = Agent(server.model(), fallback_model=server.model())
        async with agent.run_stream_events("go") as events:
            with pytest.raises(StreamTruncatedError):
                [event async for event in events]
        assert (len(server.requests), events.response.text, events.response.state) == (
            1,
            "Low ",
            "incomplete",
        )
        server.replies.pop(0)
        assert (await agent.run("unseen, so it can be retried")).output == "whole"


async def test_a_fallback_takes_over_without_the_first_providers_key(monkeypatch):
    async with Loopback(default=status(401)) as first, Loopback(text("ok")) as second:
        monkeypatch.setenv("OPENAI_BASE_URL", second.url)
        agent = Agent(
            "groq:a", base_url=first.url, api_key="only-for-the-first", fallback_model="openai-chat:b"
        )
        assert (await agent.run("go")).output == "ok"
    assert "only-for-the-first" in str(first.requests[0].headers)
    assert "only-for-the-first" not in str(second.requests[0].headers)


async def test_a_fallback_on_the_same_provider_keeps_the_base_url_in_any_letter_case(monkeypatch):
    async with Loopback(status(401), text("ours")) as ours, Loopback(text("theirs")) as default:
        monkeypatch.setenv("GROQ_BASE_URL", default.url)
        agent = Agent("Groq:a", base_url=ours.url, api_key="dummy", fallback_model="groq:b")
        assert (await agent.run("go")).output == "ours"
    assert not default.requests
