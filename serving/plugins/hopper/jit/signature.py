"""Reads a kernel's parameter list from its source, and checks launch arguments against it.

cuda/common/params.cuh defines the parameter types.
"""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from serving.plugins.hopper.jit.compiler import kernel_source

Argument: TypeAlias = Tensor | int | None

_DTYPES = {
    "bool": torch.bool,
    "u8": torch.uint8,
    "int": torch.int32,
    "u32": torch.uint32,
    "i64": torch.int64,
    "e4m3": torch.float8_e4m3fn,
    "bf16": torch.bfloat16,
    "float": torch.float32,
}
_PARAMETER = re.compile(
    r"""\s*(?: int | (?P<optional>Optional<)? (?:In|Out)< (?P<dtypes>AnyOf<[^>]+>|\w+) [^>]* >+ )
        \s+ (?P<name>\w+) (?:,|$)""",
    re.VERBOSE,
)

# A name, the accepted dtypes (none for an `int`) and whether it is optional. A plain tuple unpacks fastest.
KernelParameter = tuple[str, tuple[torch.dtype, ...], bool]


class KernelSignature(NamedTuple):
    name: str
    parameters: tuple[KernelParameter, ...]

    def bind(self, arguments: Mapping[str, Argument]) -> list[int]:
        """Returns the integers and addresses to launch with, in the kernel's order. Raises TypeError on a mismatch."""
        if len(arguments) != len(self.parameters):
            raise self._wrong_names(arguments)
        values = []
        try:
            for name, dtypes, optional in self.parameters:
                value: Any = arguments[name]
                if not dtypes and isinstance(value, int):
                    values.append(value)
                elif value is None and optional:
                    values.append(0)
                elif value.dtype in dtypes:
                    values.append(value.data_ptr())
                else:
                    raise self._wrong_type(name, dtypes, value.dtype)
        except KeyError:
            raise self._wrong_names(arguments) from None
        except AttributeError:
            raise self._wrong_type(name, dtypes, value) from None
        return values

    def _wrong_names(self, arguments: Mapping[str, Argument]) -> TypeError:
        names = {name for name, _, _ in self.parameters}
        missing, unknown = sorted(names - set(arguments)), sorted(set(arguments) - names)
        return TypeError(f"Kernel {self.name}: missing arguments {missing}, unknown arguments {unknown}.")

    def _wrong_type(self, name: str, dtypes: tuple[torch.dtype, ...], given: object) -> TypeError:
        expected = f"a tensor of {' or '.join(map(str, dtypes))}" if dtypes else "an int"
        return TypeError(f"Kernel {self.name}: {name} must be {expected}, not {given}.")


def parse_signature(name: str, source: str) -> KernelSignature:
    declaration = re.search(rf'^extern "C" __global__ [^{{;]*?\b{name}\(([^)]*)\)', source, re.MULTILINE)
    if declaration is None:
        raise ValueError(f"{name}.cu declares no kernel named {name}.")
    if unparsed := _PARAMETER.sub("", declaration[1]):
        raise ValueError(f"Kernel {name} has a parameter whose type is not in params.cuh: {unparsed.strip()}")
    return KernelSignature(name, tuple(map(_parameter, _PARAMETER.finditer(declaration[1]))))


def _parameter(match: re.Match[str]) -> KernelParameter:
    dtypes = re.findall(r"\w+", (match["dtypes"] or "").removeprefix("AnyOf"))
    return match["name"], tuple(_DTYPES[dtype] for dtype in dtypes), bool(match["optional"])


@cache
def kernel_signature(name: str) -> KernelSignature:
    return parse_signature(name, kernel_source(name))
