"""Top-k and top-p sampling from a small vocabulary, and the lookup of the result's embedding, in one launch."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from serving.plugins.hopper.jit.codegen import defines
from serving.plugins.hopper.jit.launch import Kernel

# Limited by static shared memory.
_MAX_VOCABULARY = 3840


@dataclass(frozen=True)
class CodeSampler:
    """A `top_p` of 0 is greedy."""

    vocabulary: int
    hidden: int
    top_k: int
    top_p: float

    @property
    def is_supported(self) -> bool:
        return self.vocabulary % 256 == 0 and 1 <= self.top_k <= self.vocabulary <= _MAX_VOCABULARY

    @cached_property
    def kernel(self) -> Kernel:
        settings = defines(VOCABULARY=self.vocabulary, HIDDEN=self.hidden, TOP_K=self.top_k, TOP_P=repr(self.top_p))
        return Kernel("sample_code", self.vocabulary // 8, settings)

    def run(self, logits: Tensor, uniforms: Tensor, embeddings: Tensor, codes: Tensor, output: Tensor) -> None:
        """Writes each row's code to `codes`, and its embedding to `output`.

        logits: BF16 [tokens, vocabulary]
        uniforms: float32 [tokens], from 0 to 1, where 0 picks the likeliest code
        embeddings: BF16 [at least vocabulary, hidden]
        codes: int64 [tokens]
        output: BF16 [tokens, hidden]
        """
        grid = (logits.shape[0], 1)
        self.kernel.launch(grid, logits=logits, uniforms=uniforms, embeddings=embeddings, codes=codes, output=output)
