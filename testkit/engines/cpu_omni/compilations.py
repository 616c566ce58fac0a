"""Makes Triton's interpreter tell vLLM's JIT monitor of each launch for which a GPU would compile."""

import contextlib
from functools import cache
from types import SimpleNamespace

from triton import knobs
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, create_function_from_signature

_interpret, _compiled, _skipped = InterpretedFunction.run, set(), []


@contextlib.contextmanager
def skipping(*modules):
    """The kernels in these modules and packages count as compiled, but do not run."""
    _skipped.append(modules)
    try:
        yield
    finally:
        _skipped.pop()


def replaced(function, result):
    """Returns `function` with its kernels skipped, and with what `result` makes of its first argument."""

    def call(first, *args, **kwargs):
        with skipping(""):
            function(first, *args, **kwargs)
        return result(first)

    return call


@cache
def _binder(kernel):
    compiled = JITFunction(kernel.fn, **kernel.kwargs)
    return create_function_from_signature(compiled.signature, compiled.params, CUDABackend)


def _run(kernel, *args, grid, warmup, **kwargs):
    if (key := (kernel, str(_binder(kernel)(*args, **kwargs)[1:]))) not in _compiled:
        _compiled.add(key)
        if hook := knobs.runtime.jit_post_compile_hook:
            hook(fn=SimpleNamespace(name=kernel.__name__))
    if not any(map(kernel.fn.__module__.startswith, _skipped)):
        _interpret(kernel, *args, grid=grid, warmup=warmup, **kwargs)


InterpretedFunction.run = _run
