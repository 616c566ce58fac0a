"""Extends recording_worker.py to save the hidden states that Qwen3-Omni's thinker passes to the talker."""

import torch
from vllm_omni.worker.gpu_model_runner import OmniGPUModelRunner

from tests.gpu.in_engine.recording_worker import FOLDER, after


@after(OmniGPUModelRunner, "_model_forward")
def _ran(output, runner, *_):
    layers, batch = output.multimodal_outputs["hidden_states"]["layers"], runner.input_batch
    spans = runner._compute_request_token_spans(runner._omni_num_scheduled_tokens_np)
    for index, (start, stop) in enumerate(spans):
        name = f"talker-{batch.num_prompt_tokens[index]}-{batch.num_computed_tokens_cpu[index]:06}.pt"
        torch.save(layers[max(layers)][start:stop].cpu(), FOLDER / name)


class Extension:
    pass
