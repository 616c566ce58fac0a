"""A seeded request in the V1 CPU runner, at a prefill chunk whose sampled token is discarded."""

import contextlib
import importlib.util
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from serving.in_engine.probes import ProbeFinding, absent, present, probe


class _PastTheRewindError(Exception):
    pass


@probe("cpu-seed", "On a CPU, `seed` crashes chunked prefill")
def cpu_seed() -> ProbeFinding:
    if not importlib.util.find_spec("vllm.v1.worker.cpu_model_runner"):
        return absent("This release has no V1 CPU runner.")
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    generator = torch.Generator(device="cpu").manual_seed(1)
    state = generator.get_state()
    runner = object.__new__(CPUModelRunner)
    runner.input_batch = mock.Mock(num_reqs=1, generators={0: generator})
    runner.input_batch.req_ids.copy.side_effect = _PastTheRewindError
    runner.discard_request_mask = SimpleNamespace(np=np.array([True]))
    runner.sampler = lambda **_: torch.rand(1, generator=generator, device="cpu")
    runner._sample(None, None)
    try:
        with contextlib.suppress(_PastTheRewindError):
            runner._bookkeeping_sync(None, None, None, None, 1)
    except RuntimeError as error:
        if "offset" not in str(error):
            raise
        return present(str(error))
    if not torch.equal(generator.get_state(), state):
        return present("The discarded token advances the generator.")
    return absent("The generator is where it was.")
