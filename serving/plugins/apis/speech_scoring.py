"""`speech_codes` in a chat request: the talker speaks those codes, and the response has their log-probabilities."""

import contextlib
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from serving.plugins.apis.fields import Json, RequestError, unsupported
from serving.plugins.forced_speech import TALKER_STAGE, TICKET

FIELD = "speech_codes"
# Scoring runs outside the CUDA graphs, and slows the other streams while it lasts.
MAX_FRAMES = 128


def _codes(body: Json, config: Any) -> list[list[int]]:
    frames, groups, size = body.pop(FIELD), config.num_quantizers, config.codebook_size

    def is_frame(frame: object) -> bool:
        return (
            isinstance(frame, list)
            and len(frame) == groups
            and all(type(code) is int and 0 <= code < size for code in frame)
        )

    if not (isinstance(frames, list) and 0 < len(frames) <= MAX_FRAMES and all(map(is_frame, frames))):
        message = f"'{FIELD}' must be 1 to {MAX_FRAMES} lists of {groups} integers from 0 to {size - 1}."
        raise RequestError(FIELD, message, "invalid_value")
    if other := next((name for name in ("stream", "sampling_params_list") if body.get(name)), None):
        raise unsupported(other, f"It cannot be combined with '{FIELD}'.")
    return frames


@contextlib.asynccontextmanager
async def forcing_speech(body: Json, engine: Any) -> AsyncIterator[Callable[[], Awaitable[Json]]]:
    """Rewrites `body`, and yields a function that returns the scores once the request has ended."""
    codes, ticket = _codes(body, engine.model_config.hf_config.code2wav_config), secrets.token_hex()

    async def call_talker(method: str, *arguments: object) -> list[Any]:
        """Returns the first rank's result from each replica."""
        results = await engine.collective_rpc("call_model", args=(method, ticket, *arguments), stage_ids=[TALKER_STAGE])
        return [ranks[0] if isinstance(ranks, list) else None for ranks in results]

    async def scores() -> Json:
        frames: list[Any] = next(filter(None, await call_talker("take_speech_scores")), [])
        return {"logprobs": [frame[0] for frame in frames], "top_codes": [[*map(int, frame[1])] for frame in frames]}

    try:
        if not all(await call_talker("expect_speech", codes)):
            raise unsupported(FIELD, "It needs vllm-omni's V2 model runner, as the shipped recipes have.")
        # The sampled token is replaced, and must only not end the speech.
        talker = {"max_tokens": len(codes), "allowed_token_ids": [0], "detokenize": False}
        body["sampling_params_list"] = [{"temperature": 0}, talker | {"extra_args": {TICKET: ticket}}]
        yield scores
    finally:
        await scores()
