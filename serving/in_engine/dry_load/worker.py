"""Starts vLLM's real worker as one rank, and loads the model and its draft."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import default_loader, dummy_loader, weight_utils
from vllm.multimodal.encoder_budget import MultiModalBudget
from vllm.platforms import current_platform

from serving.in_engine import versions
from serving.in_engine.dry_load import layers
from serving.in_engine.dry_load.checks.kernel_limits import violated_limits
from serving.in_engine.dry_load.checks.lora import check_adapters
from serving.in_engine.dry_load.checks.pipeline import check_indexer_split
from serving.in_engine.dry_load.errors import error_attribution
from serving.in_engine.dry_load.errors.classification import explain
from serving.in_engine.dry_load.memory.kv_cache import plan_for_one_rank
from serving.in_engine.dry_load.memory.reserve import estimate_reserve, reserve_after_warm_up
from serving.in_engine.dry_load.ranks import RankPosition, RankResult
from serving.in_engine.dry_load.weights.audit import LoadAudit
from serving.in_engine.dry_load.weights.header_loader import open_header
from serving.in_engine.fake_gpu.meta import constant, distributed
from serving.in_engine.fake_gpu.meta.contents import allocator, storage_state
from serving.in_engine.fake_gpu.meta.tensors import META, meta_tensors, observer
from serving.messages.dry_load import Problem

_WEIGHT_ITERATORS = ("safetensors", "multi_thread_safetensors", "fastsafetensors", "instanttensor")


class RankLoader:
    def __init__(
        self, config: Any, position: RankPosition, gpu_memory: int | None, adapters: Sequence[Any] = ()
    ) -> None:
        self._config, self._position, self._gpu_memory = config, position, gpu_memory
        self._adapters = list(adapters)
        self._audits: list[LoadAudit] = []
        self._result = RankResult()

    def load(self) -> RankResult:
        result = self._result
        layers.record_lookup_names()
        self._audit_loads()
        # It would run the multimodal processor, which `checks.inputs` checks separately.
        MultiModalBudget.__init__ = constant(None)
        with meta_tensors():
            try:
                self._run_worker()
            except Exception as error:  # noqa: BLE001 - any error from vLLM is a result to report
                failure = explain(error, self._audits[-1] if self._audits else None)
                # A draft that fails while it is built has no audit yet.
                modules = (
                    step.tb_frame.f_globals.get("__name__", "") for step in error_attribution.traceback_entries(error)
                )
                failure.in_draft = len(self._audits) > 1 or any(".spec_decode." in name for name in modules)
                # A draft's audit is not final until the draft shares the target's embedding and LM head.
                silent = [problem for audit in self._audits[:1] for problem in audit.current_problems()]
                result.problems = [failure, *(p for p in silent if p.kind != failure.kind)]
            result.backends = layers.backends([audit.model for audit in self._audits])
        return result

    def _run_worker(self) -> None:
        config, result = self._config, self._result
        worker = self._start_worker()
        worker.load_model()
        models = [audit.model for audit in self._audits]
        result.problems = list(self._current_problems())
        result.problems += violated_limits(models) if self._gpu_memory else []
        result.problems += check_indexer_split(config, models[0]) if self._position.pipeline_stage else []
        # The CPU model runner measures host memory, which holds no weights in a dry load.
        measured = getattr(worker.model_runner, "model_memory_usage", 0) if self._gpu_memory else 0
        result.weights = int(measured) or layers.parameter_bytes(models)
        result.work_buffers = layers.work_buffer_bytes(models) if measured else 0
        with set_current_vllm_config(config):
            current_platform.update_block_size_for_backend(config)
            result.kv_specs = versions.kv_cache_layers(worker.worker)
            result.kv_layouts = worker.get_supported_kv_cache_layouts()
            result.cache_config = copy.copy(config.cache_config)
            if self._gpu_memory:
                result.reserve = estimate_reserve(config, worker.model_runner, models, result.weights)
                cache = self._set_up_attention(worker)
                if result.kv_specs and versions.sizes_cache_after_warm_up(config.cache_config):
                    result.reserve = reserve_after_warm_up(config, worker.model_runner, models, result.weights, cache)
            result.problems += check_adapters(worker, config, self._adapters)

    def _current_problems(self) -> Iterator[Problem]:
        for audit in self._audits:
            for problem in audit.current_problems():
                problem.in_draft = audit is not self._audits[0]
                yield problem

    def _set_up_attention(self, worker: Any) -> int:
        """Allocates the KV cache and returns its bytes. Attention backends reject some settings only at this step."""
        result, before = self._result, allocator.allocated
        # A KV connector would connect to its peers.
        self._config.kv_transfer_config = None
        try:
            if plan := plan_for_one_rank(self._config, result, self._gpu_memory):
                return versions.allocate_kv_cache(worker.worker, plan)
        except Exception as error:  # noqa: BLE001 - any error from vLLM is a result to report
            failure = explain(error)
            if failure.severity == "fault":
                result.problems.append(failure)
            else:
                result.notes.append(f"The weights load, but attention setup could not be checked: {failure.message}")
        return allocator.allocated - before

    def _start_worker(self) -> Any:
        parallel = self._config.parallel_config
        per_stage = parallel.world_size // parallel.pipeline_parallel_size
        rank = self._position.pipeline_stage * per_stage + (per_stage - 1) * self._position.last_shard
        replica = (parallel.data_parallel_size - 1) * self._position.last_shard
        self._config.load_config.device = META.type
        worker = distributed.start_worker(self._config, replica * parallel.world_size + rank)
        if not self._gpu_memory:
            # Models on the Transformers backend create some of their parameters on this device.
            self._config.device_config.device = META
        return worker

    def _audit_loads(self) -> None:
        load_weights = default_loader.DefaultModelLoader.load_weights

        def begin(model: nn.Module) -> LoadAudit:
            layers.exclude_disabled_modules(model)
            self._audits.append(
                LoadAudit(model, first_shard=self._position.first_shard, last_shard=self._position.last_shard)
            )
            return self._audits[-1]

        def load_from_headers(loader: Any, model: nn.Module, model_config: Any) -> None:
            audit = begin(model)
            for reader in _WEIGHT_ITERATORS:
                setattr(default_loader, f"{reader}_weights_iterator", audit.header_loader.tensors)
            load_model, observer.on_copy = model.load_weights, audit.on_copy

            def load_and_audit(weights: Any) -> Any:
                claimed = load_model(weights)
                audit.finish(claimed)
                return claimed

            model.load_weights = load_and_audit
            load_weights(loader, model, model_config)
            observer.on_copy = constant(None)
            audit.release()
            for name, used in audit.used():
                self._result.tensors[name] = used or self._result.tensors.get(name, False)

        def load_dummy_weights(_: Any, model: nn.Module, __: Any) -> None:
            audit = begin(model)
            audit.header_loader.find_duplicate_layers([])
            audit.release()
            for parameter in model.parameters():
                storage_state(parameter).value, storage_state(parameter).guessed = 1, True

        default_loader.DefaultModelLoader.load_weights = load_from_headers
        weight_utils.safe_open = open_header
        dummy_loader.DummyModelLoader.load_weights = load_dummy_weights
