"""The `vllm.request_hooks` entry point."""

import asyncio
import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any
from weakref import WeakValueDictionary

from starlette.types import ASGIApp
from vllm import envs
from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.utils import length_from_prompt_token_ids_or_embeds

from serving.plugins.apis.middleware import ApiMiddleware, context_length
from serving.plugins.metering.access import AccessMiddleware
from serving.plugins.metering.meter import SequenceReservation, TokenLimitError
from serving.plugins.metering.middleware import MeteringMiddleware
from serving.plugins.metering.request import cache_scope, current_request
from serving.plugins.realtime.middleware import RealtimeMiddleware

# These routes send their headers before they add the request to the engine, so the limit is checked earlier.
_GENERATING = ("/completions", "/responses", "/messages")
# With a KV or encoder cache connector, these refer to blocks that another request left on another engine.
_TRANSFER_PARAMS = ("kv_transfer_params", "ec_transfer_params")


class Hooks:
    def __init__(self) -> None:
        # Keyed by the id() of the request's parameters, since vLLM changes the request's id and copies it for `n`.
        # An entry lasts as long as its meter holds the reservation.
        self._admitted: WeakValueDictionary[int, SequenceReservation] = WeakValueDictionary()

    def install(self, app: Any) -> None:
        """Wrap the whole middleware stack. With `add_middleware`, the response to an unhandled exception is missed."""
        # The engine core loads these hooks too, and has no use for the API server's modules.
        from serving.plugins.apis.detection import read_features

        args, build = app.state.args, app.build_middleware_stack
        keys = [key for key in args.api_key or [envs.VLLM_API_KEY] if key]
        servers, features = args.api_server_count or 1, functools.cache(read_features)

        def wrap(stack: ASGIApp) -> ASGIApp:
            apis = ApiMiddleware(stack, lambda: features(app.state), servers)
            realtime = RealtimeMiddleware(apis, lambda: features(app.state))
            return AccessMiddleware(MeteringMiddleware(realtime, servers), keys, args.allowed_origins)

        app.build_middleware_stack = lambda: wrap(build())
        app.middleware_stack = app.middleware_stack and wrap(app.middleware_stack)

    def cache_scope(self) -> str:
        return cache_scope.get()

    def rendered(self, engine_input: Any) -> None:
        prompt = engine_input.get("decoder_prompt", engine_input)
        length = _length(prompt.get("prompt_token_ids"), prompt.get("prompt_embeds"))
        if length == context_length.get():  # vLLM would report that `max_tokens` is 0.
            raise VLLMValidationError(
                f"This model's maximum context length is {length} tokens. However, your prompt contains "
                f"{length} input tokens, which leaves no room for output."
            )
        if (metered := current_request.get()) is None:
            return
        metered.meter.expect(length)
        if metered.scope["path"].endswith(_GENERATING):
            with _as_http_error():
                metered.meter.check_expected()

    def admit(self, request: Any) -> Any:
        params = request.sampling_params
        if scope := cache_scope.get():
            salt = f"{scope}:{request.cache_salt or ''}"
            request.cache_salt = hashlib.sha256(salt.encode(errors="surrogatepass")).hexdigest()
            if params and params.extra_args:
                params.extra_args = {k: v for k, v in params.extra_args.items() if k not in _TRANSFER_PARAMS}
        if (metered := current_request.get()) is None:
            return request
        if metered.meter.closed:
            raise GracefulHTTPError("The client has disconnected.", HTTPStatus.REQUEST_TIMEOUT)
        n, max_tokens = (params.n, params.max_tokens) if params else (1, 0)
        if metered.scope["type"] == "websocket" and not request.resumable and list(request.prompt_token_ids) == [0]:
            max_tokens = 1  # vLLM's marker for the end of a session's input
        prompt_tokens = _length(request.prompt_token_ids, request.prompt_embeds)
        with _as_http_error():
            reservation, max_tokens = metered.meter.reserve(
                request.request_id, prompt_tokens, max_tokens, n, resumable=request.resumable
            )
        if params:
            params.max_tokens, params.min_tokens = max_tokens, min(params.min_tokens, max_tokens)
        reservation.params.append(request.params)
        self._admitted[id(request.params)] = reservation
        return request

    def observer(self, request: Any, parent: Any) -> Callable[[Any, bool], None] | None:
        reservation = self._admitted.get(id(parent.sampling_params if parent else request.params))
        if reservation is None:
            return None
        reservation.request_id = (parent or request).request_id
        return reservation.observe

    def runs_in_background(self, task: asyncio.Task[Any]) -> None:
        if metered := current_request.get():
            metered.background = task


def _length(token_ids: Any, embeds: Any) -> int:
    return 0 if token_ids is None and embeds is None else length_from_prompt_token_ids_or_embeds(token_ids, embeds)


@contextlib.contextmanager
def _as_http_error() -> Iterator[None]:
    try:
        yield
    except TokenLimitError as error:
        raise GracefulHTTPError(f"budget_exceeded: {error}", HTTPStatus.TOO_MANY_REQUESTS) from None
