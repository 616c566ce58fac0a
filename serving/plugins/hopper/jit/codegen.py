"""Generates the preamble that is compiled in front of a kernel's source."""

from collections.abc import Iterable


def defines(**settings: int | str) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in settings.items())


def wgmma_functions(widths: Iterable[int], *, fp8: bool = False) -> str:
    """Defines `mma<WIDTH>` for each width. wgmma lists its accumulators, so one function cannot serve all widths."""
    types, options = ("k32.f32.e4m3.e4m3", "1, 1, 1") if fp8 else ("k16.f32.bf16.bf16", "1, 1, 1, 0")
    functions = ["template <int> DEVICE void mma(float (&)[TOKENS / 2], const u32 (&)[4], u64);"]
    for width in widths:
        count = width // 2
        sums = ", ".join(f"%{n}" for n in range(count))
        weights = ", ".join(f"%{count + n}" for n in range(4))
        outputs = ", ".join(f'"+f"(sums[{n}])' for n in range(count))
        functions.append(
            f"template <> DEVICE void mma<{width}>(float (&sums)[TOKENS / 2], const u32 (&w)[4], u64 tokens) {{\n"
            f'  asm volatile("wgmma.mma_async.sync.aligned.m64n{width}{types} '
            f'{{{sums}}}, {{{weights}}}, %{count + 4}, {options};"\n'
            f'    : {outputs} : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(tokens));\n}}'
        )
    return "\n".join(functions)
