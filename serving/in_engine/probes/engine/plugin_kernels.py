"""Whether a plugin's NVFP4 kernels can be selected."""

import os
import sys
import tempfile
from pathlib import Path

from serving.in_engine.fake_gpu.layers import expert_layer, worker_context
from serving.in_engine.probes import ProbeFinding, check_cases, import_or_skip, probe
from serving.in_engine.probes.formats import config_for


@probe("nvfp4-plugins", "NVFP4 experts cannot use plugin kernels, such as Patchbay's for Hopper (speed only)")
def nvfp4_plugins() -> ProbeFinding:
    _install_plugin()
    cases = {"automatic choice": ("auto", "PluginExperts"), "--moe-backend marlin": ("marlin", "MarlinExperts")}
    return check_cases(_check_selected_kernel, cases, "the plugin's kernels come first, unless a backend is named")


def _check_selected_kernel(backend: str, expected: str) -> str | None:
    marlin = import_or_skip("vllm.model_executor.layers.fused_moe.experts.marlin_moe").MarlinExperts
    globals()["PluginExperts"] = type("PluginExperts", (marlin,), {})
    with worker_context(config_for("ModelOpt NVFP4", moe_backend=backend)) as config:
        chosen = expert_layer(config.quant_config, 256).quant_method.experts_cls.__name__
    return None if chosen == expected else f"gives {chosen}"


def _install_plugin() -> None:
    info = Path(tempfile.mkdtemp(), "probe_plugin-1.dist-info")
    info.mkdir()
    (info / "entry_points.txt").write_text(f"[vllm.nvfp4_experts]\nprobe_plugin = {__name__}:PluginExperts\n")
    sys.path.append(str(info.parent))
    os.environ["VLLM_PLUGINS"] = "probe_plugin"
