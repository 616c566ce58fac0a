"""The reference model's entry point: runs all passes through each layer in turn, and saves their state after each."""

import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import torch
import transformers

from serving.in_engine.reference import CheckpointError, prompts, speech
from serving.in_engine.reference.model_builder import find_shards, has_fp8_kv_cache, read_config
from serving.in_engine.reference.rounding import Rounding
from serving.in_engine.reference.streamed_model import ForwardPass, StreamedModel
from serving.messages.reference import (
    PROGRESS_FILE,
    ReferenceProgress,
    ReferenceRejection,
    ReferenceRequest,
    ReferenceResult,
    ScoresMessage,
    TextMessage,
)

_WEAKENING = 0.25
_LONG_SCORED_TOKENS = 512


def answer(request: ReferenceRequest) -> ReferenceResult | ReferenceRejection:
    try:
        with torch.no_grad():
            return _compute(request)
    except CheckpointError as error:
        return ReferenceRejection(reason=str(error))


def _compute(request: ReferenceRequest) -> ReferenceResult:
    folder, device = Path(request["folder"]), request["device"]
    if device == "cuda" and not torch.cuda.is_available():
        raise CheckpointError("--device cuda needs a GPU, and torch finds none.")
    torch.backends.cudnn.allow_tf32 = False
    config, shards, tokenizer = read_config(folder), find_shards(folder), prompts.load_tokenizer(folder)
    texts, long = prompts.token_ids(request, tokenizer, config)
    # No token attends to a later one, so the padding changes nothing.
    width = max(map(len, texts))
    batch = torch.tensor([ids + ids[-1:] * (width - len(ids)) for ids in texts], device=device)
    long_batch = torch.tensor([long], device=device)
    if (fp8_cache := request["target"]["fp8_cache"]) is None:
        fp8_cache = has_fp8_kv_cache(folder, config)
    # BF16 is the least precise dtype that a server uses, so the floor holds for any --dtype.
    rounding = Rounding(torch.bfloat16, request["target"]["capability"], fp8_cache, request["fp8_prefill"])
    passes = [ForwardPass(batch, Rounding()), ForwardPass(batch, rounding), ForwardPass(batch, Rounding(), _WEAKENING)]
    passes += [ForwardPass(long_batch, Rounding()), ForwardPass(long_batch, rounding)]
    model = StreamedModel(config, shards, device)
    _run_layers(model, passes, Path(request["work"]), _fingerprint(request, folder))

    spans = [range(row * width, row * width + len(ids) - 1) for row, ids in enumerate(texts)]
    exact, rounded, weakened = (_scores(model, each, spans) for each in passes[:3])
    tail = range(max(0, len(long) - 1 - _LONG_SCORED_TOKENS), len(long) - 1)
    [long_exact], [long_rounded] = (_scores(model, each, [tail]) for each in passes[3:])
    switch_matters = model.has_nvfp4() and replace(rounding, fp8_prefill=True).runs_nvfp4_in_fp8
    return ReferenceResult(
        transformers=transformers.__version__,
        fp8_cache=fp8_cache,
        fp8_prefill=switch_matters and rounding.fp8_prefill,
        noisier_switches=["1"] if switch_matters and not rounding.fp8_prefill else [],
        texts=[
            TextMessage(ids=texts[row], text=text, exact=exact[row], rounded=rounded[row])
            for row, text in enumerate(request["texts"])
        ],
        long=TextMessage(ids=long, text="", exact=long_exact, rounded=long_rounded),
        weakening=_WEAKENING,
        weakened=weakened,
        renderings=[prompts.renderings(request, tokenizer, each) for each in request["conversations"]],
        speech=speech.utterances(config, shards, device, tokenizer, request["texts"])
        if speech.has_speech(config)
        else [],
    )


def _fingerprint(request: ReferenceRequest, folder: Path) -> str:
    files = [path for path in sorted(folder.iterdir()) if path.suffix == ".safetensors" or path.name == "config.json"]
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return hashlib.sha256(json.dumps([request, stamps, transformers.__version__]).encode()).hexdigest()


def _run_layers(model: StreamedModel, passes: list[ForwardPass], work: Path, fingerprint: str) -> None:
    saved, done = work / "state.pt", 0
    if saved.exists() and (previous := torch.load(saved))["fingerprint"] == fingerprint:
        done = previous["done"]
        for each, state in zip(passes, previous.pop("states"), strict=True):
            each.state = state
    _write_progress(work, done, model.depth, done)
    for number in range(done, model.depth):
        model.advance(passes, number)
        snapshot = {"fingerprint": fingerprint, "done": number + 1, "states": [each.state for each in passes]}
        _write_atomically(saved, partial(torch.save, snapshot))
        _write_progress(work, number + 1, model.depth, done)


def _write_progress(work: Path, done: int, layers: int, resumed_at: int) -> None:
    # The head counts as one more step.
    progress = json.dumps(ReferenceProgress(done=done, total=layers + 1, resumed_at=resumed_at))
    _write_atomically(work / PROGRESS_FILE, lambda path: path.write_text(progress))


def _write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    write(temporary := path.with_suffix(".unfinished"))
    temporary.rename(path)


def _scores(model: StreamedModel, done: ForwardPass, spans: list[range]) -> list[ScoresMessage]:
    positions = torch.tensor([position for span in spans for position in span], device=done.ids.device)
    logprobs, top = model.scores(done, positions)
    if not all(map(math.isfinite, logprobs)):
        raise CheckpointError("The model computes values that are not finite, so its weights or scales are broken.")
    values, tokens = (round(value, 4) for value in logprobs), iter(top)
    return [
        ScoresMessage(logprobs=list(islice(values, len(span))), top=list(islice(tokens, len(span)))) for span in spans
    ]
