"""`float32_errors FOLDER` compares the log-probabilities in FOLDER/responses.json with a float32 model's.

For each segment it writes the engine's error, the noise floor (the error of simulated rounding), and the engine's
distance from each control. A control is the float32 model with an injected bug that the test must be able to detect.
"""

import json
import sys
import wave
from collections import defaultdict
from functools import cache
from pathlib import Path
from unittest import mock

import torch
import transformers
from PIL import Image

from tests.gpu.in_engine.float32_model import Float32Model, in_fp8
from tests.gpu.small_decoders import kv_scales

_SCALE_RATIO = kv_scales(0)[1] / kv_scales(0)[0]


class Comparison:
    def __init__(self, folder):
        self._folder, self._checkpoint = folder, folder / "checkpoint"
        self._model = Float32Model(self._checkpoint)
        self._config = self._model.model.config
        self._is_omni = hasattr(self._config, "audio_start_token_id")
        self._media = cache(self._preprocess_media)

    def _preprocess_media(self, image, audio):
        processor = transformers.AutoProcessor.from_pretrained(self._checkpoint)
        pixels = processor.image_processor([Image.open(self._checkpoint / f"{image}.png")], return_tensors="pt")
        if not self._is_omni:
            return {name: pixels[name] for name in ("pixel_values", "image_position_ids")}
        with wave.open(str(self._checkpoint / f"{audio}.wav")) as file:
            samples = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16) / 2**15
        options = {"sampling_rate": 16000, "padding": True, "return_attention_mask": True, "return_tensors": "pt"}
        features = processor.feature_extractor([samples.numpy()], **options)
        return {
            **pixels,
            "input_features": features["input_features"],
            "feature_attention_mask": features["attention_mask"],
        }

    def _score(self, response, image="given", audio="given", bidirectional=True, move=lambda positions: positions):
        ids, inputs = torch.tensor([response["tokens"]]), {}
        positions = torch.arange(ids.shape[1])[None]
        if (is_image := ids == getattr(self._config, "image_token_id", -1)).any():
            inputs = dict(self._media(image, audio))
            if self._is_omni:
                thinker = self._model.model
                positions, _ = (thinker if hasattr(thinker, "get_rope_index") else thinker.model).get_rope_index(
                    ids,
                    inputs["image_grid_thw"],
                    attention_mask=torch.ones_like(ids),
                    audio_seqlens=inputs["feature_attention_mask"].sum(1),
                )
            elif bidirectional:
                inputs["mm_token_type_ids"] = is_image.long()
        return self._model.score(response["tokens"], position_ids=move(positions), **inputs)

    def _score_with_patch(self, target, name, value):
        def score(response):
            with mock.patch.object(target, name, value):
                return self._score(response)

        return score

    def _control(self, name):
        model = self._model
        match name:
            case "another image":
                return lambda response: self._score(response, image="other")
            case "another audio clip":
                return lambda response: self._score(response, audio="other")
            case "a causal mask on the image":
                return lambda response: self._score(response, bidirectional=False)
            case "height and width swapped":
                return lambda response: self._score(response, move=lambda p: p[[0, 2, 1]] if p.ndim == 3 else p)
            case "decoded one position late":
                return lambda response: self._score(
                    response, move=lambda p: p + (torch.arange(p.shape[-1]) >= response["prompt_length"])
                )
            case "no deepstack":
                return self._score_with_patch(model.decoder, "_deepstack_process", lambda hidden, *_: hidden)
            case "keys read with the values' scale":
                return self._score_with_patch(model, "cache_gains", (_SCALE_RATIO, 1))
            case "values read with the keys' scale":
                return self._score_with_patch(model, "cache_gains", (1, 1 / _SCALE_RATIO))
            case "the head in FP8":
                weight = in_fp8(model.model.lm_head.weight, model.model.lm_head.weight.max() / 448)
                return self._score_with_patch(model, "head", lambda hidden: in_fp8(hidden) @ weight.T)
        raise ValueError(name)

    def _talker_states(self, response):
        """Return the hidden states that the worker saved for this request. Its prompt length identifies it."""
        files = sorted(self._folder.glob(f"talker-{response['prompt_length']}-*.pt"))
        return torch.cat([torch.load(file) for file in files]).float()[: len(response["tokens"]) - 1]

    def _distances(self, response, served, scores):
        """Yield by segment each token's absolute log-probability error and the talker input's relative error."""
        kinds = {"": (served["logprobs"] - scores.given).abs()}
        if "states" in served:
            states = self._for_talker(scores)
            kinds[", the talker's input"] = (served["states"] - states).norm(dim=1) / states.norm(dim=1)
        for suffix, errors in kinds.items():
            for part, (start, stop) in response["parts"].items():
                yield part + suffix, errors[start:stop]

    def _for_talker(self, scores):
        config = json.loads((self._checkpoint / "config.json").read_text())
        return scores.layer_inputs[config["talker_config"]["accept_hidden_layer"]][:-1]

    def run(self, responses, controls, fp8_cache):
        found, shortfalls = defaultdict(lambda: defaultdict(list)), []

        def add(name, response, served, scores):
            for part, errors in self._distances(response, served, scores):
                found[part][name].append(errors)

        def values(logprobs, states):
            return {"logprobs": logprobs} | ({"states": states()} if self._is_omni else {})

        served = [
            values(torch.tensor(each["logprobs"]), lambda each=each: self._talker_states(each)) for each in responses
        ]
        exact = [self._score(response) for response in responses]
        for response, own, scores in zip(responses, served, exact, strict=True):
            add("error", response, own, scores)
            shortfalls += (scores.best - scores.given)[response["prompt_length"] - 1 :].tolist()
        for name in controls:
            control = self._control(name)
            for response, own in zip(responses, served, strict=True):
                add(name, response, own, control(response))
        self._model.simulate_rounding(fp8_cache)
        for response, scores in zip(responses, exact, strict=True):
            rounded = self._score(response)
            add("floor", response, values(rounded.given, lambda rounded=rounded: self._for_talker(rounded)), scores)

        def summary(errors):
            return {"mean": float(errors.mean()), "worst": float(errors.max()), "tokens": len(errors)}

        parts = {part: {name: summary(torch.cat(each)) for name, each in rows.items()} for part, rows in found.items()}
        return {"parts": parts, "shortfall": max(shortfalls)}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with torch.no_grad():
        figures = Comparison(folder).run(**json.loads((folder / "responses.json").read_text()))
    (folder / "errors.json").write_text(json.dumps(figures))
