"""Measures the error of one sweep case on this process's GPU."""

import contextlib
import importlib
import math
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1.worker.workspace import init_workspace_manager

from serving.in_engine.fake_gpu.layers import worker_context
from serving.in_engine.fork_pool import describe_crash
from serving.in_engine.sweep.layer import SweepLayer, relative_error
from serving.in_engine.sweep.pool import Measure
from serving.messages.sweep import Case, Status, SweepCell

# Tokens times experts per token. Kernels change their tiles, and some their algorithm, between decode and prefill.
BATCH_ROWS = (6, 120)
# The error that activation quantization causes in a correct kernel, with a margin. The weights are exact.
TOLERANCE = {None: 0.02, torch.float8_e4m3fn: 0.1, "float8e4m3": 0.1, "nvfp4": 0.25, "mxfp4": 0.3}
# CUDA's error message for a kernel that is newer than the driver.
OLD_DRIVER_ERROR = "compiled with an unsupported toolchain"


@contextlib.contextmanager
def measurement_context() -> Iterator[Measure]:
    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("highest")
    _check_gpu()
    limit_humming_tiles(BATCH_ROWS)
    with worker_context(), torch.no_grad():
        init_workspace_manager(torch.device("cuda", torch.cuda.current_device()))
        yield measure


def measure(case: Case) -> SweepCell:
    """Measure one case. Raises after a GPU fault, since later results from this process could not be trusted."""
    try:
        cell = _measure(case)
    except Exception as error:  # noqa: BLE001 - reported, and never as a verdict
        traceback.print_exc()
        status = Status.NOT_RUN if OLD_DRIVER_ERROR in str(error) else Status.CRASHED
        cell = SweepCell(case, status, detail=describe_crash(error))
    _check_gpu()
    return cell


def _check_gpu() -> None:
    if not current_platform.is_cuda():
        raise RuntimeError("vLLM finds no CUDA GPU")
    torch.ones(1, device=current_platform.device_type).item()


def limit_humming_tiles(batch_rows: Sequence[int]) -> None:
    """Make Humming compile only the tiles for these batch sizes. Compiling all of them takes minutes per layer."""

    def used_tiles(**options: Any) -> list[Any]:
        tiles = importlib.import_module("humming.tune").get_heuristics_config(**options)
        return [tile for tile in tiles if any(tile[0] < rows <= tile[1] for rows in (1, *batch_rows))]

    with contextlib.suppress(ImportError):
        vars(importlib.import_module("vllm.utils.humming"))["get_heuristics_config"] = used_tiles


def _measure(case: Case) -> SweepCell:
    torch.manual_seed(0)
    with torch.device(current_platform.device_type):
        try:
            layer = SweepLayer(case)
        except (ValueError, NotImplementedError, AssertionError) as error:
            if not is_backend_rejection(error):
                raise
            needs_other_gpu = "current device" in str(error)
            return SweepCell(case, Status.NOT_RUN if needs_other_gpu else Status.DECLINED, detail=describe_crash(error))
        batches = [layer.draw_batch(rows // layer.experts.top_k) for rows in BATCH_ROWS]
        layer.load(batches)
    try:
        layer.prepare_kernel()
        errors = [relative_error(layer.forward(*batch), layer.reference(*batch)) for batch in batches]
    finally:
        layer.release()
    experts = layer.experts.quant_method.moe_kernel.fused_experts
    kernel, tolerance = type(experts).__name__, TOLERANCE[experts.quant_config.quant_dtype]
    if not all(map(math.isfinite, errors)):
        return SweepCell(case, Status.WRONG, None, tolerance, kernel, "the output is not finite")
    return SweepCell(case, Status.RIGHT if max(errors) <= tolerance else Status.WRONG, max(errors), tolerance, kernel)


def is_backend_rejection(error: BaseException) -> bool:
    """Return whether a backend selector or a quantization method rejected the layer, with a message."""
    source = traceback.extract_tb(error.__traceback__)[-1].filename
    return bool(str(error)) and ("/fused_moe/oracle/" in source or "/layers/quantization/" in source)
