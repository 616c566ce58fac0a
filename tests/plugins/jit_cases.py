"""Runs in an engine. Each function reports what a kernel launch passes to a mock CUDA driver."""

import ctypes
import json
import struct
from unittest import mock

import torch

from serving.in_engine.probes import absent
from serving.plugins.hopper.jit import launch


def _mock_driver(on_launch):
    for function in ("cuModuleLoadData", "cuModuleGetFunction", "cuFuncSetAttribute"):
        setattr(launch.driver, function, lambda *_: (0, None))
    launch.driver.cuLaunchKernelEx, launch.compile_cubin = on_launch, mock.Mock()
    torch.cuda.synchronize, torch._C._cuda_getCurrentRawStream = mock.Mock(), lambda _: 0


def driver_arguments():
    """By case: the parameters that reach the driver, with addresses as tensor names, or the launch's error."""
    tensors = {"input": torch.zeros(32, dtype=torch.bfloat16), "output": torch.zeros(16, dtype=torch.bfloat16)}
    names, good = {each.data_ptr(): name for name, each in tensors.items()}, {"total_vectors": 2, "row_vectors": -1}
    good |= tensors
    cases = {
        "good": good,
        "missing": {name: value for name, value in good.items() if name != "output"},
        "extra": good | {"rows": 1},
        "misspelt": {name.replace("total", "all"): value for name, value in good.items()},
        "wrong dtype": good | {"input": torch.zeros(32, dtype=torch.float16)},
        "None for a tensor": good | {"input": None},
        "int for a tensor": good | {"input": 1},
        "tensor for an int": good | {"row_vectors": torch.tensor(1)},
        "float for an int": good | {"row_vectors": 1.0},
        "too large": good | {"row_vectors": 2**31},
    }

    def read_parameters(_config, _function, address, _extra):
        pointers = (ctypes.c_void_p * 4).from_address(address)
        seen[case] = [names[ctypes.c_uint64.from_address(pointer).value] for pointer in pointers[:2]]
        seen[case] += [ctypes.c_int32.from_address(pointer).value for pointer in pointers[2:]]
        return (0,)

    seen = {}
    _mock_driver(read_parameters)
    for case, arguments in cases.items():
        try:
            launch.Kernel("act_and_mul", 32).launch((1, 1), **arguments)
        except (TypeError, struct.error) as error:
            seen[case] = str(error)
    return absent(json.dumps(seen))


def launch_configs():
    """The grid, cluster size and stream that reach the driver, as each changes between launches of one kernel."""
    seen, x = [], torch.zeros(32, dtype=torch.bfloat16)

    def read_config(config, *_):
        cluster = config.attrs[1].value.clusterDim.x if config.numAttrs == 2 else 1
        seen.append([[config.gridDimX, config.gridDimY, config.gridDimZ], cluster, int(config.hStream)])
        return (0,)

    _mock_driver(read_config)
    for grid, cluster, stream in (
        ((2, 1), 1, 5),
        ((4, 3, 2), 1, 5),
        ((4, 3, 2), 2, 5),
        ((4, 3, 2), 2, 6),
        ((2, 1), 1, 5),
    ):
        torch._C._cuda_getCurrentRawStream = lambda _, stream=stream: stream
        launch.Kernel("act_and_mul", 32).launch(grid, cluster, input=x, output=x, row_vectors=1, total_vectors=1)
    return absent(json.dumps(seen))
