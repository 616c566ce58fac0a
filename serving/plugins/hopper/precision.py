"""Whether large batches may run on 8-bit tensor cores."""

from collections.abc import Mapping

SWITCH = "PATCHBAY_FP8_PREFILL"


def fp8_prefill(calibrated_for_fp4: bool, environment: Mapping[str, str]) -> bool:
    value = environment.get(SWITCH, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{SWITCH} must be 0 or 1, not {value!r}.")
    return value == "1" if value else calibrated_for_fp4
