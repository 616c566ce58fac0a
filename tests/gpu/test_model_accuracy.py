"""Small models against float32, with media, a calibrated FP8 KV cache and an MTP draft. -s prints the errors.

Each engine takes a few GiB, so these tests can run concurrently.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import yaml

from serving.catalog.recipes import RECIPES
from testkit.engines.random_stack import FUSED_LAYERS, needs_hopper
from testkit.engines.standalone import FEW_MEDIA, SMALL
from tests.gpu import scoring
from tests.gpu.scoring import batch_sizes, chat, complete, random_ids, random_text, with_segments
from tests.gpu.small_decoders import kv_scales

pytestmark = needs_hopper

OPTIONS = SMALL | {"max-num-seqs": 16, "max-num-batched-tokens": 2048, "enable-prefix-caching": False}
# A prompt of up to 16 tokens runs on vLLM's own layers, which then write the KV cache that the fused layers read.
DECODE_GRAPHS_ONLY = {
    "mode": 0,
    "cudagraph_mode": "FULL_DECODE_ONLY",
    "decode_cudagraph_capture_request_sizes": [1, 16],
}
LENGTHS, NEW_TOKENS = (9, 12, 14, 15, 16, 40, 130), 128
SCALES = [list(kv_scales(layer)) for layer in range(3)]
KEY_SCALE, VALUE_SCALE = "keys read with the values' scale", "values read with the keys' scale"
POSITION_OFF_BY_ONE, OTHER_IMAGE = "decoded one position late", "another image"


def write_recipe(folder, options, based_on=None, **settings):
    """Write a recipe whose options extend those of the shipped recipe `based_on`."""
    shipped = yaml.safe_load((RECIPES / f"{based_on}.yaml").read_text())["options"] if based_on else {}
    recipe = {"checkpoint": str(folder / "checkpoint"), "gpus": {"h200": {}}, "options": shipped | options}
    (folder / "recipe.yaml").write_text(json.dumps(recipe | settings))
    return folder / "recipe.yaml"


def text_recipe(folder, graphs, based_on=None, **options):
    options |= OPTIONS | {"compilation-config": graphs, "worker-extension-cls": scoring.RECORDING_EXTENSION}
    return write_recipe(folder, options, based_on)


def qwen_recipe(folder):
    return text_recipe(folder, DECODE_GRAPHS_ONLY, **{"kv-cache-dtype": "fp8"})


def gemma_recipe(folder):
    return text_recipe(folder, DECODE_GRAPHS_ONLY, "gemma-4", **FEW_MEDIA)


def draft_recipe(folder):
    """Compiled, since verifying draft tokens uses piecewise CUDA graphs. Four requests exceed the capture sizes."""
    draft = yaml.safe_load((RECIPES / "gemma-4-mtp.yaml").read_text())["options"]["speculative-config"]
    graphs = {"prefill_cudagraph_capture_token_sizes": [8, 16], "decode_cudagraph_capture_request_sizes": [1, 3]}
    options = FEW_MEDIA | {"speculative-config": draft | {"model": str(folder / "checkpoint" / "draft")}}
    return text_recipe(folder, graphs, "gemma-4-mtp", **options)


def omni_recipe(folder):
    """Compiled, since a short prompt uses piecewise CUDA graphs, which must see the deepstack features too."""
    options = OPTIONS | FEW_MEDIA | {"limit-mm-per-prompt": {"image": 1, "audio": 1, "video": 0}}
    graphs = {"custom_ops": ["+rotary_embedding"], "cudagraph_capture_sizes": [1, 16, 512]}
    options |= {"compilation-config": graphs, "worker-extension-cls": "tests.gpu.in_engine.recording_thinker.Extension"}
    stage = {name.replace("-", "_"): value for name, value in options.items()}
    return write_recipe(folder, {"max-model-len": 4096}, "qwen3-omni", engine="omni", stages={0: stage})


def decode_batch(server):
    with ThreadPoolExecutor(len(LENGTHS)) as pool:
        responses = pool.map(lambda length: complete(server, random_ids(length), NEW_TOKENS), LENGTHS)
        return [with_segments(response, "short prompts", "decoded in a batch") for response in responses]


def config_of(checkpoint):
    return json.loads((checkpoint / "config.json").read_text())


def chat_with_image(server, checkpoint):
    response = chat(server, [random_text(1200), scoring.image_part(checkpoint), random_text(200)], NEW_TOKENS)
    return with_segments(response, "long prompt", "decoded alone", {config_of(checkpoint)["image_token_id"]})


def summarize_steps(engine):
    """Return the fused layers' eager and CUDA graph batch sizes, the other graphs' replay count, and the KV scales."""
    steps = engine.take_steps()
    # vLLM rounds them to BF16.
    scales = sorted(
        map(list, {tuple(round(scale, 3) for scale in step["scales"]) for step in steps if "scales" in step})
    )
    eager, graphs = batch_sizes(steps, "fused"), batch_sizes(steps, "fused graph")
    others = sum(step["kind"] == "other graph" for step in steps)
    print(f"Fused batches: {eager}. Fused graphs: {graphs}. Replays of other graphs: {others}. KV scales: {scales}")
    return eager, graphs, others, scales


def test_qwen_with_kv_scales(tmp_path):
    scoring.write_checkpoint("qwen", tmp_path)
    with scoring.recording_engine(tmp_path, qwen_recipe(tmp_path)) as engine:
        # This prompt is prefilled in two chunks.
        responses = [
            with_segments(complete(engine.server, random_ids(2200), NEW_TOKENS), "long prompt", "decoded alone")
        ]
        short = complete(engine.server, random_ids(13), NEW_TOKENS)
        responses += [
            with_segments(short, "short prompts", "decoded after vLLM's layers"),
            *decode_batch(engine.server),
        ]
        eager, graphs, _, scales = summarize_steps(engine)
    failures = scoring.failures_against_float32(
        tmp_path, responses, [KEY_SCALE, VALUE_SCALE, POSITION_OFF_BY_ONE], fp8_cache=True
    )
    assert failures == []
    assert FUSED_LAYERS in engine.log
    assert (2048 in eager, 13 in eager, graphs, scales) == (True, False, [1, 16], SCALES)


def test_gemma_with_an_image_and_kv_scales(tmp_path):
    checkpoint = scoring.write_checkpoint("gemma", tmp_path)
    with scoring.recording_engine(tmp_path, gemma_recipe(tmp_path)) as engine:
        responses = [chat_with_image(engine.server, checkpoint), *decode_batch(engine.server)]
        eager, graphs, _, scales = summarize_steps(engine)
    controls = [OTHER_IMAGE, "a causal mask on the image", KEY_SCALE, POSITION_OFF_BY_ONE]
    assert scoring.failures_against_float32(tmp_path, responses, controls, fp8_cache=True) == []
    assert FUSED_LAYERS in engine.log
    assert (responses[0]["prompt_length"] in eager, graphs, scales) == (True, [1, 16], SCALES)


def test_gemma_with_speculative_decoding(tmp_path):
    checkpoint = scoring.write_checkpoint("gemma", tmp_path)
    with scoring.recording_engine(tmp_path, draft_recipe(tmp_path)) as engine:
        responses = [chat_with_image(engine.server, checkpoint), *decode_batch(engine.server)]
        eager, _, others, scales = summarize_steps(engine)
        metrics = engine.server.get("/metrics").decode()
    drafted, accepted = (
        float(re.search(rf"^vllm:spec_decode_num_{name}_tokens_total\S* (\S+)", metrics, re.MULTILINE)[1])
        for name in ("draft", "accepted")
    )
    print(f"{accepted:.0f} of {drafted:.0f} draft tokens were accepted")
    assert (
        scoring.failures_against_float32(
            tmp_path, responses, [OTHER_IMAGE, KEY_SCALE, POSITION_OFF_BY_ONE], fp8_cache=True
        )
        == []
    )
    assert 50 < accepted < drafted - 50
    assert FUSED_LAYERS in engine.log
    assert (responses[0]["prompt_length"] in eager, scales) == (True, SCALES)
    assert {5 * requests for requests in range(4, len(LENGTHS) + 1)} & set(eager), (
        "the fused layers verified no draft tokens"
    )
    assert others, "no piecewise CUDA graph verified draft tokens"


def test_omni_thinker_with_an_image_and_audio(tmp_path):
    checkpoint = scoring.write_checkpoint("omni", tmp_path)
    media = {config_of(checkpoint)["thinker_config"][f"{kind}_token_id"] for kind in ("image", "audio")}
    image, audio = scoring.image_part(checkpoint), scoring.audio_part(checkpoint)
    prompts = {
        "short prompt": [random_text(100), image, audio, random_text(101)],
        "long prompt": [random_text(700), audio, random_text(20), image, random_text(200)],
    }
    with scoring.recording_engine(tmp_path, omni_recipe(tmp_path)) as engine:
        responses = [
            with_segments(chat(engine.server, content, NEW_TOKENS, omni=True), name, f"decoded after the {name}", media)
            for name, content in prompts.items()
        ]
        eager, graphs, others, _ = summarize_steps(engine)
    controls = [
        OTHER_IMAGE,
        "another audio clip",
        "no deepstack",
        "height and width swapped",
        POSITION_OFF_BY_ONE,
        VALUE_SCALE,
    ]
    assert scoring.failures_against_float32(tmp_path, responses, controls) == []
    assert FUSED_LAYERS in engine.log
    assert (eager, graphs, others > 0) == ([responses[1]["prompt_length"]], [1], True)
