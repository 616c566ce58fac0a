"""The host's side of the tests of values: starts an engine, collects log-probabilities, and judges their errors."""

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
# Of the mean error, in noise floors. The means of 100 tokens with the same noise differ by about 12%. vLLM's unfused
# layers round more often than the simulation, and measure up to 1.4 on the CPU. An FP8 cache's noise swamps that.
BF16_LIMIT, FP8_CACHE_LIMIT = 2, 1.5
# In such limits: the worst token against the floor's worst, and the least distance from a control.
WORST_MARGIN, CONTROL_MARGIN = 2, 1.5
RECORDING = "tests.gpu.in_engine.recording_worker.Extension"


def in_engine(module, *arguments):
    begun = time.monotonic()
    command = [engine_python(), "-m", f"tests.gpu.in_engine.{module}", *arguments]
    # On shared cores, threads that spin are many times slower.
    subprocess.run(command, cwd=ROOT, env=os.environ | {"OMP_WAIT_POLICY": "PASSIVE"}, check=True)
    print(f"{module} took {time.monotonic() - begun:.0f} s", flush=True)


def write_checkpoint(name, folder):
    in_engine("accuracy_checkpoints", name, folder / "checkpoint")
    return folder / "checkpoint"


class Recorded:
    """An engine whose worker records its steps."""

    def __init__(self, engine, folder):
        self._engine, self._steps = engine.ready(), folder / "steps.jsonl"
        self.server = Server(address_of(engine.url)).with_model(None)
        self.take_steps()

    @property
    def log(self):
        return self._engine.process.log.read_text()

    def take_steps(self):
        """Those since the last call."""
        lines = self._steps.read_text().splitlines() if self._steps.exists() else []
        self._steps.write_text("")
        return [json.loads(line) for line in lines]

    def call_worker(self, method):
        return self.server.post("/collective_rpc", method=method)["results"][0]


@contextlib.contextmanager
def serving(folder, recipe, *arguments, env=None):
    """`arguments` are those of `patchbay serve`."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    own = {"PYTHONPATH": path, "RECORDS": str(folder), "VLLM_SERVER_DEV_MODE": "1", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
    environment = {name: value for name, value in os.environ.items() if name != FP8_PREFILL_ENV} | own | (env or {})
    begun = time.monotonic()
    with running_engine(folder, [*PATCHBAY, "serve", recipe, "--port", "{port}", *arguments], environment) as engine:
        try:
            recorded = Recorded(engine, folder)
            print(f"The engine started in {time.monotonic() - begun:.0f} s", flush=True)
            yield recorded
        except Exception:
            print(engine.process.log_tail(150))
            raise


def rows_of(steps, kind):
    return sorted({step["rows"] for step in steps if step["kind"] == kind})


def random_ids(length, vocabulary=1000):
    """Gemma's marks are outside this range."""
    return random.Random(length).choices(range(30, vocabulary), k=length)


def random_text(length):
    """A token for each byte."""
    return {"type": "text", "text": "".join(random.Random(length).choices(string.ascii_letters, k=length))}


def image(checkpoint):
    data = base64.b64encode((checkpoint / "given.png").read_bytes()).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def sound(checkpoint):
    data = base64.b64encode((checkpoint / "given.wav").read_bytes()).decode()
    return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}


def _reply(prompt, scored, generated, logprobs):
    """`logprobs[i]` is that of `tokens[i + 1]`, and a part is a range of such indices."""
    given = [entries[str(token)]["logprob"] for token, entries in zip(prompt[1:], scored[1:], strict=True)]
    return {"tokens": prompt + generated, "prompt_length": len(prompt), "logprobs": given + logprobs, "parts": {}}


def _greedy(tokens):
    return {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "prompt_logprobs": 0}


def complete(server, prompt, tokens):
    fields = _greedy(tokens) | {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
    (choice,) = server.post("/v1/completions", prompt=prompt, **fields)["choices"]
    return _reply(prompt, choice["prompt_logprobs"], choice["token_ids"], choice["logprobs"]["token_logprobs"])


def chat(server, content, tokens, omni=False):
    fields = _greedy(tokens) | {"logprobs": True, "top_logprobs": 1, "return_token_ids": True}
    if omni:
        # vllm-omni takes a stage's log-probabilities only from here.
        fields |= {"modalities": ["text"], "sampling_params_list": [_greedy(tokens) | {"logprobs": 1}]}
    reply = server.chat([{"role": "user", "content": content}], **fields)
    (choice,) = reply["choices"]
    logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
    return _reply(reply["prompt_token_ids"], reply["prompt_logprobs"], choice["token_ids"], logprobs)


def in_parts(reply, prompt, decoded, media=()):
    """Names the prompt's tokens and the decoded ones. The prompt is cut where the ids in `media` begin and end."""
    end = reply["prompt_length"]
    parts = {prompt: (0, end)}
    if places := [place for place, token in enumerate(reply["tokens"][:end]) if token in media]:
        first, last = places[0], places[-1] + 1
        parts = {f"{prompt}, before": (0, first), f"{prompt}, media": (first, last), f"{prompt}, after": (last, end)}
    return reply | {"parts": parts | ({decoded: (end, len(reply["logprobs"]))} if decoded else {})}


def faults_against_float32(folder, replies, controls, *, fp8_cache=False):
    """Prints every figure, and returns what is wrong."""
    (folder / "replies.json").write_text(json.dumps({"replies": replies, "controls": controls, "fp8_cache": fp8_cache}))
    in_engine("float32_errors", folder)
    figures, faults, detected = json.loads((folder / "errors.json").read_text()), [], set()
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
            faults.append(f"{part}: too far from float32")
        if not (seen := {name for name, ratio in ratios.items() if ratio > CONTROL_MARGIN * limit}):
            faults.append(f"{part}: detects no control")
        detected |= seen
    # Rounding can lower the likeliest token and raise the chosen one.
    most = 2 * max(rows["floor"]["worst"] for part, rows in figures["parts"].items() if "talker" not in part)
    print(f"A greedy token is at most {figures['shortfall']:.3f} below float32's likeliest; the limit is {most:.3f}")
    if not figures["shortfall"] < most:
        faults.append("a greedy token is not the likeliest")
    return faults + [f"no part detects the control '{name}'" for name in controls if name not in detected]
