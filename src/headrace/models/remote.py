"""The one model that speaks HTTP, in any dialect."""

from __future__ import annotations

from functools import lru_cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from ..core.model import ModelRequestParameters, ModelSettings, StreamingModel
from ..core.response_writer import ResponseWriter
from ..exceptions import AuthenticationError, ModelConnectionError, ModelError
from ..messages import ModelMessage
from .endpoint import Endpoint
from .listing import ModelInfo, read_models
from .providers import Provider

if TYPE_CHECKING:
    from .dialect import Dialect
    from .transport import Exchange

DEFAULT_TIMEOUT = 600.0
"""A reasoning model, or a local one reading a long prompt, can be silent for minutes."""
_LONGEST_MESSAGE = 1500


@lru_cache(maxsize=1)
def _transport() -> ModuleType:
    return import_module(".transport", __package__)  # aiohttp is slow to import.


@lru_cache(maxsize=256)
def _dialect(provider: Provider, model: str, host: str) -> Dialect:
    dialect: Dialect = import_module(f".{provider.dialect}", __package__).DIALECT(provider, model, host)
    return dialect


class RemoteModel(StreamingModel):
    def __init__(self, provider: Provider, name: str, base_url: str | None, api_key: str | None) -> None:
        self._endpoint = Endpoint(provider, base_url, api_key)
        self._dialect = _dialect(provider, name, self._endpoint.host)

    @property
    def model_name(self) -> str:
        return self._dialect.model

    @property
    def system(self) -> str:
        return self._dialect.provider.name

    def __repr__(self) -> str:
        return f"<{self.system}:{self.model_name} at {self._endpoint}>"

    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        writer: ResponseWriter,
    ) -> None:
        settings, dialect, endpoint = model_settings or {}, self._dialect, self._endpoint
        parser = dialect.parser(writer, dialect.issuer)
        exchange: Exchange = _transport().Exchange(settings.get("timeout") or DEFAULT_TIMEOUT)

        def take(chunk: bytes) -> bool:
            parser.feed(chunk)
            return not parser.over and writer.flush_nowait()

        try:
            await exchange.send(
                endpoint.url(dialect.path),
                endpoint.headers(dialect.headers, settings.get("extra_headers")),
                dialect.encode(messages, settings, model_request_parameters),
            )
            while chunk := await exchange.read():
                parser.feed(chunk)
                del chunk  # It can be large, and the wait for the next can be long.
                await writer.flush()
                if not parser.over:
                    await exchange.relay(take)
                    await writer.flush()
                if parser.over:
                    await exchange.drain()
                    break
            parser.close(exchange.failure)
            if writer.usage.output_tokens == settings.get("max_tokens"):
                writer.finish_reason = "length"  # Some servers call that a normal end.
        except ModelError as error:
            self._explain(error, exchange, settings)
            await writer.flush()
            raise
        finally:
            await exchange.close()
        await writer.flush()

    async def list_models(self) -> list[ModelInfo]:
        dialect, endpoint = self._dialect, self._endpoint
        exchange: Exchange = _transport().Exchange(30)
        try:
            await exchange.send(endpoint.url(dialect.models_path), endpoint.headers(dialect.headers, None))
            body = await exchange.read_up_to(32 << 20)
            if exchange.failure:
                raise exchange.failure
            return read_models(self.system, body)
        except ModelError as error:
            self._explain(error, exchange, {})
            raise
        finally:
            await exchange.close()

    async def release(self) -> None:
        if _transport.cache_info().currsize:
            await _transport().close_idle()

    def _explain(self, error: ModelError, exchange: Exchange, settings: ModelSettings) -> None:
        """Make the message say who failed and what to do, and keep the key out of it."""
        endpoint, secrets = self._endpoint, settings.get("extra_headers")
        cause = endpoint.redact(str(error), secrets)[:_LONGEST_MESSAGE]
        message = f"{self.system}:{self.model_name} at {endpoint}: {cause}"
        if isinstance(error, AuthenticationError) and error.status_code:
            message += f" {endpoint.key_advice()}"
        elif isinstance(error, ModelConnectionError) and not exchange.reached:
            message += f" {endpoint.url_advice()}"
        error.request_id = error.request_id or exchange.request_id()
        if error.request_id:
            message += f" (Request id: {endpoint.redact(error.request_id, secrets)[:100]})"
        error.args = (message,)
