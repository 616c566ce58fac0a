"""An error is a fault or unknown by how it arose. Each is injected into the real engine, and worded alike."""

import textwrap

import pytest

from testkit.checkpoints.shards import write_checkpoint
from testkit.checkpoints.tiny_qwen import qwen3_moe

pytestmark = pytest.mark.slow

# A checkpoint's own config class runs inside the dry load, and can put code in vLLM's name after the load.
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

def insist(holds, place=None):
    if not holds:
        raise ValueError("unsupported")

def process(model, *_):
    weight = model.lm_head.weight
{body}
"""
STOP = ':\n    raise ValueError("unsupported")'
OF_THE_STAND_INS = {
    "a device": f"if weight.device.type != 'cuda'{STOP}",
    "a device, by way of a variable": f"place = str(weight.device)\nrows = len(weight)\nif 'cuda' not in place{STOP}",
    "a device, by way of a helper": "insist(weight.device.type == 'cuda')",
    "a device, handed on by name": "on_card = weight.device.type == 'cuda'\ninsist(holds=on_card)",
    "an address": f"if not weight.data_ptr(){STOP}",
    "a weight's value": f"if weight.abs().max() < 5{STOP}",
    "a shape that depends on values": "weight[weight > 0].view(7, 11)",
    "the driver": f"if not torch.cuda.is_available(){STOP}",
    "a stream": f"if not torch.cuda.current_stream().query(){STOP}",
    "a program": f"if not shutil.which('a-compiler'){STOP}",
    "a library": f"try:\n    import a_library\nexcept ImportError{STOP}",
    "a property of the card": "torch.cuda.get_device_properties(0).pci_bus_id",
}
OF_THE_DEPLOYMENT = {
    "a shape": f"if weight.shape[0] % 7{STOP}",
    "a shape, after a look at the device": f"place = weight.device\nif weight.shape[0] % 7{STOP}",
    "a shape, by way of a helper": "place = weight.device\ninsist(weight.shape[0] % 7 == 0, place)",
    "the card": f"if torch.cuda.get_device_capability() < (10, 0){STOP}",
    "torch's own rule": "weight.view(7, -1)",
}


@pytest.mark.parametrize("name", OF_THE_STAND_INS | OF_THE_DEPLOYMENT)
def test_an_error_that_rests_on(check, tmp_path, name):
    injected, body = tmp_path / "injected.py", (OF_THE_STAND_INS | OF_THE_DEPLOYMENT)[name]
    injected.write_text(INJECTED.format(body=textwrap.indent(body, "    ")))
    config, tensors = qwen3_moe(model_type="mine", auto_map={"AutoConfig": "mine.MineConfig"}, num_hidden_layers=1)
    folder = write_checkpoint(tmp_path / "model", config, tensors)
    (folder / "mine.py").write_text(CONFIG.format(path=str(injected)))
    report = check(folder, "--trust-remote-code", options={"remedy_seconds": 0})
    assert report.verdict == ("unknown" if name in OF_THE_STAND_INS else "fail"), report.findings
    assert report.findings[0].raised_at.startswith(str(injected))
