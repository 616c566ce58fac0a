"""Starts vLLM's real worker as one rank, and has it load the model and its draft."""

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
from serving.in_engine.dry_load.checks.kernel_limits import broken_limits
from serving.in_engine.dry_load.checks.lora import check_adapters
from serving.in_engine.dry_load.checks.pipeline import cut_sharing
from serving.in_engine.dry_load.errors import error_attribution
from serving.in_engine.dry_load.errors.classification import explain
from serving.in_engine.dry_load.memory.kv_cache import plan_for_one_rank
from serving.in_engine.dry_load.memory.reserve import estimate_reserve, reserve_after_warm_up
from serving.in_engine.dry_load.ranks import Loaded, Place
from serving.in_engine.dry_load.weights.audit import Audit
from serving.in_engine.dry_load.weights.header_loader import open_header
from serving.in_engine.fake_gpu.meta import constant, distributed
from serving.in_engine.fake_gpu.meta.contents import allocator, contents_of
from serving.in_engine.fake_gpu.meta.tensors import META, watch, without_data
from serving.messages.dry_load import Problem

_READERS = ("safetensors", "multi_thread_safetensors", "fastsafetensors", "instanttensor")


class Rank:
    def __init__(self, config: Any, place: Place, card_memory: int | None, adapters: Sequence[Any] = ()) -> None:
        self._config, self._place, self._card_memory = config, place, card_memory
        self._adapters = list(adapters)
        self._audits: list[Audit] = []
        self._result = Loaded()

    def load(self) -> Loaded:
        result = self._result
        layers.keep_lookup_names()
        self._audit_loads()
        # It would run the media processor, which is checked apart from the ranks.
        MultiModalBudget.__init__ = constant(None)
        with without_data():
            try:
                self._run_worker()
            except Exception as error:  # noqa: BLE001 - whatever stops vLLM is the answer
                failure = explain(error, self._audits[-1] if self._audits else None)
                # A draft that fails while it is built has no audit yet.
                modules = (step.tb_frame.f_globals.get("__name__", "") for step in error_attribution.steps_of(error))
                failure.in_draft = len(self._audits) > 1 or any(".spec_decode." in name for name in modules)
                # A draft's own audit is not final until it has been given the target's embedding and head.
                silent = [problem for audit in self._audits[:1] for problem in audit.standing_problems()]
                result.problems = [failure, *(p for p in silent if p.kind != failure.kind)]
            result.backends = layers.backends([audit.model for audit in self._audits])
        return result

    def _run_worker(self) -> None:
        config, result = self._config, self._result
        worker = self._start_worker()
        worker.load_model()
        models = [audit.model for audit in self._audits]
        result.problems = list(self._standing_problems())
        result.problems += broken_limits(models) if self._card_memory else []
        result.problems += cut_sharing(config, models[0]) if self._place.pipeline_stage else []
        # The CPU's runner measures the host's memory, which holds no weights here.
        measured = getattr(worker.model_runner, "model_memory_usage", 0) if self._card_memory else 0
        result.weights = int(measured) or layers.parameter_bytes(models)
        result.work_buffers = layers.work_buffer_bytes(models) if measured else 0
        with set_current_vllm_config(config):
            current_platform.update_block_size_for_backend(config)
            result.kv_specs = versions.kv_cache_layers(worker.worker)
            result.kv_layouts = worker.get_supported_kv_cache_layouts()
            result.cache_config = copy.copy(config.cache_config)
            if self._card_memory:
                result.reserve = estimate_reserve(config, worker.model_runner, models, result.weights)
                cache = self._set_up_attention(worker)
                if result.kv_specs and versions.sizes_cache_after_warm_up(config.cache_config):
                    result.reserve = reserve_after_warm_up(config, worker.model_runner, models, result.weights, cache)
            result.problems += check_adapters(worker, config, self._adapters)

    def _standing_problems(self) -> Iterator[Problem]:
        for audit in self._audits:
            for problem in audit.standing_problems():
                problem.in_draft = audit is not self._audits[0]
                yield problem

    def _set_up_attention(self, worker: Any) -> int:
        """Attention backends refuse some settings only when they are given their cache. Returns that cache's bytes."""
        result, before = self._result, allocator.allocated
        # A connector would reach out to its peers.
        self._config.kv_transfer_config = None
        try:
            if plan := plan_for_one_rank(self._config, result, self._card_memory):
                return versions.allocate_kv_cache(worker.worker, plan)
        except Exception as error:  # noqa: BLE001 - whatever stops vLLM is the answer
            failure = explain(error)
            if failure.severity == "fault":
                result.problems.append(failure)
            else:
                result.notes.append(f"The weights load, but attention's set-up could not be checked: {failure.message}")
        return allocator.allocated - before

    def _start_worker(self) -> Any:
        parallel = self._config.parallel_config
        per_stage = parallel.world_size // parallel.pipeline_parallel_size
        rank = self._place.pipeline_stage * per_stage + (per_stage - 1) * self._place.last_shard
        replica = (parallel.data_parallel_size - 1) * self._place.last_shard
        self._config.load_config.device = META.type
        worker = distributed.start_worker(self._config, replica * parallel.world_size + rank)
        if not self._card_memory:
            # Models that run on Transformers' code put some of their parameters on this device.
            self._config.device_config.device = META
        return worker

    def _audit_loads(self) -> None:
        load_weights = default_loader.DefaultModelLoader.load_weights

        def begin(model: nn.Module) -> Audit:
            layers.discount_absent_parts(model)
            self._audits.append(Audit(model, first_shard=self._place.first_shard, last_shard=self._place.last_shard))
            return self._audits[-1]

        def load_from_headers(loader: Any, model: nn.Module, model_config: Any) -> None:
            audit = begin(model)
            for reader in _READERS:
                setattr(default_loader, f"{reader}_weights_iterator", audit.feed.tensors)
            load_model, watch.on_copy = model.load_weights, audit.on_copy

            def load_and_audit(weights: Any) -> Any:
                claimed = load_model(weights)
                audit.finish(claimed)
                return claimed

            model.load_weights = load_and_audit
            load_weights(loader, model, model_config)
            watch.on_copy = constant(None)
            audit.release()
            for name, used in audit.used():
                self._result.tensors[name] = used or self._result.tensors.get(name, False)

        def load_made_up_weights(_: Any, model: nn.Module, __: Any) -> None:
            audit = begin(model)
            audit.feed.find_twins([])
            audit.release()
            for parameter in model.parameters():
                contents_of(parameter).value, contents_of(parameter).guessed = 1, True

        default_loader.DefaultModelLoader.load_weights = load_from_headers
        weight_utils.safe_open = open_header
        dummy_loader.DummyModelLoader.load_weights = load_made_up_weights
