"""Helpers for the accuracy tests: start an engine, collect log-probabilities, and compare them with float32."""

import base64
import contextlib
import json
import os
import random
import string
import subprocess
import time
from pathlib import Path

from serving.environments.builder import engine_python
from serving.evaluation.server import Server, address_of
from serving.plugins.hopper.precision import FP8_PREFILL_ENV
from testkit.engines.standalone import running_engine
from testkit.terminal import PATCHBAY

ROOT = Path(__file__).parents[2]
# Limits on the mean error, as multiples of the noise floor. Means over 100 tokens vary by about 12%. vLLM's unfused
# layers round more often than the simulation, and measure up to 1.4 on the CPU. An FP8 cache's noise swamps that.
BF16_LIMIT, FP8_CACHE_LIMIT = 2, 1.5
# As multiples of those limits: the maximum for the worst token's error, and the minimum distance from a control.
WORST_MARGIN, CONTROL_MARGIN = 2, 1.5
RECORDING_EXTENSION = "tests.gpu.in_engine.recording_worker.Extension"


def run_in_engine(module, *arguments):
    started = time.monotonic()
    command = [engine_python(), "-m", f"tests.gpu.in_engine.{module}", *arguments]
    # On shared cores, threads that spin are many times slower.
    subprocess.run(command, cwd=ROOT, env=os.environ | {"OMP_WAIT_POLICY": "PASSIVE"}, check=True)
    print(f"{module} took {time.monotonic() - started:.0f} s", flush=True)


def write_checkpoint(name, folder):
    run_in_engine("accuracy_checkpoints", name, folder / "checkpoint")
    return folder / "checkpoint"


class RecordingEngine:
    """An engine whose worker records its steps."""

    def __init__(self, engine, folder):
        self._engine, self._steps = engine.ready(), folder / "steps.jsonl"
        self.server = Server(address_of(engine.url)).with_model(None)
        self.take_steps()

    @property
    def log(self):
        return self._engine.process.log.read_text()

    def take_steps(self):
        """Return the steps recorded since the last call."""
        lines = self._steps.read_text().splitlines() if self._steps.exists() else []
        self._steps.write_text("")
        return [json.loads(line) for line in lines]

    def call_worker(self, method):
        return self.server.post("/collective_rpc", method=method)["results"][0]


@contextlib.contextmanager
def recording_engine(folder, recipe, *arguments, env=None):
    """Run `patchbay serve` with these arguments, and yield a RecordingEngine."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    own = {"PYTHONPATH": path, "RECORDS": str(folder), "VLLM_SERVER_DEV_MODE": "1", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
    environment = {name: value for name, value in os.environ.items() if name != FP8_PREFILL_ENV} | own | (env or {})
    started = time.monotonic()
    with running_engine(folder, [*PATCHBAY, "serve", recipe, "--port", "{port}", *arguments], environment) as engine:
        try:
            recorded = RecordingEngine(engine, folder)
            print(f"The engine started in {time.monotonic() - started:.0f} s", flush=True)
            yield recorded
        except Exception:
            print(engine.process.log_tail(150))
            raise


def batch_sizes(steps, kind):
    return sorted({step["rows"] for step in steps if step["kind"] == kind})


def random_ids(length, vocabulary=1000):
    """Return random token ids, from a range that excludes Gemma's special tokens."""
    return random.Random(length).choices(range(30, vocabulary), k=length)


def random_text(length):
    """Return a text part of `length` tokens. The test tokenizers have one token per byte."""
    return {"type": "text", "text": "".join(random.Random(length).choices(string.ascii_letters, k=length))}


def image_part(checkpoint):
    data = base64.b64encode((checkpoint / "given.png").read_bytes()).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def audio_part(checkpoint):
    data = base64.b64encode((checkpoint / "given.wav").read_bytes()).decode()
    return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}


