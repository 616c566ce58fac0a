"""How vllm-omni configures Qwen3-Omni's stages, and whether it drains them on shutdown."""

import threading
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from serving.in_engine.fake_gpu.cuda_platform import B200, set_capability
from serving.in_engine.fake_gpu.layers import checkpoint_folder
from serving.in_engine.probes import ProbeFinding, combine_cases, probe
from serving.in_engine.probes.formats import FORMATS


def qwen3_omni_folder() -> str:
    from transformers import Qwen3OmniMoeConfig

    hf_config = Qwen3OmniMoeConfig(architectures=["Qwen3OmniMoeForConditionalGeneration"]).to_dict()
    return checkpoint_folder(hf_config | {"quantization_config": FORMATS["ModelOpt NVFP4"]})


def default_stages(folder: str, **flags: Any) -> Any:
    from vllm_omni.entrypoints import utils

    options = {"skip_tokenizer_init": True, "enforce_eager": True, "dtype": "bfloat16", "max_model_len": 128} | flags
    if hasattr(utils, "load_stage_configs_from_model"):
        return utils.load_stage_configs_from_model(folder, base_engine_args=options)
    from vllm_omni.config.config_factory import StageConfigFactory

    return StageConfigFactory.create_from_model(
        folder, trust_remote_code=False, cli_overrides=options, deploy_config_path=None
    ).stage_configs


@probe("omni-drain", "vllm-omni rejects --shutdown-timeout, and drops running requests on shutdown", needs="omni")
def omni_drain() -> ProbeFinding:
    set_capability(B200)
    return combine_cases({"the flag": _check_flag(), "a request in progress": _check_drain()}, "is honoured")


def _check_flag() -> str | None:
    try:
        default_stages(qwen3_omni_folder(), shutdown_timeout=60)
    except ValueError as error:
        if "shutdown_timeout" in str(error):
            return "is rejected"
        raise
    return None


def _check_drain() -> str | None:
    """Shut down a client that has no stages, and one request that finishes a second later."""
    from vllm_omni.entrypoints.async_omni import AsyncOmni

    client = object.__new__(AsyncOmni)
    client.request_states = {"request": None}
    open_when_stopped = []
    client.final_output_task = mock.Mock(cancel=lambda: open_when_stopped.append(len(client.request_states)))
    client._shutdown_base = lambda: None
    threading.Timer(1, client.request_states.clear).start()
    client.shutdown(timeout=60)
    return "loses its output" if open_when_stopped[0] else None


@probe(
    "omni-parallel-start", "vllm-omni counts other stages' memory against a stage that starts beside them", needs="omni"
)
def omni_parallel_start() -> ProbeFinding:
    set_capability(B200)
    return combine_cases({"a stage's KV cache": _check_budget()}, "has the stage's whole budget")


def _check_budget() -> str | None:
    """Profile a stage with a budget of 10 GiB and no memory of its own, after another stage has allocated 4 GiB."""
    from vllm.utils.mem_utils import MemorySnapshot
    from vllm_omni.worker.base import OmniGPUWorkerBase

    used = 0

    def measure(snapshot: Any) -> None:
        snapshot.non_torch_memory = used

    worker = mock.Mock(requested_memory=10 * 2**30, device=torch.device("cuda"))
    worker.cache_config.kv_cache_memory_bytes, worker.model_runner.model_memory_usage = None, 0
    worker.model_runner.profile_cudagraph_memory.return_value = worker._profile_auxiliary_graph_memory.return_value = 0
    with mock.patch.object(MemorySnapshot, "measure", measure), mock.patch("torch.accelerator"):
        worker.init_snapshot, used = MemorySnapshot(device=worker.device), 4 * 2**30
        available = OmniGPUWorkerBase.determine_available_memory(worker)
    return None if available == worker.requested_memory else f"gets {available >> 30} of 10 GiB"


@probe("omni-model-rpc", "vllm-omni cannot report the talker's scores, so `eval` cannot check speech", needs="omni")
def omni_model_rpc() -> ProbeFinding:
    set_capability(B200)
    from vllm_omni.worker.mixins import OmniWorkerMixin

    worker = mock.Mock(get_model=lambda: mock.Mock(double=lambda value: 2 * value))
    reaches = getattr(OmniWorkerMixin, "call_model", lambda *_: None)(worker, "double", 3) == 6
    return combine_cases({"an RPC": None if reaches else "cannot reach the model"}, "reaches the model")


@probe("omni-first-chunk", "Qwen3-Omni's speech stalls after its first chunk on a busy GPU", needs="omni")
def omni_first_chunk() -> ProbeFinding:
    set_capability(B200)
    import vllm_omni
    from vllm_omni.config.stage_config import resolve_deploy_yaml

    profile = resolve_deploy_yaml(Path(vllm_omni.__file__).with_name("deploy") / "qwen3_omni_moe_mrv2.yaml")
    first, second, *_ = profile["connectors"]["connector_of_shared_memory"]["extra"]["codec_chunk_ramp"]
    problem = f"has {first} frames, and the second {second}" if first < second else None
    return combine_cases({"the first chunk": problem}, "plays for longer than the second")


@probe("omni-cold-code2wav", "Code2wav compiles during serving (latency only)", needs="omni")
def omni_cold_code2wav() -> ProbeFinding:
    set_capability(B200)
    return combine_cases({"a generation stage": _check_warm_up()}, "prepares a step before it is ready")


def _check_warm_up() -> str | None:
    from vllm_omni.worker.gpu_generation_worker import GPUGenerationWorker

    worker = mock.MagicMock(use_v2_model_runner=True)
    with mock.patch.object(torch.accelerator, "synchronize"):
        GPUGenerationWorker.compile_or_warm_up_model(worker)
    runner = worker.model_runner
    return None if runner.prepare_inputs.called or runner.execute_model.called else "prepares no step at its start"
