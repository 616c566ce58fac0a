"""The real thinker, talker and code2wav under vllm-omni, on the CPU with emulated Hopper kernels."""

import base64
import functools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from serving.catalog.references import load_reference
from serving.evaluation.checks import EvalTarget
from serving.evaluation.runner import CHECKS
from serving.evaluation.server import HttpStatusError
from testkit.engines.cpu_omni.engine import cpu_omni_engine, write_recipe
from testkit.engines.jit_monitor import late_compilations
from testkit.engines.standalone import server_of, write_checkpoint
from testkit.terminal import patchbay
from testkit.whole_decoding import errors_of_a_long_stream
from tests.requests.media import red_png

pytestmark = pytest.mark.slow

FRAME = [0] * 16
MAX_IMAGES = 40


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint("tiny", tmp_path_factory.mktemp("speech"), "speech_models", variant="omni")


@pytest.fixture(scope="module")
def engine(checkpoint):
    emulation = ("--worker-extension-cls", "tests.voice.emulated_hopper.WorkerExtension")
    media = ("--limit-mm-per-prompt", json.dumps({"image": MAX_IMAGES, "video": 0}))
    with cpu_omni_engine(checkpoint, write_recipe(checkpoint), *emulation, *media) as started:
        yield started


@pytest.fixture(scope="module")
def reference(checkpoint, engine):
    done = patchbay("reference", checkpoint / "recipe.yaml", "--gpu", "cpu", "--output", checkpoint / "reference.json")
    assert done.returncode == 0, done.stderr
    return load_reference(checkpoint / "reference.json")


def test_streams_in_one_batch_are_each_within_the_noise_floor(engine, reference):
    server = server_of(engine)

    def check(utterance):
        return CHECKS["speech"].run(EvalTarget(server, reference.model_copy(update={"speech": (utterance,)})))

    # Their voices differ, and their texts end at different frames.
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(check, reference.speech[::2][:3]))
    assert [result.outcome for result in results] == ["pass"] * 3, results
    log = engine.process.log.read_text()
    for part in ("The code predictor", "Code2wav"):
        assert f"{part} runs on Patchbay's Hopper kernels." in log


def test_the_talker_fails_on_another_text(engine, reference):
    changed = reference.model_copy(update={"speech": (reference.speech[0].model_copy(update={"reply_length": 3}),)})
    talker, *_, audio = CHECKS["speech"].run(EvalTarget(server_of(engine), changed)).measures
    assert (talker.passed, audio.passed) == (False, True)


def test_the_voice_reaches_the_talker(engine):
    def scores(voice):
        fields = {"modalities": ["audio"], "audio": {"voice": voice}, "speech_codes": [FRAME], "max_tokens": 2}
        [choice] = server_of(engine).chat([{"role": "user", "content": "Hi"}], **fields)["choices"]
        return choice["message"]["audio"]["logprobs"]

    assert scores("aiden") == scores("aiden") != scores("chelsie")


def test_a_long_stream_equals_one_whole_decoding(engine, checkpoint, patched_omni_python):
    errors = errors_of_a_long_stream(server_of(engine), patched_omni_python, checkpoint)
    assert errors["served"] < 1.2 * errors["BF16"] < errors["without state"] / 2


@pytest.mark.parametrize(
    "fields",
    [
        *(
            {"speech_codes": codes}
            for codes in ([], None, FRAME, [FRAME[1:]], [[2048] * 16], [[True] * 16], [FRAME] * 129)
        ),
        {"speech_codes": [FRAME], "stream": True},
        {"speech_codes": [FRAME], "modalities": ["text"]},
    ],
)
def test_codes_that_cannot_be_spoken_are_rejected(engine, fields):
    with pytest.raises(HttpStatusError, match=r"400.*speech_codes"):
        server_of(engine).chat([{"role": "user", "content": "Hello"}], **{"modalities": ["audio"]} | fields)


def image_message(url):
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}


def test_media_that_decode_to_gigabytes_are_rejected(engine):
    with pytest.raises(HttpStatusError, match=r"400.*VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES"):
        server_of(engine).chat([image_message(red_png(4000))] * MAX_IMAGES)


def test_an_eps_image_is_not_opened(engine):
    eps = base64.b64encode(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n%%EndComments\n%%EOF\n").decode()
    with pytest.raises(HttpStatusError, match=r"400.*cannot identify image"):
        server_of(engine).chat([image_message(f"data:image/png;base64,{eps}")])


def test_a_deeply_nested_schema_is_rejected(engine):
    schema = functools.reduce(lambda inner, _: {"type": "array", "items": inner}, range(100), {"type": "null"})
    response_format = {"type": "json_schema", "json_schema": {"name": "deep", "schema": schema}}
    with pytest.raises(HttpStatusError, match=r"400.*nest"):
        server_of(engine).chat([{"role": "user", "content": "Hello"}], response_format=response_format)


def test_nothing_compiles_after_the_start(engine):
    """This comes last, so that it also covers the other tests' requests."""
    for fields in ({"top_p": 0.5, "seed": 1}, {"top_k": 5, "logprobs": True, "top_logprobs": 15}, {"temperature": 0}):
        server_of(engine).chat([{"role": "user", "content": "Hi"}], **{"max_tokens": 1, "temperature": 1} | fields)
    assert late_compilations(engine.process.log, workers=3) == []
