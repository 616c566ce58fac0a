"""Renders a report for a terminal."""

import textwrap
from collections.abc import Iterator

from serving.messages.dry_load import Stage
from serving.preflight.report import Finding, Report

_HEADINGS = {"fault": "FAULT", "unknown": "COULD NOT TELL", "warning": "WARNING"}
_VERDICTS = {
    "pass": "No fault found. This covers the load only: no kernel ran and no weight was read.",
    "fail": "Fault: as it is, this deployment would not load, or would load wrongly.",
    "unknown": "Could not tell whether this deployment would load.",
}
_MAX_FINDINGS = 10


def render(report: Report, width: int = 100) -> str:
    gpus = f"{report.gpu_count} x {report.gpu}" if report.gpu_count else report.gpu
    engine = "stock vLLM" if report.stock else "patched engine"
    if report.vllm:
        engine += f" {report.vllm}" if report.stock else f" on vLLM {report.vllm}"
    blocks = [[f"{report.checkpoint} on {gpus}, {engine}"]]
    blocks += [list(_stage_lines(stage)) for stage in report.stages]
    blocks += [list(_finding_lines(finding, width)) for finding in report.findings[:_MAX_FINDINGS]]
    if (hidden := len(report.findings) - _MAX_FINDINGS) > 0:
        blocks.append([f"--json lists {hidden} more."])
    blocks += [[_wrapped(f"Note: {note}", width, "") for note in report.notes], [_VERDICTS[report.verdict]]]
    return printable("\n\n".join("\n".join(block) for block in blocks if block))


def printable(text: str) -> str:
    """Escapes control characters. Tensor and file names are untrusted, and could hold terminal escape codes."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def _stage_lines(stage: Stage) -> Iterator[str]:
    if stage.number is not None:
        yield f"Stage {stage.number}, {stage.name}, on GPU {', '.join(stage.devices)}"
    rows = {role.capitalize(): ", ".join(names) for role, names in stage.backends.items() if names}
    if stage.weights is not None:
        rows["Weights"] = f"{stage.weights / 2**30:.2f} GiB per GPU"
        if stage.work_buffers > stage.weights / 100:
            rows["Weights"] += f", of which {stage.work_buffers / 2**30:.2f} GiB is work buffers"
    if stage.reserve:
        rows["Reserve"] = f"about {stage.reserve / 2**30:.1f} GiB for activations and CUDA graphs"
    if stage.kv_bytes and stage.kv_tokens and stage.max_model_len:
        rows["KV cache"] = (
            f"about {stage.kv_bytes / 2**30:.1f} GiB: {stage.kv_tokens:,} tokens, "
            f"or {stage.kv_tokens / stage.max_model_len:.1f} requests of {stage.max_model_len:,}"
        )
    yield from (f"  {label:<11}{value}" for label, value in rows.items())


def _finding_lines(finding: Finding, width: int) -> Iterator[str]:
    details = [finding.kind]
    details += [] if finding.stage is None else [f"stage {finding.stage}"]
    details += [f"and {finding.count - 1:,} more like it"] if finding.count > 1 else []
    yield f"{_HEADINGS[finding.severity]} ({', '.join(details)})"
    yield _wrapped(finding.message, width)
    if finding.raised_at:
        yield f"  At {finding.raised_at}"
    # The steps are meant to be pasted, so each gets its own unwrapped line.
    steps = [*map(str, finding.changes), *filter(None, [finding.command])]
    advice = " ".join(line for line in finding.remedy.splitlines() if line not in steps)
    yield _wrapped(f"What to do: {advice}", width)
    if steps:
        yield "  This passes the check:"
        yield from (f"    {step}" for step in steps)


def _wrapped(text: str, width: int, indent: str = "  ") -> str:
    wrapper = textwrap.TextWrapper(width, indent, indent, break_long_words=False, break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, text.splitlines()))
