"""A reference with speech, and the responses of a server that speaks it."""

import base64
import json
import random
import struct

from serving.catalog.recipes import load_recipe
from serving.messages.reference import SAMPLE_STRIDE

DEMO_REFERENCE = load_recipe("demo").reference
FRAMES, GROUPS, SAMPLES = 60, 16, 200


def spoken(seed, talker=0, predictor=0, code2wav=0):
    """The same speech for every seed, but for noise of these sizes."""
    signal, noise = random.Random(0), random.Random(seed)

    def scores(count, error):
        return {
            "logprobs": [signal.uniform(-9, -3) + noise.gauss(0, 0.02 * error) for _ in range(count)],
            "top": [0] * count,
        }

    return {
        "talker": scores(FRAMES, talker),
        "predictor": scores(FRAMES * (GROUPS - 1), predictor),
        "samples": [round(signal.gauss(0, 3000) + noise.gauss(0, 90 * code2wav)) for _ in range(SAMPLES)],
    }


def write_reference(folder, frames=FRAMES):
    utterance = {"prompt": "Hi", "voice": "ethan", "reply_token": 1, "reply_length": 2}
    utterance |= {"codes": [[0] * GROUPS] * frames, "exact": spoken(0), "rounded": spoken(1, 1, 1, 1)}
    path = folder / "reference.json"
    path.write_text(json.dumps(json.loads(DEMO_REFERENCE.read_text()) | {"format": 2, "speech": [utterance]}))
    return path


def audio_of(speech):
    rest = iter(speech["predictor"]["logprobs"])
    samples = [sample for sample in speech["samples"] for _ in range(SAMPLE_STRIDE)]
    return {
        "data": base64.b64encode(struct.pack(f"<{len(samples)}h", *samples)).decode(),
        "logprobs": [[first, *(next(rest) for _ in range(GROUPS - 1))] for first in speech["talker"]["logprobs"]],
        "top_codes": [[0] * GROUPS] * FRAMES,
    }
