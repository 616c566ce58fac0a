"""An error is a fault or unknown by how it arose. Each is injected into the real engine with the same message."""

import textwrap

import pytest

from testkit.checkpoints.shards import write_checkpoint
from testkit.checkpoints.tiny_qwen import qwen3_moe

pytestmark = pytest.mark.slow

# A checkpoint's config class runs inside the dry load. This one installs a post-load hook under a vllm module name.
CONFIG = """
import runpy
from transformers import Qwen3MoeConfig
from vllm.model_executor.model_loader import base_loader

base_loader.process_weights_after_loading = runpy.run_path({path!r}, run_name="vllm.injected")["process"]

class MineConfig(Qwen3MoeConfig):
    model_type = "mine"
"""
INJECTED = """
import shutil
import torch

def require(holds, place=None):
    if not holds:
        raise ValueError("unsupported")

def process(model, *_):
    weight = model.lm_head.weight
{body}
"""
RAISE = ':\n    raise ValueError("unsupported")'
CAUSED_BY_SIMULATION = {
    "a device": f"if weight.device.type != 'cuda'{RAISE}",
    "a device, through a variable": f"place = str(weight.device)\nrows = len(weight)\nif 'cuda' not in place{RAISE}",
    "a device, through a helper": "require(weight.device.type == 'cuda')",
    "a device, passed by keyword": "on_gpu = weight.device.type == 'cuda'\nrequire(holds=on_gpu)",
    "an address": f"if not weight.data_ptr(){RAISE}",
    "a weight's value": f"if weight.abs().max() < 5{RAISE}",
    "a shape that depends on values": "weight[weight > 0].view(7, 11)",
    "the driver": f"if not torch.cuda.is_available(){RAISE}",
    "a stream": f"if not torch.cuda.current_stream().query(){RAISE}",
    "a program": f"if not shutil.which('a-compiler'){RAISE}",
    "a library": f"try:\n    import a_library\nexcept ImportError{RAISE}",
    "a GPU property": "torch.cuda.get_device_properties(0).pci_bus_id",
}
CAUSED_BY_DEPLOYMENT = {
    "a shape": f"if weight.shape[0] % 7{RAISE}",
    "a shape, after a look at the device": f"place = weight.device\nif weight.shape[0] % 7{RAISE}",
    "a shape, through a helper": "place = weight.device\nrequire(weight.shape[0] % 7 == 0, place)",
    "the compute capability": f"if torch.cuda.get_device_capability() < (10, 0){RAISE}",
    "a torch shape check": "weight.view(7, -1)",
}


@pytest.mark.parametrize("name", CAUSED_BY_SIMULATION | CAUSED_BY_DEPLOYMENT)
def test_error_that_depends_on(check, tmp_path, name):
    injected, body = tmp_path / "injected.py", (CAUSED_BY_SIMULATION | CAUSED_BY_DEPLOYMENT)[name]
    injected.write_text(INJECTED.format(body=textwrap.indent(body, "    ")))
    config, tensors = qwen3_moe(model_type="mine", auto_map={"AutoConfig": "mine.MineConfig"}, num_hidden_layers=1)
    folder = write_checkpoint(tmp_path / "model", config, tensors)
    (folder / "mine.py").write_text(CONFIG.format(path=str(injected)))
    report = check(folder, "--trust-remote-code", options={"remedy_seconds": 0})
    assert report.verdict == ("unknown" if name in CAUSED_BY_SIMULATION else "fail"), report.findings
    assert report.findings[0].raised_at.startswith(str(injected))
