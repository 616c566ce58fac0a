"""Qwen3-Omni under the shipped recipe, through the gateway, with full-size speech stages. -s prints the figures."""

import base64
import io
import json
import subprocess
import wave
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest

from serving.catalog.references import load_reference
from serving.evaluation.checks import EvalTarget
from serving.evaluation.runner import CHECKS
from serving.evaluation.server import Server, address_of
from testkit.engines.jit_monitor import late_compilations
from testkit.engines.random_stack import FUSED_LAYERS, HOPPER_EXPERTS, needs_hopper, serving_checkpoint
from testkit.engines.standalone import write_checkpoint
from testkit.terminal import patchbay
from testkit.whole_decoding import errors_of_a_long_stream

pytestmark = needs_hopper

MODEL = "qwen3-omni"
HELLO = [{"role": "user", "content": "Hello"}]
STAGES = ("talker", "predictor", "code2wav")
# A random talker never decides to stop.
STAGE_LIMITS = [{"max_tokens": 8, "ignore_eos": True}, {"max_tokens": 30}]
TOOL_CALL = 151657
SMALL = ("--gpu-memory-utilization", "0.1", "--kv-cache-memory-bytes", "1G", "--max-model-len", "8192")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint("speech", tmp_path_factory.mktemp("omni"), "speech_models", variant="omni")


def reference_of(checkpoint, fault):
    folder = write_checkpoint(fault, checkpoint / fault, "speech_models", checkpoint, "omni") if fault else checkpoint
    options = ("--gpu", "h200", "--device", "cuda", "--output", folder / "reference.json")
    done = patchbay("reference", MODEL, "--checkpoint", folder, *options)
    assert done.returncode == 0, done.stderr
    return load_reference(folder / "reference.json")


@pytest.fixture(scope="module")
def references(checkpoint):
    """Futures, by the stage with a fault. Against such a reference, the server has that fault."""
    with ThreadPoolExecutor() as threads:
        yield {fault: threads.submit(reference_of, checkpoint, fault) for fault in (None, *STAGES)}


@pytest.fixture(scope="module")
def served(checkpoint, references):
    with serving_checkpoint(MODEL, checkpoint, *SMALL) as running:
        yield running


@pytest.fixture
def server(served):
    return Server(address_of(str(served.client.base_url.join("/"))), model=MODEL)


def test_every_stage_runs_on_the_hopper_kernels(served):
    log = served.log.read_text()
    assert HOPPER_EXPERTS in log
    assert log.count(FUSED_LAYERS) == 2
    assert log.count("runs on Patchbay's Hopper kernels.") == 2


def test_every_stage_passes_eval(served, references, checkpoint):
    references[None].result()
    url = served.client.base_url.join("/")
    done = patchbay("eval", MODEL, "--url", url, "--reference", checkpoint / "reference.json", "--json")
    parts = {part["name"]: part for part in json.loads(done.stdout)["parts"]}
    for name, part in parts.items():
        figures = (f"{m['name']}: {m['value']:.4f}, floor {m['floor']:.4f}" for m in part["measures"] if m["floor"])
        print(f"\n{name}: {part['outcome']}. {part['summary']}", *figures, sep="\n  ", end="")
    assert [parts[name]["outcome"] for name in ("template", "texts", "long", "decoding", "speech")] == ["pass"] * 5
    # Random weights may never finish a tool call, and then that check is inconclusive.
    assert "fail" not in (part["outcome"] for part in parts.values())


@pytest.mark.parametrize("stage", STAGES)
def test_a_fault_in_a_speech_stage_fails_eval(server, references, stage):
    result = CHECKS["speech"].run(EvalTarget(server, references[stage].result()))
    print(f"\nA fault in the {stage}:", *result.measures, sep="\n  ")
    assert result.outcome == "fail"
    assert next(measure for measure in result.measures if not measure.passed).name.startswith(stage)


def test_a_long_stream_equals_one_whole_decoding(server, checkpoint, patched_omni_python):
    print(errors := errors_of_a_long_stream(server, patched_omni_python, checkpoint))
    assert errors["served"] < 1.2 * errors["BF16"] < errors["without state"] / 2


def test_the_speech_kernels_match_transformers(patched_omni_python, pytestconfig):
    command = [patched_omni_python, "-m", "tests.plugins.speech_cases"]
    printed = subprocess.run(command, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(errors := json.loads(printed.splitlines()[-1]))
    assert {case: error for case, error in errors.items() if not error < 1} == {}


def speak(served, limits=STAGE_LIMITS, **fields):
    body = {"sampling_params_list": limits, **fields}
    [choice] = served.client.chat.completions.create(
        model=MODEL, messages=HELLO, modalities=["text", "audio"], extra_body=body, timeout=120
    ).choices
    return choice


def test_a_reply_has_its_words_and_a_wav_file(served):
    audio = speak(served).message.audio
    with wave.open(io.BytesIO(base64.b64decode(audio.data))) as sound:
        assert (sound.getframerate(), round(sound.getnframes() / 1920)) == (24000, 30)
    assert audio.transcript


def test_the_speech_stages_finish_a_reply_that_is_only_a_tool_call(served):
    limits = [STAGE_LIMITS[0] | {"allowed_token_ids": [TOOL_CALL]}, STAGE_LIMITS[1]]
    assert set(speak(served, limits, return_token_ids=True).token_ids) == {TOOL_CALL}


def test_the_text_routes_end_at_the_thinker_and_leave_speech_working(served, server):
    assert served.client.chat.completions.create(model=MODEL, messages=HELLO, max_tokens=8).usage.completion_tokens == 8
    assert served.client.responses.create(model=MODEL, input="Hello", max_output_tokens=8).output_text
    with anthropic.Anthropic(base_url=str(served.client.base_url.join("/")), api_key="none") as client:
        assert client.messages.create(model=MODEL, messages=HELLO, max_tokens=8).content[0].text
    assert len(server.score([[5, 6, 7, 8]])[0].logprobs) == 3
    assert speak(served).message.audio


def test_nothing_compiles_after_the_start(served):
    """This comes last, so that it also covers the other tests' requests."""

    def say(number):
        messages = [{"role": "user", "content": "a" * (10 + 37 * number)}]
        thinker = STAGE_LIMITS[0] | {"seed": number, "top_p": 0.9, "top_k": 20 * (number % 2)}
        talker = {"max_tokens": 20 + number, "seed": number, "top_k": 50, "repetition_penalty": 1.05}
        body = {"sampling_params_list": [thinker, talker]}
        served.client.chat.completions.create(
            model=MODEL, messages=messages, modalities=["text", "audio"], extra_body=body, timeout=120
        )

    with ThreadPoolExecutor(32) as threads:
        list(threads.map(say, range(32)))
    assert late_compilations(served.log, workers=3) == []
