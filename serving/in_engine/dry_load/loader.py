"""Runs one dry load, from parsing the command line to sizing the KV cache."""

import importlib
import os
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.plugins import load_general_plugins

from serving.in_engine.dry_load.checks.inputs import check_inputs
from serving.in_engine.dry_load.command_line import CommandLine, StageConfig, unknown_variables
from serving.in_engine.dry_load.errors.classification import explain
from serving.in_engine.dry_load.forks import in_forks
from serving.in_engine.dry_load.memory.kv_cache import size_kv_cache
from serving.in_engine.dry_load.ranks import RankPosition, RankResult, ranks_to_load
from serving.in_engine.dry_load.weights.unused_tensors import report_unused
from serving.in_engine.dry_load.worker import RankLoader
from serving.in_engine.fake_gpu.meta import NotSimulatedError, frontend, kernels, simulated_values
from serving.messages.dry_load import DryLoadJob, DryLoadResult, GpuSpec, Problem, Stage

_SAFETENSORS_FORMATS = ("auto", "hf", "mistral", "safetensors", "fastsafetensors", "instanttensor")
# Nearly every load needs these, so they are imported once, before forking.
_COMMON_MODULES = (
    "vllm.compilation.backends",
    "vllm.v1.attention.backends.flash_attn",
    "vllm.v1.attention.backends.triton_attn",
    "vllm.v1.worker.gpu.model_runner",
    "vllm.v1.worker.gpu_worker",
)
_GIB = 1 << 30


class DryLoader:
    def __init__(self, gpu: GpuSpec | None, *, omni: bool) -> None:
        self._memory = gpu.cuda_memory if gpu else None
        frontend.install()
        if gpu:
            kernels.install()
            for module in _COMMON_MODULES:
                importlib.import_module(module)
            get_quantization_config("fp8")  # imports every method
        load_general_plugins()
        self.command_line = CommandLine(omni=omni)

    def load(self, job: DryLoadJob) -> DryLoadResult:
        """Runs a job. This permanently changes process state, so call it in a fork."""
        os.environ.update(job.env)
        simulated_values.reset()
        if job.header_only:
            frontend.skip_tokenizer()
        if not job.trust_remote_code:
            frontend.block_remote_code()
        outcome = DryLoadResult(problems=unknown_variables())
        parsed, flag_problems = self.command_line.parse(job.arguments)
        outcome.problems += flag_problems
        try:
            if not flag_problems:
                _use_folders(parsed, job.folders)
                self._load_stages(parsed, job, outcome)
        except Exception as error:  # noqa: BLE001 - any error from vLLM is a result to report
            outcome.problems.append(explain(error))
        return outcome

    def _load_stages(self, parsed: Any, job: DryLoadJob, outcome: DryLoadResult) -> None:
        stages = self.command_line.stages(parsed)
        tasks: list[tuple[StageConfig, Callable[[], Any]]] = []
        for stage in stages:
            _check_load_format(stage.config.load_config, outcome)
            adapters = parsed.lora_modules if stage is stages[0] else None
            tasks += [
                (stage, partial(self._load_rank, stage, position, adapters or []))
                for position in ranks_to_load(stage.config)
            ]
        read_inputs = partial(check_inputs, stages[0].config, parsed.chat_template, header_only=job.header_only)
        work: list[Callable[[], Any]] = [*(task for _, task in tasks), read_inputs]
        *loaded, inputs = in_forks(work)
        for stage in stages:
            ranks = [rank for (owner, _), rank in zip(tasks, loaded, strict=True) if owner is stage]
            self._summarize_stage(stage, ranks, outcome)
        outcome.problems += inputs.problems
        outcome.notes += inputs.notes
        if all(rank.weights is not None for rank in loaded):
            report_unused((rank.tensors for rank in loaded), outcome)
            outcome.problems += self._oversubscribed_gpus(outcome.stages)

    def _load_rank(self, stage: StageConfig, position: RankPosition, adapters: list[Any]) -> RankResult:
        os.environ.update(stage.env)
        return RankLoader(stage.config, position, self._memory, adapters).load()

    def _summarize_stage(self, stage: StageConfig, ranks: list[RankResult], outcome: DryLoadResult) -> None:
        name = getattr(stage.config.model_config, "model_stage", None)
        summary = Stage(number=stage.number, name=name, devices=stage.devices)
        outcome.stages.append(summary)
        for role in ranks[0].backends:
            summary.backends[role] = sorted({backend for rank in ranks for backend in rank.backends[role]})
        problems = list({problem.message: problem for rank in ranks for problem in rank.problems}.values())
        if all(rank.cache_config for rank in ranks):
            problems += size_kv_cache(stage.config, ranks, summary, self._memory)
        for problem in problems:
            problem.stage = stage.number
        outcome.problems += problems
        outcome.notes += sorted({note for rank in ranks for note in rank.notes})

    def _oversubscribed_gpus(self, stages: list[Stage]) -> list[Problem]:
        """Reports oversubscribed GPUs. Each stage sizes its KV cache from total GPU memory, ignoring other stages."""
        claims: dict[str, list[int]] = defaultdict(list)
        for stage in stages:
            for device in stage.devices:
                claims[device].append((stage.weights or 0) + (stage.reserve or 0) + (stage.kv_bytes or 0))
        return [
            Problem(
                kind="memory",
                message=f"The {len(sizes)} stages on GPU {device} claim {sum(sizes) / _GIB:.1f} GiB together, "
                f"and it has {self._memory / _GIB:.1f} GiB.",
            )
            for device, sizes in claims.items()
            if self._memory and len(sizes) > 1 and sum(sizes) > self._memory
        ]


def _use_folders(parsed: Any, folders: dict[str, str]) -> None:
    if parsed.tokenizer in folders:
        parsed.tokenizer = folders[parsed.tokenizer]
    for adapter in parsed.lora_modules or ():
        adapter.path = folders.get(adapter.path, adapter.path)


def _check_load_format(load_config: Any, outcome: DryLoadResult) -> None:
    if load_config.load_format == "runai_streamer":
        load_config.load_format, load_config.model_loader_extra_config = "safetensors", {}
    elif load_config.load_format == "dummy":
        outcome.notes.append("With --load-format dummy, vLLM reads no tensor of the checkpoint, so none was checked.")
    elif load_config.load_format not in _SAFETENSORS_FORMATS:
        raise NotSimulatedError(f"--load-format {load_config.load_format} is not simulated")
