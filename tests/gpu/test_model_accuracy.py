"""Small models against float32, with media, a calibrated FP8 KV cache and a draft. With -s it prints the errors.

Each engine takes a few GiB, so these tests can run side by side.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import yaml

from serving.catalog.recipes import RECIPES
from testkit.engines.random_stack import FUSED_LAYERS, needs_hopper
from testkit.engines.standalone import FEW_MEDIA, SMALL
from tests.gpu import scoring
from tests.gpu.scoring import chat, complete, in_parts, random_ids, random_text, rows_of
from tests.gpu.small_decoders import kv_scales

pytestmark = needs_hopper

OPTIONS = SMALL | {"max-num-seqs": 16, "max-num-batched-tokens": 2048, "enable-prefix-caching": False}
# A prompt of up to 16 tokens takes vLLM's own layers, which then write the cache that the fused layers read.
UNCOMPILED = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": [1, 16]}
LENGTHS, NEW_TOKENS = (9, 12, 14, 15, 16, 40, 130), 128
SCALES = [list(kv_scales(layer)) for layer in range(3)]
KEY_SCALE, VALUE_SCALE = "keys read with the values' scale", "values read with the keys' scale"
LATE, OTHER_IMAGE = "decoded one position late", "another image"


def write_recipe(folder, options, after=None, **settings):
    """With the options of the shipped recipe that `after` names."""
    shipped = yaml.safe_load((RECIPES / f"{after}.yaml").read_text())["options"] if after else {}
    recipe = {"checkpoint": str(folder / "checkpoint"), "gpus": {"h200": {}}, "options": shipped | options}
    (folder / "recipe.yaml").write_text(json.dumps(recipe | settings))
    return folder / "recipe.yaml"


def text_recipe(folder, graphs, after=None, **options):
    options |= OPTIONS | {"compilation-config": graphs, "worker-extension-cls": scoring.RECORDING}
    return write_recipe(folder, options, after)


def qwen_recipe(folder):
    return text_recipe(folder, UNCOMPILED, **{"kv-cache-dtype": "fp8"})


def gemma_recipe(folder):
    return text_recipe(folder, UNCOMPILED, "gemma-4", **FEW_MEDIA)


def draft_recipe(folder):
    """Compiled, since a step that checks a draft takes piecewise graphs. Four requests exceed their sizes."""
    draft = yaml.safe_load((RECIPES / "gemma-4-mtp.yaml").read_text())["options"]["speculative-config"]
    graphs = {"prefill_cudagraph_capture_token_sizes": [8, 16], "decode_cudagraph_capture_request_sizes": [1, 3]}
    options = FEW_MEDIA | {"speculative-config": draft | {"model": str(folder / "checkpoint" / "draft")}}
    return text_recipe(folder, graphs, "gemma-4-mtp", **options)


def omni_recipe(folder):
    """Compiled, since a short prompt takes piecewise graphs, which must see the deepstack features too."""
    options = OPTIONS | FEW_MEDIA | {"limit-mm-per-prompt": {"image": 1, "audio": 1, "video": 0}}
    graphs = {"custom_ops": ["+rotary_embedding"], "cudagraph_capture_sizes": [1, 16, 512]}
    options |= {"compilation-config": graphs, "worker-extension-cls": "tests.gpu.in_engine.recording_thinker.Extension"}
    stage = {name.replace("-", "_"): value for name, value in options.items()}
    return write_recipe(folder, {"max-model-len": 4096}, "qwen3-omni", engine="omni", stages={0: stage})


def together(server):
    with ThreadPoolExecutor(len(LENGTHS)) as pool:
        replies = pool.map(lambda length: complete(server, random_ids(length), NEW_TOKENS), LENGTHS)
        return [in_parts(reply, "short prompts", "decoded together") for reply in replies]


def config_of(checkpoint):
    return json.loads((checkpoint / "config.json").read_text())


def around_an_image(server, checkpoint):
    reply = chat(server, [random_text(1200), scoring.image(checkpoint), random_text(200)], NEW_TOKENS)
    return in_parts(reply, "long prompt", "decoded alone", {config_of(checkpoint)["image_token_id"]})


def shown_steps(engine):
    """The batch sizes of the fused layers outside graphs and inside them, and the scales that they were given."""
    steps = engine.take_steps()
    # vLLM rounds them to BF16.
    scales = sorted(
        map(list, {tuple(round(scale, 3) for scale in step["scales"]) for step in steps if "scales" in step})
    )
    eager, graphs = rows_of(steps, "fused"), rows_of(steps, "fused graph")
    others = sum(step["kind"] == "other graph" for step in steps)
    print(f"Fused batches: {eager}. Fused graphs: {graphs}. Replays of other graphs: {others}. KV scales: {scales}")
    return eager, graphs, others, scales


def test_qwen_with_kv_scales(tmp_path):
    scoring.write_checkpoint("qwen", tmp_path)
    with scoring.serving(tmp_path, qwen_recipe(tmp_path)) as engine:
        # The first is one batch and a part of another.
        replies = [in_parts(complete(engine.server, random_ids(2200), NEW_TOKENS), "long prompt", "decoded alone")]
        short = complete(engine.server, random_ids(13), NEW_TOKENS)
        replies += [in_parts(short, "short prompts", "decoded after vLLM's layers"), *together(engine.server)]
        eager, graphs, _, scales = shown_steps(engine)
    faults = scoring.faults_against_float32(tmp_path, replies, [KEY_SCALE, VALUE_SCALE, LATE], fp8_cache=True)
    assert faults == []
    assert FUSED_LAYERS in engine.log
    assert (2048 in eager, 13 in eager, graphs, scales) == (True, False, [1, 16], SCALES)


def test_gemma_with_an_image_and_kv_scales(tmp_path):
    checkpoint = scoring.write_checkpoint("gemma", tmp_path)
    with scoring.serving(tmp_path, gemma_recipe(tmp_path)) as engine:
        replies = [around_an_image(engine.server, checkpoint), *together(engine.server)]
        eager, graphs, _, scales = shown_steps(engine)
    controls = [OTHER_IMAGE, "a causal mask on the image", KEY_SCALE, LATE]
    assert scoring.faults_against_float32(tmp_path, replies, controls, fp8_cache=True) == []
    assert FUSED_LAYERS in engine.log
    assert (replies[0]["prompt_length"] in eager, graphs, scales) == (True, [1, 16], SCALES)


def test_gemma_with_its_draft(tmp_path):
    checkpoint = scoring.write_checkpoint("gemma", tmp_path)
    with scoring.serving(tmp_path, draft_recipe(tmp_path)) as engine:
        replies = [around_an_image(engine.server, checkpoint), *together(engine.server)]
        eager, _, others, scales = shown_steps(engine)
        metrics = engine.server.get("/metrics").decode()
    drafted, accepted = (
        float(re.search(rf"^vllm:spec_decode_num_{name}_tokens_total\S* (\S+)", metrics, re.MULTILINE)[1])
        for name in ("draft", "accepted")
    )
    print(f"{accepted:.0f} of {drafted:.0f} draft tokens were accepted")
    assert scoring.faults_against_float32(tmp_path, replies, [OTHER_IMAGE, KEY_SCALE, LATE], fp8_cache=True) == []
    assert 50 < accepted < drafted - 50
    assert FUSED_LAYERS in engine.log
    assert (replies[0]["prompt_length"] in eager, scales) == (True, SCALES)
    assert {5 * requests for requests in range(4, len(LENGTHS) + 1)} & set(eager), "fused layers checked a draft"
    assert others, "and so did piecewise graphs"


def test_omnis_thinker_with_an_image_and_a_sound(tmp_path):
    checkpoint = scoring.write_checkpoint("omni", tmp_path)
    media = {config_of(checkpoint)["thinker_config"][f"{kind}_token_id"] for kind in ("image", "audio")}
    image, sound = scoring.image(checkpoint), scoring.sound(checkpoint)
    prompts = {
        "short prompt": [random_text(100), image, sound, random_text(101)],
        "long prompt": [random_text(700), sound, random_text(20), image, random_text(200)],
    }
    with scoring.serving(tmp_path, omni_recipe(tmp_path)) as engine:
        replies = [
            in_parts(chat(engine.server, content, NEW_TOKENS, omni=True), name, f"decoded after the {name}", media)
            for name, content in prompts.items()
        ]
        eager, graphs, others, _ = shown_steps(engine)
    controls = [OTHER_IMAGE, "another sound", "no deepstack", "height and width swapped", LATE, VALUE_SCALE]
    assert scoring.faults_against_float32(tmp_path, replies, controls) == []
    assert FUSED_LAYERS in engine.log
    assert (eager, graphs, others > 0) == ([replies[1]["prompt_length"]], [1], True)
