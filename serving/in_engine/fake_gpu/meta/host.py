"""Makes this host look like the target image: the same libraries, an empty home folder and no network."""

import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from serving.in_engine import sandbox
from serving.in_engine.fake_gpu.meta import NotSimulatedError, simulated_values
from serving.messages.dry_load import LIBRARIES


def install(scratch: Path, without: Iterable[str]) -> None:
    """Call before torch is imported."""
    sandbox.isolate(scratch)
    for module in (module for library in without for module in LIBRARIES[library]):
        sys.modules[module] = None  # type: ignore[assignment]
    sys.addaudithook(_block_network)
    which = shutil.which

    def find_program(*args: Any, **kwargs: Any) -> Any:
        if not (found := which(*args, **kwargs)):
            simulated_values.record()  # the image may have it
        return found

    shutil.which = find_program


def _block_network(event: str, _: tuple[Any, ...]) -> None:
    if event == "socket.connect":
        raise NotSimulatedError("the dry load opens no connection")
