"""Rejects a power-capped GPU, which runs at a fraction of its clock and gives unrepresentative results."""

import subprocess
import sys

_QUERY = ["nvidia-smi", "--query-gpu=enforced.power.limit,power.default_limit", "--format=csv,noheader,nounits"]


def require_full_power():
    for line in subprocess.run(_QUERY, capture_output=True, text=True, check=True).stdout.splitlines():
        enforced, default = map(float, line.split(","))
        if enforced < default:
            sys.exit(f"A GPU here is held to {enforced:.0f} W of its {default:.0f} W. Measure on another host.")
