"""Qwen3-Omni's talker, code predictor and code2wav in Transformers, teacher-forced on fixed codes."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.utils.rnn import pad_sequence

from serving.in_engine.reference import CheckpointError
from serving.in_engine.reference.model_builder import build_meta_model, tensor_renamer
from serving.in_engine.reference.weights import Weights
from serving.messages.reference import SAMPLE_STRIDE, ScoresMessage, SpokenMessage, UtteranceMessage

_UTTERANCES = 8
# vllm-omni's own decoder has every earlier frame of a stream only up to this length.
_FRAMES = 31
# Each utterance has a longer prompt and a longer reply than the one before.
_PROMPT_STEP_CHARACTERS, _REPLY_STEP_TOKENS = 16, 4
_PCM_LEVELS = 2**15


def has_speech(config: Any) -> bool:
    return bool(config.model_type == "qwen3_omni_moe" and config.enable_audio_output)


class SpeechModel:
    """Holds one layer's experts in memory at a time, and all other weights throughout."""

    def __init__(self, config: Any, shards: list[Path], device: str, dtype: torch.dtype) -> None:
        self._model, self._device, self._dtype = build_meta_model(config, device), device, dtype
        self._weights = Weights(shards, tensor_renamer(self._model), device)
        for name, module in self._model.named_modules():
            if name.startswith("talker.") and name.endswith(".experts"):
                module.register_forward_pre_hook(partial(self._load_experts, name))
                module.register_forward_hook(_unload)
            elif name.startswith(("talker.", "code2wav.")) or module is self._model.thinker.get_input_embeddings():
                for part, _ in [*module.named_parameters(recurse=False)]:
                    self._set(module, part, self._weights.matrix(f"{name}.{part}").values)

    def _set(self, module: Any, name: str, values: Tensor) -> None:
        setattr(module, name, Parameter(values.to(self._dtype), requires_grad=False))

    def _load_experts(self, name: str, module: Any, _inputs: Any) -> None:
        for stack, _ in [*module.named_parameters()]:
            read = partial(self._weights.expert, f"{name}.{stack}", inputs_first=False)
            experts = [torch.cat([each.values for each in read(number)]) for number in range(module.num_experts)]
            self._set(module, stack, torch.stack(experts))
        self._weights.unmap()

    def scores(self, utterances: list[tuple[list[int], list[int], str, Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the logits of each utterance's codes, [frames, groups, codebook], and its audio.

        An utterance is the user's turn, the assistant's without its last token, the voice, and codes [frames, groups].
        """
        talker, predictor = self._model.talker, self._model.talker.code_predictor
        tables = talker.get_input_embeddings(), *predictor.get_input_embeddings()
        all_codes = [codes.to(self._device) for *_, codes in utterances]
        embedded = [torch.stack([t(c) for t, c in zip(tables, codes.T, strict=True)], dim=1) for codes in all_codes]
        inputs = [self._inputs(*each[:3], frames.sum(1)) for each, frames in zip(utterances, embedded, strict=True)]
        # No position attends to a later one, so the padding changes nothing.
        states = talker.model(inputs_embeds=pad_sequence(inputs, batch_first=True), use_cache=False).last_hidden_state
        for codes, frames, own_inputs, own_states in zip(all_codes, embedded, inputs, states, strict=True):
            hidden = own_states[len(own_inputs) - len(codes) : len(own_inputs)]
            sequences = torch.cat([hidden[:, None], frames[:, :-1]], dim=1)
            outputs = predictor.model(inputs_embeds=sequences, use_cache=False).last_hidden_state
            rest = [head(outputs[:, group + 1]) for group, head in enumerate(predictor.lm_head)]
            logits = torch.stack([talker.codec_head(hidden)[:, : rest[0].shape[1]], *rest], dim=1)
            yield logits.float(), self._model.code2wav(codes.T[None]).flatten().float()

    def _inputs(self, user: list[int], assistant: list[int], voice: str, frames: Tensor) -> Tensor:
        """Returns the talker's prompt, and then each frame but the last, plus the text that is read with it."""
        model, config = self._model, self._model.config
        markers = [config.tts_pad_token_id, config.tts_bos_token_id, config.tts_eos_token_id]
        embed = model.thinker.get_input_embeddings()
        pad, *others = model.talker.text_projection(embed(torch.tensor([markers], device=self._device))).chunk(3, dim=1)
        text = embed(torch.tensor([user + assistant], device=self._device))
        is_media = torch.zeros(text.shape[:2], dtype=torch.bool, device=self._device)
        question = model._get_talker_user_parts(0, len(user), is_media, text, text)
        speaker = config.talker_config.speaker_id[voice]
        start, _, later = model._get_talker_assistant_parts(len(user), text.shape[1], speaker, text, pad, *others)
        later = torch.cat([later, pad.expand(1, len(frames), -1)], dim=1)[0, : len(frames) - 1]
        return torch.cat([question[0], start[0], frames[:-1] + later])


def _unload(module: Any, _inputs: Any, _output: Any) -> None:
    module.to("meta")


def _spoken(codes: Tensor, logits: Tensor, audio: Tensor) -> SpokenMessage:
    if not (logits.isfinite().all() and audio.isfinite().all()):
        raise CheckpointError("The speech stages compute values that are not finite, so their weights are broken.")
    logprobs, top = logits.cpu().log_softmax(2).gather(2, codes[:, :, None])[:, :, 0], logits.argmax(2)

    def scores(groups: slice) -> ScoresMessage:
        values = [round(value, 4) for value in logprobs[:, groups].flatten().tolist()]
        return ScoresMessage(logprobs=values, top=top[:, groups].flatten().tolist())

    samples = (audio[::SAMPLE_STRIDE] * _PCM_LEVELS).round().int().tolist()
    return SpokenMessage(talker=scores(slice(1)), predictor=scores(slice(1, None)), samples=samples)


def utterances(
    config: Any, shards: list[Path], device: str, tokenizer: Any, texts: list[str]
) -> list[UtteranceMessage]:
    """Each reply repeats one token, since that is the only text that a request can force exactly."""
    voices, shape = sorted(config.talker_config.speaker_id), (_FRAMES, config.code2wav_config.num_quantizers)
    draw, requests, inputs = torch.Generator().manual_seed(0), [], []
    for number, text in enumerate(texts[:_UTTERANCES]):
        prompt, length = text[: (number + 1) * _PROMPT_STEP_CHARACTERS].strip(), 2 + number * _REPLY_STEP_TOKENS
        voice = voices[number % len(voices)]
        user, assistant = map(tokenizer.encode, (f"<|im_start|>user\n{prompt}<|im_end|>\n", "<|im_start|>assistant\n"))
        token, codes = user[len(user) // 2], torch.randint(config.code2wav_config.codebook_size, shape, generator=draw)
        requests.append((prompt, voice.lower(), token, length, codes))
        inputs.append((user, assistant + [token] * (length - 1), voice, codes))
    exact, rounded = (
        [*SpeechModel(config, shards, device, dtype).scores(inputs)] for dtype in (torch.float32, torch.bfloat16)
    )
    return [
        UtteranceMessage(
            prompt=prompt,
            voice=voice,
            reply_token=token,
            reply_length=length,
            codes=codes.tolist(),
            exact=_spoken(codes, *in_float32),
            rounded=_spoken(codes, *in_bf16),
        )
        for (prompt, voice, token, length, codes), in_float32, in_bf16 in zip(requests, exact, rounded, strict=True)
    ]
