"""The speech stages' kernels against Transformers in float32. The CPU tests emulate the kernels, at small sizes.

On a GPU, `python -m tests.plugins.speech_cases` runs them at full size. It prints each case's error over its limit.
"""

import json
import random
from functools import partial

import torch

from serving.plugins.hopper.models.speech.code_predictor import CodePredictor
from serving.plugins.hopper.models.speech.streams import StreamDecoder
from serving.plugins.hopper.ops.moe.bf16 import Bf16Experts, Bf16Moe
from serving.plugins.hopper.ops.speech.sampling import CodeSampler
from testkit.layers import speech
from testkit.layers.attention_inputs import randn_bf16
from testkit.layers.random_layer import frobenius_error, relative_error

# The limit, as a multiple of the error that Transformers has in BF16.
OVER_FLOOR = 1.2
EARLIER_FRAMES = 25


def _ratio(result, rounded, exact):
    return frobenius_error(result.float(), exact) / frobenius_error(rounded.float(), exact) / OVER_FLOOR


def moe_error(op, experts, tokens):
    def matrix(*shape):
        return randn_bf16(*shape) / shape[-1] ** 0.5

    routed = matrix(experts, 2 * op.intermediate, op.hidden), matrix(experts, op.hidden, op.intermediate)
    shared = matrix(2 * op.shared_intermediate, op.hidden), matrix(op.hidden, op.shared_intermediate)
    hidden, layer = randn_bf16(tokens, op.hidden), Bf16Experts(*routed, *shared, matrix(1, op.hidden))
    weights, ids = torch.rand(tokens, experts, dtype=torch.float32).topk(op.top_k)
    weights[1:2], ids[1:2] = 0, -1
    expected = speech.bf16_moe(hidden, weights, ids, layer)
    return relative_error(op.run(hidden, weights, ids.int(), layer), expected) / 0.01


def sampler_error(op, tokens):
    """The rows range from flat, with many ties, to peaked, and from all negative to all positive."""
    logits = randn_bf16(tokens, op.vocabulary) * torch.logspace(-2, 1, tokens)[:, None] + 20 * randn_bf16(tokens, 1)
    logits, uniforms = logits.bfloat16(), torch.rand(tokens, dtype=torch.float32)
    embeddings, output = randn_bf16(op.vocabulary, op.hidden), randn_bf16(tokens, op.hidden)
    op.run(logits, uniforms, embeddings, codes := torch.full((tokens,), -1), output)
    expected, margins = speech.sample_code(logits, uniforms, op.top_k, op.top_p)
    decided = margins > 2e-5 * (1 + op.top_k / 100)
    assert decided.float().mean() > 0.2
    return int((codes != expected)[decided].sum() + (output != embeddings[codes]).sum())


def predictor_error(models, tokens):
    """Samples greedily. The frames' logits are then compared, and must have those codes as their largest."""
    (exact, rounded), width = models, models[0].config.hidden_size
    predictor, hidden, first = CodePredictor(rounded, 1, 0.0), randn_bf16(tokens, width), randn_bf16(tokens, width) / 4
    codes, total = predictor.sample(hidden, torch.arange(tokens), first)
    rest = (table(codes[:, group + 1]) for group, table in enumerate(rounded.model.codec_embedding))
    embeddings = torch.stack([first, *rest])
    logits = predictor.forced_logits(hidden, embeddings)
    is_greedy = torch.equal(codes.T, torch.cat([torch.arange(tokens)[None], logits.argmax(2)]))
    if not (is_greedy and torch.equal(total, embeddings.sum(0))):
        return torch.inf
    return _ratio(logits, *(speech.predictor_logits(model, hidden, embeddings) for model in (rounded, exact)))


def _streamed(decoder, streams, rng):
    """Sends each stream in chunks of random lengths, beside a random choice of the others."""
    sent, audio = dict.fromkeys(streams, 0), {name: [] for name in streams}
    while waiting := [name for name, codes in streams.items() if sent[name] < codes.shape[1]]:
        chunks = []
        for name in rng.sample(waiting, rng.randint(1, len(waiting))):
            earlier, new = min(sent[name], EARLIER_FRAMES), rng.choice([1, 2, 4, 7, 16, 25, 31])
            chunks.append((name, streams[name][:, sent[name] - earlier : sent[name] + new], earlier))
            sent[name] += new
        for (name, _, _), samples in zip(chunks, decoder.decode(chunks), strict=True):
            audio[name].append(samples)
    return [torch.cat(parts) for parts in audio.values()]


def _stream_decoder(module, capacity):
    decoder = StreamDecoder(module, capacity)
    if module.code_offset.is_cuda:
        decoder.capture()
    return decoder


def streaming_error(models, lengths):
    """The worst stream's error against one decoding of all its frames. The second round reuses the first's slots."""
    (exact, rounded), rng, ratios = models, random.Random(0), []
    decoder = _stream_decoder(rounded, len(lengths))
    for prefix in "ab":
        streams = {f"{prefix}{number}": torch.randint(2048, (16, length)) for number, length in enumerate(lengths)}
        for codes, audio in zip(streams.values(), _streamed(decoder, streams, rng), strict=True):
            ratios.append(_ratio(audio, rounded(codes[None])[0, 0], exact(codes[None])[0, 0]))
        decoder.release([*streams][::2])
    return float(torch.tensor(ratios).max())


def eviction_error(models):
    """A stream that has lost its slot goes on from the earlier frames in its chunk."""
    (exact, rounded), codes = models, torch.randint(2048, (16, 9))
    decoder = _stream_decoder(rounded, 1)
    decoder.decode([("first", codes[:, :7], 0)])
    decoder.decode([("second", codes[:, 3:5], 0)])
    [audio] = decoder.decode([("first", codes[:, 2:], 5)])
    return _ratio(audio, *(model(codes[None, :, 2:])[0, 0, -2 * 1920 :] for model in (rounded, exact)))


def tiny_models():
    return speech.random_predictor(**speech.TINY_PREDICTOR), speech.random_code2wav(**speech.TINY_CODE2WAV)


def full_size_cases():
    predictor, code2wav = speech.random_predictor(), speech.random_code2wav()
    samplers = [CodeSampler(2048, 1024, *each) for each in ((50, 0.8), (1, 0.0), (50, 1.0), (2048, 0.5))]
    return {
        **{f"experts, {n} tokens": partial(moe_error, Bf16Moe(1024, 384, 768, 6), 128, n) for n in (1, 3, 8)},
        **{f"sampler, {op.top_k} and {op.top_p}": partial(sampler_error, op, 2000) for op in samplers},
        **{f"predictor, {n} tokens": partial(predictor_error, predictor, n) for n in (1, 8, 9, 64)},
        "streams": partial(streaming_error, code2wav, [1, 3, 10, 26, 31, 75, 97, 130, 200, 260]),
        "an evicted stream": partial(eviction_error, code2wav),
    }


if __name__ == "__main__":
    torch.set_default_device("cuda")
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    with torch.inference_mode():
        print(json.dumps({name: case() for name, case in full_size_cases().items()}))
