"""Whether large batches run on FP8 tensor cores, which is faster and less accurate."""

from collections.abc import Mapping

FP8_PREFILL_ENV = "PATCHBAY_FP8_PREFILL"


def fp8_prefill(environment: Mapping[str, str]) -> bool:
    value = environment.get(FP8_PREFILL_ENV, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{FP8_PREFILL_ENV} must be 0 or 1, not {value!r}.")
    return value == "1"
