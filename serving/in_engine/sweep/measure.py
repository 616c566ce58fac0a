"""Turns a case into a cell, on this process's GPU."""

import contextlib
import math
import traceback
from collections.abc import Iterator

import torch
from vllm.platforms import current_platform
from vllm.v1.worker.workspace import init_workspace_manager

from serving.in_engine.stand_ins.layers import building, engine_config
from serving.in_engine.sweep.cases import Case, Status, SweepCell
from serving.in_engine.sweep.layer import Layer, relative_error
from serving.in_engine.sweep.pool import Measure, describe

BATCH_SIZES = (5, 120)  # kernels change their tiles, and some their algorithm, between decoding and prefill
# What rounding the activations costs a correct kernel, with room to spare. The weights are exact.
TOLERANCE = {None: 0.02, torch.float8_e4m3fn: 0.09, "nvfp4": 0.25, "mxfp4": 0.3}


@contextlib.contextmanager
def measuring() -> Iterator[Measure]:
    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("highest")
    _check_gpu()
    with building(engine_config()), torch.no_grad():
        init_workspace_manager(torch.device("cuda", torch.cuda.current_device()))
        yield measure


def measure(case: Case) -> SweepCell:
    """Raises if the GPU has faulted, since nothing that this process measured afterwards could be trusted."""
    try:
        cell = _measure(case)
    except Exception as error:  # noqa: BLE001 - reported, and never as a verdict
        traceback.print_exc()
        cell = SweepCell(case, Status.CRASHED, detail=describe(error))
    _check_gpu()
    return cell


def _check_gpu() -> None:
    torch.ones(1, device=current_platform.device_type).item()


def _measure(case: Case) -> SweepCell:
    torch.manual_seed(0)
    with torch.device(current_platform.device_type):
        try:
            layer = Layer(case)
        except (ValueError, NotImplementedError, AssertionError) as error:
            if not is_refusal(error):
                raise
            lacking = "current device" in str(error)
            return SweepCell(case, Status.NOT_RUN if lacking else Status.DECLINED, detail=describe(error))
        batches = [layer.draw_batch(tokens) for tokens in BATCH_SIZES]
        layer.load(batches)
    try:
        layer.prepare_kernel()
        errors = [relative_error(layer.forward(*batch), layer.reference(*batch)) for batch in batches]
    finally:
        layer.release()
    experts = layer.experts.quant_method.moe_kernel.fused_experts
    kernel, tolerance = type(experts).__name__, TOLERANCE[experts.quant_config.quant_dtype]
    if not all(map(math.isfinite, errors)):
        return SweepCell(case, Status.WRONG, None, tolerance, kernel, "the answer is not finite")
    return SweepCell(case, Status.RIGHT if max(errors) <= tolerance else Status.WRONG, max(errors), tolerance, kernel)


def is_refusal(error: BaseException) -> bool:
    """Whether a backend's selector or a quantization method turned the layer down, and said why."""
    source = traceback.extract_tb(error.__traceback__)[-1].filename
    return bool(str(error)) and ("/fused_moe/oracle/" in source or "/layers/quantization/" in source)
