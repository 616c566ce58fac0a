"""What Qwen3-Omni's speech stages are given."""

import asyncio
import contextlib
from collections import Counter
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from serving.in_engine.probes import Finding, absent, check_cases, present, probe

_PROMPT = [151644, 77091, 198]
_TOOL_CALL, _END = 151657, 151645
_HIDDEN_LAYER = 2


@probe("omni-spoken-tool-call", "Qwen3-Omni reads its tool calls aloud", needs="omni")
def omni_spoken_tool_call() -> Finding:
    replies = {"a call": [_TOOL_CALL, 7, 8, _END], "text and a call": [4, 5, _TOOL_CALL, 7, 8, _END]}
    hand_overs = {"in chunks": _in_chunks, "at once": _at_once}
    cases = {f"{name} {way}": (hand, reply) for name, reply in replies.items() for way, hand in hand_overs.items()}
    cases["text in chunks"] = (_in_chunks, [4, 5, 6, _END])
    return check_cases(_wrong_speech, cases, "the talker gets the text before the call")


def _wrong_speech(hand_over: Any, reply: list[int]) -> str | None:
    talker = SimpleNamespace(accept_hidden_layer=_HIDDEN_LAYER)
    manager = SimpleNamespace(
        config=SimpleNamespace(hf_config=SimpleNamespace(talker_config=talker)),
        put_req_chunk=Counter(),
        request_payload={},
    )
    spoken = hand_over(manager, reply).flatten().tolist()
    text = reply[: reply.index(_TOOL_CALL if _TOOL_CALL in reply else _END)]
    return None if spoken == _PROMPT + text else f"the talker gets {spoken[len(_PROMPT) :]} for the text {text}"


def _request(reply: list[int]) -> Any:
    tokens = {"prompt_token_ids": _PROMPT, "all_token_ids": _PROMPT + reply}
    return SimpleNamespace(external_req_id="id", resumable=False, additional_information=None, **tokens)


def _embedded(tokens: list[int]) -> Any:
    """A token's embedding is its id."""
    return torch.tensor(tokens)[:, None]


def _in_chunks(manager: Any, reply: list[int]) -> Any:
    from vllm_omni.model_executor.stage_input_processors.qwen3_omni import thinker2talker_async_chunk

    sent: list[Any] = []
    # Each step embeds what the step before has sampled.
    for step, tokens in enumerate([_PROMPT, *([token] for token in reply[:-1])], start=1):
        output = {"hidden_states": {"layers": dict.fromkeys((0, _HIDDEN_LAYER), _embedded(tokens))}}
        if payload := thinker2talker_async_chunk(manager, output, _request(reply[:step]), step == len(reply)):
            sent.append(payload.embed.decode if sent else payload.embed.prefill)
            manager.put_req_chunk["id"] += 1
    return torch.cat(sent)


def _at_once(manager: Any, reply: list[int]) -> Any:
    from vllm_omni.model_executor.stage_input_processors.qwen3_omni import thinker2talker_full_payload

    output = {f"hidden_states.layer_{layer}": _embedded(_PROMPT + reply) for layer in (0, _HIDDEN_LAYER)}
    return thinker2talker_full_payload(manager, output, _request(reply))["embed"]["prefill"]


class _PlannedError(Exception):
    """The request got as far as choosing its last stage."""


@probe("omni-text-routes", "`/v1/messages` and `/v1/responses` make speech too, in place of their text", needs="omni")
def omni_text_routes() -> Finding:
    from vllm import SamplingParams
    from vllm_omni.entrypoints.async_omni import AsyncOmni

    client = mock.MagicMock(num_stages=3, output_modalities=["text", None, "audio"], _admitting=0)
    client.configure_mock(_paused=False, _sleeping_tags=None, default_sampling_params_list=[SamplingParams()] * 3)
    client._abort_internal_requests = client._release_generate_admission = mock.AsyncMock()
    client._pause_cond = asyncio.Condition()
    client._compute_final_stage_id.side_effect = _PlannedError

    async def ask_as_vllm_does() -> None:
        await anext(AsyncOmni.generate(client, {"prompt_token_ids": _PROMPT}, SamplingParams(), "id"))

    with contextlib.suppress(_PlannedError):
        asyncio.run(ask_as_vllm_does())
    [modalities] = client._compute_final_stage_id.call_args.args
    return absent("they ask for text alone") if modalities == ["text"] else present("they ask for every modality")


@probe("omni-completions", "Qwen3-Omni refuses `/v1/completions`, so no text can be scored", needs="omni")
def omni_completions() -> Finding:
    from transformers import Qwen3OmniMoeConfig
    from vllm_omni.model_executor.models.qwen3_omni.pipeline import resolve_qwen3_omni_pipeline

    pipeline = resolve_qwen3_omni_pipeline(Qwen3OmniMoeConfig(enable_audio_output=True))
    closed = [restriction.capability.path for restriction in pipeline.endpoint_restrictions]
    return present("its pipeline closes the route") if "/v1/completions" in closed else absent("the route is open")
