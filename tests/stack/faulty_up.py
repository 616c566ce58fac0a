"""`patchbay up` on fake engines, with short backoffs and timeouts."""

import os
from pathlib import Path

from serving.cli.app import main
from serving.stack import gpu_sharing, steps, up

if __name__ == "__main__":
    steps.BACKOFF_SECONDS = (0, 0.1, 0.2, 0.3)
    gpu_sharing.available_memory = lambda: 2**40
    up.engine_python = lambda *_, **__: Path(os.environ["FAULTY_PYTHON"])
    config = up.gateway_config
    up.gateway_config = lambda *given: config(*given) | {"checks": {"health-interval": 0.1, "hang": 1}}
    main()
