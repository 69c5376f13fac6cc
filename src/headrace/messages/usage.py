"""Token counts, and what they cost."""

from __future__ import annotations

from functools import lru_cache

from .record import Record


class RequestUsage(Record, frozen=True):
    """The tokens of one request. Input and output are totals, and the other counts are parts of them."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    input_audio_tokens: int = 0
    output_audio_tokens: int = 0
    cache_audio_read_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @lru_cache(maxsize=1024)  # noqa: B019 - a session asks again whenever it shows the same request.
    def cost(self, model: str | None, provider: str | None) -> float | None:
        """US dollars by the `genai-prices` table, or None if it does not list the model."""
        if not model or not provider:
            return None
        provider = provider.removesuffix("-chat").removesuffix("-responses")
        import genai_prices  # Slower to import than all of Headrace, so only when someone asks.

        usage = genai_prices.Usage(
            input_tokens=self.input_tokens,
            output_tokens=self.output_tokens,
            cache_read_tokens=self.cache_read_tokens,
            cache_write_tokens=self.cache_write_tokens,
            input_audio_tokens=self.input_audio_tokens,
            output_audio_tokens=self.output_audio_tokens,
            cache_audio_read_tokens=self.cache_audio_read_tokens,
        )
        try:
            return float(genai_prices.calc_price(usage, model, provider_id=provider).total_price)
        except (LookupError, ValueError):
            return None
