"""Compares a server's speech for given codes with Transformers' code2wav on all the codes at once, in float32."""

import base64
import json
import random
import subprocess
import sys
from pathlib import Path

FRAMES = 128


def errors_of_a_long_stream(server, python, checkpoint):
    """Returns the relative errors of the server, of BF16, and of chunks that see only 25 earlier frames."""
    rng = random.Random(0)
    codes = [[rng.randrange(2048) for _ in range(16)] for _ in range(FRAMES)]
    fields = {"modalities": ["text", "audio"], "audio": {"format": "pcm16"}, "speech_codes": codes, "max_tokens": 2}
    [choice] = server.chat([{"role": "user", "content": "Hello"}], **fields)["choices"]
    given = json.dumps([codes, choice["message"]["audio"]["data"]])
    command = [python, "-m", __name__, checkpoint]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], input=given, stdout=subprocess.PIPE, text=True, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def _errors(checkpoint, codes, served):
    import torch
    from safetensors.torch import load_file

    from testkit.layers.speech import random_code2wav

    settings = json.loads((checkpoint / "config.json").read_text())["code2wav_config"]
    stored = load_file(checkpoint / "speech.safetensors")
    exact, rounded = random_code2wav(**settings)
    for model in (exact, rounded):
        model.load_state_dict({name: stored[f"code2wav.{name}"] for name in model.state_dict()})
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.allow_tf32 = False
    codes = torch.tensor(codes, device=device).T[None]
    whole, chunk = exact.to(device)(codes).flatten(), 25 * exact.total_upsample
    results = {
        "served": torch.frombuffer(bytearray(base64.b64decode(served)), dtype=torch.int16).to(device) / 2**15,
        "BF16": rounded.to(device)(codes).flatten(),
        "without state": torch.cat([whole[:-chunk], exact(codes[:, :, -50:]).flatten()[-chunk:]]),
    }
    spans = {"served": len(whole), "BF16": len(whole), "without state": chunk}
    return {name: float((results[name] - whole).norm() / whole[-span:].norm()) for name, span in spans.items()}


if __name__ == "__main__":
    print(json.dumps(_errors(Path(sys.argv[1]), *json.load(sys.stdin))))
