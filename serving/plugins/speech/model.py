"""vllm-omni's Qwen3-Omni with Patchbay's speech stages. Without the V2 runner and streaming, it changes nothing."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from vllm import envs
from vllm_omni.model_executor.models.output_templates import OmniOutput
from vllm_omni.model_executor.models.qwen3_omni.qwen3_omni import Qwen3OmniMoeForConditionalGeneration
from vllm_omni.utils.device_copy import to_device_nonblocking

from serving.plugins.hopper.layers.support import UnsupportedLayerError, require
from serving.plugins.hopper.models.speech.code_predictor import CodePredictor
from serving.plugins.hopper.models.speech.streams import StreamDecoder
from serving.plugins.hopper.vllm.compat import logger, on_hopper
from serving.plugins.speech import text_steps
from serving.plugins.speech.scoring import ForcedSpeech, ScoringState
from serving.plugins.speech.warm_up import WarmUp

KERNEL_NAME = "HopperSpeech"
# A stream holds no place in the batch between its chunks, so there may be more streams than places.
_STREAMS_PER_SEQUENCE = 2

T = TypeVar("T")


def _on_hopper_kernels(part: str, build: Callable[[], T]) -> T | None:
    if not on_hopper() or not envs.VLLM_NVFP4_PLUGINS or KERNEL_NAME in envs.VLLM_DISABLED_KERNELS:
        return None
    try:
        with torch.no_grad():
            built = build()
    except UnsupportedLayerError as feature:
        logger.info("%s stays on vllm-omni's implementation: Patchbay's does not support %s.", part, feature)
        return None
    logger.info("%s runs on Patchbay's Hopper kernels.", part)
    return built


class Qwen3Omni(Qwen3OmniMoeForConditionalGeneration):
    """The methods without a docstring are hooks of vllm-omni's model runner."""

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        config = vllm_config.model_config
        streams = getattr(config, "use_v2_model_runner", False) and getattr(config, "async_chunk", False)
        self._own_stage = self.model_stage if streams else None
        self._predictor: CodePredictor | None = None
        self._streams: StreamDecoder | None = None
        self._request_ids: list[str] = []
        self.forced_speech: dict[str, ForcedSpeech] = {}
        if self._own_stage in ("thinker", "talker"):
            WarmUp(self).register_warmup()
        if self._own_stage == "talker":
            # A snapshot would pack the outputs together, and each alignment would compile the runner's kernel again.
            self.mm_outputs_fresh_per_step = True
            self.preprocess_decode_batch = self._read_text
            self.gpu_resident_buffer_keys.remove(("embed", "cached_decode"))
            # Transformers always interleaves, but the published config spells the setting in a way that vLLM ignores.
            for layer in self.talker.language_model.model.layers:
                layer.self_attn.rotary_emb.mrope_interleaved = True

    def process_weights_after_loading(self) -> None:
        if self._own_stage == "talker":
            # With these two names, the runner prepares and stores a frame in two launches instead of some twenty.
            self.talker.__dict__["embed_tokens"] = self.talker.language_model.model.codec_embedding
            self._codebook_vocab_size = self.code2wav_config.codebook_size
            self._predictor = _on_hopper_kernels("The code predictor", self._build_predictor)
        elif self._own_stage == "code2wav":
            capacity = _STREAMS_PER_SEQUENCE * self.vllm_config.scheduler_config.max_num_seqs
            self._streams = _on_hopper_kernels("Code2wav", lambda: StreamDecoder(self.code2wav, capacity))
            self.requires_request_ids = True

    def _build_predictor(self) -> CodePredictor:
        require(self.vllm_config.parallel_config.tensor_parallel_size == 1, "tensor parallelism")
        module = self.talker.code_predictor
        return CodePredictor(module, module._top_k, float(module._top_p) if module._do_sample else 0.0)

    def _maybe_enable_code2wav_cudagraph(self) -> None:
        """vllm-omni captures while it loads, before it is known whose code2wav will run."""
        if self._own_stage is None:
            super()._maybe_enable_code2wav_cudagraph()

    @torch.inference_mode()
    def capture_auxiliary_graphs(self) -> None:
        if self._own_stage != "code2wav" or self.vllm_config.model_config.enforce_eager:
            return
        if self._streams:
            self._streams.capture()
        else:
            super()._maybe_enable_code2wav_cudagraph()

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
        request_ids: list[str] | None = None,
        **options: Any,
    ) -> Any:
        """vllm-omni's `forward` passes no request ids on to `generate_audio`."""
        self._request_ids = request_ids or []
        return super().forward(input_ids, positions, intermediate_tensors, inputs_embeds, **options)

    def generate_audio(
        self, code: Tensor, left_context_size: list[int] | None = None, seq_token_counts: list[int] | None = None
    ) -> Any:
        """`code` is [requests, groups, frames], padded at the end."""
        if not (self._streams and self._request_ids and seq_token_counts):
            return super().generate_audio(code, left_context_size, seq_token_counts)
        codes = [row[:, : count // len(row)] for row, count in zip(code, seq_token_counts, strict=True)]
        return self._streams.decode(
            [*zip(self._request_ids, codes, left_context_size or [0] * len(codes), strict=True)]
        )

    def on_requests_finished(self, request_ids: Iterable[str]) -> None:
        if self._streams:
            self._streams.release(request_ids)

    def talker_mtp(
        self, input_ids: Tensor, input_embeds: Tensor, last_talker_hidden: Tensor, text_step: Tensor, **options: Any
    ) -> Any:
        if self._predictor is None:
            return super().talker_mtp(input_ids, input_embeds, last_talker_hidden, text_step, **options)
        codes, embeddings = self._predictor.sample(last_talker_hidden, input_ids, input_embeds)
        return embeddings + text_step, codes

    def _read_text(
        self, *, input_ids: Tensor, input_embeds: Tensor, req_infos: list[dict[str, Any]]
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, list[text_steps.Updates]]:
        """One copy and one projection for the batch, where vllm-omni has several for each request."""
        rows, updates = zip(*map(text_steps.next_text_embedding, req_infos), strict=True)
        text = self.talker.text_projection(to_device_nonblocking(torch.cat(rows), input_embeds.device))
        # The third would be the last hidden states, which the runner ignores: it predicts a frame in the step before.
        return input_ids, input_embeds, text, text, list(updates)

    def _make_eager_talker_output(self, hidden: Tensor, spans: list[tuple[int, int]]) -> Any:
        """Each output costs a copy to the host at every step, and only the first frame's decoder sets `first_audio`."""
        if self.first_frame_decoder is not None:
            return super()._make_eager_talker_output(hidden, spans)
        tokens = spans[-1][1] if spans else 0
        codes = hidden.new_zeros(tokens, self.talker.num_code_groups, dtype=torch.int64)
        outputs = {"codes": {"audio": codes}, "meta": {"codec_frame_valid": hidden.new_zeros(tokens, dtype=torch.int8)}}
        return OmniOutput(text_hidden_states=hidden, multimodal_outputs=outputs)

    def eager_decode_settled(self, request: dict[str, Any]) -> bool:
        return self._own_stage == "talker" and text_steps.has_ended(request)

    def eager_settled_text_step(self) -> Tensor:
        return self.tts_pad_embed

    def mrv2_custom_sampler(self, sampler: Any) -> None:
        self.runner_sampler = sampler

    def create_mrv2_model_state(self, vllm_config: Any, encoder_cache: Any, device: Any) -> ScoringState:
        return ScoringState(vllm_config, self, encoder_cache, device)

    def expect_speech(self, ticket: str, codes: list[list[int]]) -> bool:
        """Called by the API server. Returns whether a request with this ticket will speak these codes."""
        if self._own_stage == "talker":
            self.forced_speech[ticket] = ForcedSpeech(codes)
        return ticket in self.forced_speech

    def take_speech_scores(self, ticket: str) -> list[list[list[float]]]:
        """Called by the API server, once for each ticket."""
        forced = self.forced_speech.pop(ticket, None)
        return [frame.tolist() for frame in forced.scores] if forced else []

    def score_frame(self, hidden: Tensor, codes: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        """Returns the codes' log-probabilities with the likeliest codes, and the sum of the codes' embeddings."""
        module, hidden = self.talker.code_predictor, hidden[None]
        tables = self.talker.embed_input_ids, *module.model.codec_embedding
        embeddings = torch.stack([table(code[None]) for table, code in zip(tables, codes, strict=True)])
        if self._predictor:
            rest = self._predictor.forced_logits(hidden, embeddings)[:, 0]
        else:
            inputs = torch.cat([hidden, embeddings[:-1, 0]])[None]
            outputs = module.model(inputs, torch.arange(len(codes), device=codes.device)[None])[0]
            rest = torch.stack([head(output) for head, output in zip(module.lm_head, outputs[1:], strict=True)])
        # The talker's vocabulary also has control tokens, after the codes.
        logprobs = torch.cat([self.talker.compute_logits(hidden)[:, : rest.shape[1]], rest]).float().log_softmax(1)
        return (logprobs.gather(1, codes[:, None])[:, 0], logprobs.argmax(1).float()), embeddings.sum(0)[0]
