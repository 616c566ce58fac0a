"""Voice activity detection with Silero's ONNX model. Importing its package would change torch's thread count."""

import functools
from importlib.metadata import distribution
from typing import Any

import numpy as np
import onnxruntime
from scipy.signal import resample_poly

# The model reads 512 new samples at 16 kHz, after the last 64 of the previous frame.
_RATE, _CONTEXT = np.array(16_000), 64


@functools.cache
def _model() -> Any:
    options = onnxruntime.SessionOptions()
    options.inter_op_num_threads = options.intra_op_num_threads = 1
    file = distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
    return onnxruntime.InferenceSession(str(file), options, providers=["CPUExecutionProvider"])


class SileroScorer:
    """Gives the probability of speech in each 32 ms frame of one stream."""

    def __init__(self) -> None:
        self._state = np.zeros((2, 1, 128), np.float32)
        self._samples = np.zeros(_CONTEXT, np.float32)

    def __call__(self, frame: bytes) -> float:
        new = resample_poly(np.frombuffer(frame, "<i2") / 2**15, up=2, down=3)
        self._samples = np.concatenate([self._samples[-_CONTEXT:], new], dtype=np.float32)
        inputs = {"input": self._samples[None], "state": self._state, "sr": _RATE}
        probability, self._state = _model().run(None, inputs)
        return float(probability.item())
