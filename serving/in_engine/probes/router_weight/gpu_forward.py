"""Forward passes of Llama 4's MoE layer on the real kernels, compared with float32."""

from dataclasses import replace

from serving.in_engine.probes import ProbeFinding, combine_cases, not_applicable, probe
from serving.in_engine.sweep.measurement import measurement_context
from serving.messages.sweep import Case, Status


@probe("router-weight-marlin-gpu", "Marlin's kernels give wrong outputs for Llama 4", needs="gpu")
def marlin() -> ProbeFinding:
    return _check_backend("marlin", "nvfp4", "int4", "fp8-channel")


@probe("router-weight-cutlass-gpu", "CUTLASS's kernels give wrong outputs for Llama 4", needs="gpu")
def cutlass() -> ProbeFinding:
    return _check_backend("cutlass", "fp8-channel", "int4-fp8", "nvfp4")


@probe("router-weight-humming-gpu", "Humming's kernels cannot run Llama 4", needs="gpu")
def humming() -> ProbeFinding:
    return _check_backend("humming", "nvfp4")


def _check_backend(backend: str, *formats: str) -> ProbeFinding:
    problems: dict[str, str | None] = {}
    outcomes = []
    with measurement_context() as measure:
        for format in formats:
            # The same layer with the weight on its output shows that the kernel works here at all.
            # Gated NVFP4 experts on Marlin would also hit the separate bug with unequal gate and up scales.
            control = measure(Case(format, backend, gated=format != "nvfp4" or backend != "marlin"))
            if control.status in (Status.NOT_RUN, Status.DECLINED):
                continue
            cell = measure(replace(control.case, router_weight="input"))
            if control.status != Status.RIGHT:
                raise RuntimeError(f"{control.case}: {control.detail or f'relative error {control.error}'}")
            if cell.status == Status.CRASHED and not cell.detail.startswith("AssertionError"):
                raise RuntimeError(f"{cell.case}: {cell.detail}")
            outcome = cell.detail or f"relative error {cell.error:.3f}"
            problems[format] = outcome if cell.status in (Status.WRONG, Status.CRASHED) else None
            outcomes.append(outcome)
    return (
        combine_cases(problems, "; ".join(outcomes))
        if problems
        else not_applicable(f"This host does not run {backend}.")
    )
