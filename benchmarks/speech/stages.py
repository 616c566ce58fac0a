"""Times the code predictor and code2wav alone, at full size, beside Transformers' code2wav. Run it in an engine."""

from functools import partial

import torch

from benchmarks.hopper.power import require_full_power
from benchmarks.hopper.timing import microseconds, use_gpu
from serving.plugins.hopper.models.speech.code2wav import Code2Wav
from serving.plugins.hopper.models.speech.code_predictor import CodePredictor
from testkit.layers import speech
from testkit.layers.attention_inputs import randn_bf16

# vllm-omni decodes this many earlier frames again with each chunk.
EARLIER_FRAMES = 25


def milliseconds(call):
    call()
    return f"{microseconds([call]) / 1000:.2f} ms"


@torch.inference_mode()
def main():
    require_full_power()
    use_gpu()
    predictor = CodePredictor(speech.random_predictor()[1], 50, 0.8)
    for streams in (1, 8, 16, 32, 64):
        inputs = randn_bf16(streams, 1024), torch.arange(streams), randn_bf16(streams, 1024)
        print(f"Predictor, {streams} streams: {milliseconds(partial(predictor.sample, *inputs))}", flush=True)
    module = speech.random_code2wav()[1]
    code2wav = Code2Wav(module, 8, 25)
    for streams, frames in ((1, 2), (1, 25), (8, 25)):
        codes, slots = torch.randint(2048, (streams, 16, EARLIER_FRAMES + frames)), torch.arange(streams).int()
        own = milliseconds(partial(code2wav, codes[:, :, :frames], slots, slots + 100))
        print(f"Code2wav, {streams} x {frames} frames: {own}. Transformers: {milliseconds(partial(module, codes))}")


if __name__ == "__main__":
    main()
