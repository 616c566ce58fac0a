"""The part of vllm-omni's platform interface that Qwen3-Omni uses."""

from pathlib import Path

import vllm_omni
from vllm_omni.platforms.interface import UnspecifiedOmniPlatform


class CpuOmniPlatform(UnspecifiedOmniPlatform):
    device_control_env_var = "CPU_OMNI_DEVICES"

    @classmethod
    def get_omni_ar_worker_cls(cls):
        return "testkit.engines.cpu_omni.workers.AutoregressiveWorker"

    @classmethod
    def get_omni_generation_worker_cls(cls):
        return "testkit.engines.cpu_omni.workers.GenerationWorker"

    @classmethod
    def get_default_stage_config_path(cls):
        return str(Path(vllm_omni.__file__).with_name("deploy"))

    @classmethod
    def get_device_count(cls):
        return 1

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 2**40

    @classmethod
    def supports_torch_inductor(cls):
        return False

    @classmethod
    def synchronize(cls):
        pass
