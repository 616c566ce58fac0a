"""`python __main__.py MODULE REQUEST ANSWER`: the other end of `serving.engine.run_in_engine`."""

import importlib
import importlib.util
import json
import os
import sys
from pathlib import Path


def _import_own_package() -> None:
    """Import `serving` from here by path: its site-packages must not leak into the engine's."""
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    spec = importlib.util.spec_from_file_location("serving", here.parent / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules["serving"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


def main(module: str, request: Path, answer: Path) -> None:
    _import_own_package()
    result = importlib.import_module(f"serving.in_engine.{module}").answer(json.loads(request.read_text()))
    unfinished = answer.with_suffix(".unfinished")
    unfinished.write_text(json.dumps(result))
    unfinished.rename(answer)
    sys.stdout.flush()
    sys.stderr.flush()
    # Tearing torch down takes seconds, and can hang on a process group.
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
