"""A race between writing W4A8 scales and packing them on another CUDA stream."""

from unittest import mock

import torch
from vllm import _custom_ops as ops

from serving.in_engine.probes import ProbeFinding, absent, not_applicable, present, probe

_BUSY_CYCLES = 200_000_000


@probe("w4a8-scale-packing", "W4A8 scales are packed without synchronizing the stream that writes them")
def w4a8_scale_packing() -> ProbeFinding:
    calls = mock.Mock()
    torch.accelerator.synchronize = torch.cuda.synchronize = calls.wait
    torch.ops._C.cutlass_pack_scale_fp8 = calls.pack
    ops.cutlass_pack_scale_fp8(torch.ones(8, 128).to(torch.float8_e4m3fn))
    if [name for name, *_ in calls.mock_calls] == ["wait", "pack"]:
        return absent("the device is synchronized first")
    return present("the op is called without a sync; w4a8-scale-packing-gpu tests whether it syncs internally")


@probe("w4a8-scale-packing-gpu", "On a busy GPU, W4A8 scales are packed before they are written", needs="gpu")
def w4a8_scale_packing_gpu() -> ProbeFinding:
    if not hasattr(torch.ops._C, "cutlass_pack_scale_fp8") or torch.cuda.get_device_capability() != (9, 0):
        return not_applicable("This host does not run CUTLASS's W4A8 kernels.")
    scales = torch.ones(8, 128, device="cuda").to(torch.float8_e4m3fn)
    expected = ops.cutlass_pack_scale_fp8(scales).float()
    # vLLM runs on a non-default stream.
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(scales)
        torch.cuda.synchronize()
        torch.cuda._sleep(_BUSY_CYCLES)
        packed = ops.cutlass_pack_scale_fp8(late.copy_(scales))
    torch.cuda.synchronize()
    if torch.equal(packed.float(), expected):
        return absent("the scales are packed after they are written")
    return present("the packed scales are stale")
