"""Loads every rank of one deployment from its command line, and returns the errors in its shards."""

import os
from pathlib import Path

import torch

from serving.in_engine.fake_gpu.meta import frontend
from tests.sharding.in_engine import checkpoint, injected_bugs, kernels
from tests.sharding.in_engine.comparison import Comparison
from tests.sharding.in_engine.ranks import load_rank
from tests.sharding.in_engine.reductions import FakeAllReduceMax


@torch.no_grad()
def check(command_line, job):
    """This patches the process permanently, so call it in a fork."""
    os.environ.update(job["env"])
    frontend.skip_tokenizer()
    kernels.install()
    if job["bug"]:
        getattr(injected_bugs, job["bug"])()
    for folder, contents in job["checkpoints"].items():
        if not Path(folder, "config.json").exists():
            checkpoint.write(Path(folder), *contents)
    parsed, refusals = command_line.parse(job["arguments"])
    assert not refusals, refusals
    stages = command_line.stages(parsed)
    served = {"with_mtp": parsed.speculative_config is not None, "with_speech": len(stages) > 1}
    checkpoints = {folder: checkpoint.Checkpoint(Path(folder), **served) for folder in job["checkpoints"]}
    all_reduce = FakeAllReduceMax()
    comparison = _compare(stages, checkpoints)
    if all_reduce.values:
        all_reduce.start_round()
        comparison = _compare(stages, checkpoints)
    backends = {way: sorted(names) for way, names in comparison.backends.items()}
    return {"errors": comparison.finish(), "backends": backends}


def _compare(stages, checkpoints):
    comparison = Comparison(checkpoints)
    for stage in stages:
        os.environ.update(stage.env)
        parallel = stage.config.parallel_config
        for rank in range(parallel.world_size_across_dp):
            for model, folder in load_rank(stage.config, rank):
                comparison.add(model, folder, rank, parallel.tensor_parallel_size)
    return comparison
