"""Which text reaches Qwen3-Omni's speech stages, and which routes vllm-omni serves."""

import asyncio
import contextlib
from collections import Counter
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from serving.in_engine.probes import ProbeFinding, absent, check_cases, present, probe

_PROMPT = [151644, 77091, 198]
_TOOL_CALL, _END = 151657, 151645
_HIDDEN_LAYER = 2


@probe("omni-spoken-tool-call", "Qwen3-Omni reads its tool calls aloud", needs="omni")
def omni_spoken_tool_call() -> ProbeFinding:
    responses = {
        "a call": [_TOOL_CALL, 7, 8, _END],
        "a word and a call": [4, _TOOL_CALL, 7, 8, _END],
        "text and a call": [4, 5, _TOOL_CALL, 7, 8, _END],
        "text": [4, 5, 6, _END],
    }
    cases = {
        f"{name} on runner {runner}": (response, runner == "V2")
        for name, response in responses.items()
        for runner in ("V1", "V2")
    }
    return check_cases(_check_talker_input, cases, "the talker gets the text before the call")


def _check_talker_input(response: list[int], embeds_sample: bool) -> str | None:
    spoken = _send_in_chunks(response, embeds_sample).flatten().tolist()
    text = response[: response.index(_TOOL_CALL if _TOOL_CALL in response else _END)]
    return None if spoken == _PROMPT + text else f"the talker gets {spoken[len(_PROMPT) :]} for the text {text}"


def _request(response: list[int]) -> Any:
    return SimpleNamespace(
        external_req_id="id",
        resumable=False,
        additional_information=None,
        sampling_params=SimpleNamespace(stop_token_ids=[_END]),
        prompt_token_ids=_PROMPT,
        output_token_ids=response,
        last_output_token_id=response[-1],
        all_token_ids=_PROMPT + response,
    )


def _embedded(tokens: list[int]) -> Any:
    """Return fake embeddings, each of which is its token's id."""
    return torch.tensor(tokens)[:, None]


def _send_in_chunks(response: list[int], embeds_sample: bool) -> Any:
    """Each step embeds the token that the previous step sampled. Runner V2 also embeds the step's own sample."""
    from vllm_omni.model_executor.stage_input_processors.qwen3_omni import thinker2talker_async_chunk

    talker = SimpleNamespace(accept_hidden_layer=_HIDDEN_LAYER)
    manager = SimpleNamespace(
        config=SimpleNamespace(hf_config=SimpleNamespace(talker_config=talker)),
        put_req_chunk=Counter(),
        request_payload={},
    )
    sent: list[Any] = []
    for step, tokens in enumerate([_PROMPT, *([token] for token in response[:-1])], start=1):
        output = {
            "hidden_states": {"layers": dict.fromkeys((0, _HIDDEN_LAYER), _embedded(tokens))},
            "embed": {"sampled": _embedded(response[step - 1 : step])} if embeds_sample else {},
        }
        if payload := thinker2talker_async_chunk(manager, output, _request(response[:step]), step == len(response)):
            sent.append(payload.embed.decode if sent else payload.embed.prefill)
            manager.put_req_chunk["id"] += 1
    return torch.cat(sent)


class _StageChosenError(Exception):
    """Stops the request once its final stage is being chosen."""


@probe(
    "omni-text-routes", "`/v1/messages` and `/v1/responses` generate speech, which replaces their text", needs="omni"
)
def omni_text_routes() -> ProbeFinding:
    from vllm import SamplingParams
    from vllm_omni.entrypoints.async_omni import AsyncOmni

    client = mock.MagicMock(num_stages=3, output_modalities=["text", None, "audio"], _admitting=0)
    client.configure_mock(_paused=False, _sleeping_tags=None, default_sampling_params_list=[SamplingParams()] * 3)
    client._abort_internal_requests = client._release_generate_admission = mock.AsyncMock()
    client._pause_cond = asyncio.Condition()
    client._compute_final_stage_id.side_effect = _StageChosenError

    async def generate_like_vllm() -> None:
        await anext(AsyncOmni.generate(client, {"prompt_token_ids": _PROMPT}, SamplingParams(), "id"))

    with contextlib.suppress(_StageChosenError):
        asyncio.run(generate_like_vllm())
    [modalities] = client._compute_final_stage_id.call_args.args
    return absent("they request text only") if modalities == ["text"] else present("they request every modality")


@probe("omni-completions", "Qwen3-Omni rejects `/v1/completions`, so prompts cannot be scored", needs="omni")
def omni_completions() -> ProbeFinding:
    from transformers import Qwen3OmniMoeConfig
    from vllm_omni.model_executor.models.qwen3_omni.pipeline import resolve_qwen3_omni_pipeline

    pipeline = resolve_qwen3_omni_pipeline(Qwen3OmniMoeConfig(enable_audio_output=True))
    disabled = [restriction.capability.path for restriction in pipeline.endpoint_restrictions]
    return present("the route is disabled") if "/v1/completions" in disabled else absent("the route is enabled")
