"""Builds a model class without its bulk: attention needs compiled kernels, and a probe of heads has no use for it."""

import contextlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import torch


class StubModule(torch.nn.Module):
    """Takes any arguments and holds no weights."""

    # What the classes around a backbone or a decoder layer ask of it.
    make_empty_intermediate_tensors = mlp = ffn = mock.MagicMock(use_mega_moe=False)

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList()
        # Past the check by which torch would take it for a submodule.
        object.__setattr__(self, "self_attn", mock.MagicMock(__class__=StubModule))


@contextlib.contextmanager
def stubbed_layers(module: ModuleType, is_bulk: Callable[[type], bool]) -> Iterator[None]:
    """Make the code of this module build a `Hollow` in place of each layer class that `is_bulk` picks."""
    with contextlib.ExitStack() as replaced:
        for name, value in list(vars(module).items()):
            if isinstance(value, type) and issubclass(value, torch.nn.Module) and is_bulk(value):
                replaced.enter_context(mock.patch.object(module, name, StubModule))
        yield
