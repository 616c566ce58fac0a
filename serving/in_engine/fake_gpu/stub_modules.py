"""Stubs out a model's large submodules. Attention needs compiled kernels, and LM head probes do not use it."""

import contextlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import torch


class StubModule(torch.nn.Module):
    """A module that accepts any arguments and has no weights."""

    # Attributes that model classes read from a backbone or a decoder layer.
    make_empty_intermediate_tensors = mlp = ffn = mock.MagicMock(use_mega_moe=False)

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList()
        # Bypasses Module.__setattr__, which would register the mock as a submodule.
        object.__setattr__(self, "self_attn", mock.MagicMock(__class__=StubModule))


@contextlib.contextmanager
def stubbed_layers(module: ModuleType, should_stub: Callable[[type], bool]) -> Iterator[None]:
    """Replaces each layer class in `module` that `should_stub` selects with `StubModule`."""
    with contextlib.ExitStack() as replaced:
        for name, value in list(vars(module).items()):
            if isinstance(value, type) and issubclass(value, torch.nn.Module) and should_stub(value):
                replaced.enter_context(mock.patch.object(module, name, StubModule))
        yield
