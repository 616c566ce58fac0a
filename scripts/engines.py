"""Builds every pinned engine, for `make engines`."""

import sys

from serving.catalog.pin import current_pin
from serving.environments.builder import ENGINE_PYTHON, engine_python, external_python
from serving.errors import PatchbayError

try:
    if external_python():
        print(f"The engine is ready: {engine_python()}. {ENGINE_PYTHON} names it, so no other is built.")
    else:
        for variant, vllm in current_pin().engines():
            print(f"The engine is ready: {engine_python(variant, vllm=vllm)}", flush=True)
except PatchbayError as error:
    sys.exit(str(error))
