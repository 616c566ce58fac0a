"""Runs `patchbay up`, or a command that ends in it, as a user's terminal would."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import yaml

from serving.engine.ports import reserved_port

PATCHBAY = [sys.executable, "-m", "serving.cli"]


def patchbay(*arguments, env=None, **options):
    environment = os.environ | {"NO_COLOR": "1", "COLUMNS": "200"} | (env or {})
    command = [*PATCHBAY, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False, **options)


def engine_of(log, model=None):
    """Return the URL and auth headers of a model's first replica, given the path of one of the run's logs."""
    models = yaml.safe_load(log.with_name("gateway.yaml").read_text())["models"]
    entry = models[model or next(iter(models))]
    return entry["replicas"][0], {"Authorization": f"Bearer {entry['engine-key']}"}


class Stack:
    def __init__(self, command, port, output, env, cwd):
        self.url = f"http://127.0.0.1:{port}"
        self._output = output
        with output.open("wb") as file:
            self.process = subprocess.Popen(
                command,
                env=env,
                cwd=cwd,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                # A shell that started pytest in the background has told it to ignore Ctrl-C.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    @property
    def output(self):
        return self._output.read_text()

    def wait_for(self, text, timeout=1500):
        deadline = time.monotonic() + timeout
        while text not in self.output:
            assert self.process.poll() is None or text in self.output, f"ended before '{text}':\n{self.output}"
            assert time.monotonic() < deadline, f"no '{text}' in:\n{self.output}"
            time.sleep(0.2)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def engine_log(self, label):
        return Path(re.search(rf"Starting {label} on .*Log: (.+)", self.output)[1])

    def engine_core(self, model=None):
        """Return the EngineCore process of the model's first replica, or the first model's. A spare has none yet."""
        port = engine_of(self.engine_log(r"\S+"), model)[0].rpartition(":")[2]
        cores = [each for each in self.descendants() if "EngineCore" in " ".join(each.cmdline())]
        return next(core for core in cores if port in core.parent().cmdline())

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)


def survivors(processes, timeout=30):
    """Return the processes that are still running after `timeout` seconds."""

    def running():
        alive = []
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive

    deadline = time.monotonic() + timeout
    while running() and time.monotonic() < deadline:
        time.sleep(0.1)
    return running()


@contextlib.contextmanager
def running_stack(command, folder, env=None, cwd=None):
    """`{port}` in the command is replaced by a free port."""
    with reserved_port() as port:
        words = [str(word).replace("{port}", str(port)) for word in command]
        stack = Stack(words, port, folder / f"up-{port}.out", env, cwd)
        try:
            yield stack
        finally:
            if stack.process.poll() is None:
                for process in stack.descendants():
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                stack.process.kill()
            stack.process.wait()
