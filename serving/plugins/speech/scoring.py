"""Teacher forcing for the talker and the code predictor: a request speaks given codes, and reports their scores."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from vllm_omni.worker_v2.model_states.omni_model_state import OmniModelState

from serving.plugins.forced_speech import TICKET


@dataclass
class ForcedSpeech:
    codes: list[list[int]]
    scores: list[Tensor] = field(default_factory=list)
    """For each frame so far, [2, groups]: its codes' log-probabilities, and the likeliest codes."""


class ScoringState(OmniModelState):
    """Replaces the sampled frame of each request that has a ticket. Its batch runs as any other does."""

    def _mtp_forward(
        self,
        req_indices: list[int],
        batch_ids: Tensor,
        batch_emb: Tensor,
        batch_hidden: Tensor,
        *more: Any,
        **options: Any,
    ) -> tuple[Tensor, Tensor]:
        embeddings, codes = super()._mtp_forward(req_indices, batch_ids, batch_emb, batch_hidden, *more, **options)
        for row, index in enumerate(req_indices if self.model.forced_speech else ()):
            extra = self.intermediate_buffer.buffers[index]["sampling_params"].extra_args or {}
            forced = self.model.forced_speech.get(str(extra.get(TICKET)))
            if forced and len(forced.scores) < len(forced.codes):
                frame = torch.tensor(forced.codes[len(forced.scores)], device=codes.device)
                logprobs, embeddings[row] = self.model.score_frame(batch_hidden[row], frame)
                codes[row] = frame
                forced.scores.append(torch.stack(logprobs))
        return embeddings, codes
