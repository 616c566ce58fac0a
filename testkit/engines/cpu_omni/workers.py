"""vLLM's CPU worker, with vllm-omni's V2 model runners. The API server imports this before it starts the stages."""

import multiprocessing

import torch
from vllm.model_executor.model_loader import utils as loader_utils
from vllm.utils import jit_monitor
from vllm.v1.worker.cpu import model_runner
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.sample import sampler, states
from vllm.v1.worker.gpu.warmup import warmup_kernels
from vllm_omni.engine import stage_engine_core_proc_manager
from vllm_omni.worker.gpu_ar_model_runner import GPUARModelRunner
from vllm_omni.worker.gpu_generation_worker import GPUGenerationWorker
from vllm_omni.worker.mixins import OmniWorkerMixin
from vllm_omni.worker_v2.model_states.eager_mtp import EagerMTPState
from vllm_omni.worker_v2.omni_ar_model_runner import OmniARModelRunner
from vllm_omni.worker_v2.omni_generation_model_runner import OmniGenerationModelRunner

from testkit.engines.cpu_omni import compilations

# Each spawned stage would import vLLM again.
stage_engine_core_proc_manager.get_mp_context = lambda: multiprocessing.get_context("fork")
# Sampling is greedy. Triton's interpreter is slow on a whole vocabulary, and cannot run the top-k kernel.
sampler.gumbel_sample = compilations.replaced(sampler.gumbel_sample, lambda logits: logits.argmax(-1))
sampler.apply_top_k_top_p = compilations.replaced(sampler.apply_top_k_top_p, lambda logits: logits)
states.apply_top_k_top_p = sampler.apply_top_k_top_p
# The runner's kernels around the code predictor, as on a GPU.
EagerMTPState._fast_path_ok = lambda *_: True


class AutoregressiveWorker(OmniWorkerMixin, CPUWorker):
    # vllm-omni checks this attribute, which names the V1 runner.
    model_runner_cls = GPUARModelRunner
    runner = OmniARModelRunner

    def init_device(self):
        torch.cuda.set_device = torch.accelerator.set_device_index = lambda _: None
        self.use_v2_model_runner, model_runner.CPUModelRunner = True, self.runner
        # A forked stage inherits the class that the API server took from vLLM's registry, and not vllm-omni's.
        loader_utils._MODEL_ARCH_BY_HASH.clear()
        super().init_device()

    def compile_or_warm_up_model(self):
        """The GPU worker's steps, without its graphs."""
        with compilations.skipping("vllm.v1.worker.gpu.sample", "vllm.v1.worker.gpu.structured_outputs"):
            self.model_runner.jit_warmup_registry.warmup()
            warmup_kernels(self.model_runner, self.execute_model, self.sample_tokens)
        self._maybe_activate_jit_monitor()
        return super().compile_or_warm_up_model()

    def _maybe_activate_jit_monitor(self):
        jit_monitor.activate()


class GenerationWorker(AutoregressiveWorker):
    runner = OmniGenerationModelRunner
    compile_or_warm_up_model = GPUGenerationWorker.compile_or_warm_up_model

    def _capture_auxiliary_graphs(self):
        pass