def _scored_tokens(prompt, scored, generated, logprobs):
    """In the result, `logprobs[i]` belongs to `tokens[i + 1]`, and `parts` names ranges of those indices."""
    given = [entries[str(token)]["logprob"] for token, entries in zip(prompt[1:], scored[1:], strict=True)]
    return {"tokens": prompt + generated, "prompt_length": len(prompt), "logprobs": given + logprobs, "parts": {}}


def _greedy(tokens):
    return {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "prompt_logprobs": 0}


def complete(server, prompt, tokens):
    fields = _greedy(tokens) | {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
    (choice,) = server.post("/v1/completions", prompt=prompt, **fields)["choices"]
    return _scored_tokens(prompt, choice["prompt_logprobs"], choice["token_ids"], choice["logprobs"]["token_logprobs"])


def chat(server, content, tokens, omni=False):
    fields = _greedy(tokens) | {"logprobs": True, "top_logprobs": 1, "return_token_ids": True}
    if omni:
        # vllm-omni takes a stage's log-probabilities only from here.
        fields |= {"modalities": ["text"], "sampling_params_list": [_greedy(tokens) | {"logprobs": 1}]}
    response = server.chat([{"role": "user", "content": content}], **fields)
    (choice,) = response["choices"]
    logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
    return _scored_tokens(response["prompt_token_ids"], response["prompt_logprobs"], choice["token_ids"], logprobs)


def with_segments(response, prompt, decoded, media=()):
    """Label the prompt's tokens and the decoded ones. The prompt is split where the ids in `media` begin and end."""
    end = response["prompt_length"]
    parts = {prompt: (0, end)}
    if indices := [index for index, token in enumerate(response["tokens"][:end]) if token in media]:
        first, last = indices[0], indices[-1] + 1
        parts = {f"{prompt}, before": (0, first), f"{prompt}, media": (first, last), f"{prompt}, after": (last, end)}
    return response | {"parts": parts | ({decoded: (end, len(response["logprobs"]))} if decoded else {})}


def failures_against_float32(folder, responses, controls, *, fp8_cache=False):
    """Print every error figure, and return a list of the checks that failed."""
    (folder / "responses.json").write_text(
        json.dumps({"responses": responses, "controls": controls, "fp8_cache": fp8_cache})
    )
    run_in_engine("float32_errors", folder)
    figures, failures, detected = json.loads((folder / "errors.json").read_text()), [], set()
    limit = FP8_CACHE_LIMIT if fp8_cache else BF16_LIMIT
    print(f"The limits, in floors: {limit} for the mean, and {WORST_MARGIN * limit} for the worst token")
    for part, rows in figures["parts"].items():
        error, floor = rows["error"], rows["floor"]
        ratios = {name: rows[name]["mean"] / floor["mean"] for name in controls}
        mean, worst = (error[figure] / floor[figure] for figure in ("mean", "worst"))
        print(
            f"{part}, {error['tokens']} tokens: mean {error['mean']:.4f} is {mean:.2f} floors, "
            f"worst {error['worst']:.3f} is {worst:.2f}. "
            f"Controls, in floors: {', '.join(f'{name} {ratio:.1f}' for name, ratio in ratios.items())}"
        )
        if not (mean < limit and worst < WORST_MARGIN * limit):
            failures.append(f"{part}: too far from float32")
        if not (seen := {name for name, ratio in ratios.items() if ratio > CONTROL_MARGIN * limit}):
            failures.append(f"{part}: detects no control")
        detected |= seen
    # Rounding can lower the likeliest token and raise the chosen one.
    max_shortfall = 2 * max(rows["floor"]["worst"] for part, rows in figures["parts"].items() if "talker" not in part)
    print(f"Greedy tokens are up to {figures['shortfall']:.3f} below float32's likeliest (limit {max_shortfall:.3f})")
    if not figures["shortfall"] < max_shortfall:
        failures.append("a greedy token is not the likeliest")
    return failures + [f"no part detects the control '{name}'" for name in controls if name not in detected]
