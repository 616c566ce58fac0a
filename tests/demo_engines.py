"""The slow tests share two real engines that serve the demo."""

import contextlib

import pytest

from serving.engine.ports import reserved_port
from testkit.engines.cpu import CpuEngine


@pytest.fixture(scope="session")
def start_demo(tmp_path_factory, patched_python):
    with contextlib.ExitStack() as stack:

        def start(*options, flags=()):
            port = stack.enter_context(reserved_port())
            engine = CpuEngine(tmp_path_factory.mktemp("demo") / "log", port, "demo", options, flags)
            stack.enter_context(engine.process)
            return engine

        yield start


@pytest.fixture(scope="session")
def demo_engines(start_demo):
    """Returns a function that gives `count` engines, reusing those that earlier tests left running."""
    running = []

    def engines(count):
        running[:] = [engine for engine in running if engine.process.poll() is None]
        running.extend(start_demo() for _ in range(count - len(running)))
        return running[:count]

    return engines
