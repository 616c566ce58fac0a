"""A sampling profiler. With this folder on PYTHONPATH, each engine process logs its main thread's stack at 20 Hz."""

import gc
import os
import sys
import threading
import time


def note(text):
    os.write(samples, f"{time.time():.3f} {text}\n".encode())


def stack_of(frame):
    while frame:
        code = frame.f_code
        if "importlib" not in code.co_filename:
            yield f"{code.co_filename.rpartition('-packages/')[2]}:{code.co_name}:{frame.f_lineno}"
        frame = frame.f_back


def sample(thread):
    last = None
    while True:
        if (stack := ";".join(reversed(list(stack_of(sys._current_frames().get(thread)))))) != last:
            note(last := stack)
        time.sleep(0.05)


def begin():
    global samples
    samples = os.open(f"{os.environ['START_SAMPLES']}/{os.getpid()}.samples", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    threading.Thread(target=sample, args=[threading.get_ident()], daemon=True).start()


if any("launcher.py" in word or "forkserver" in word or "spawn_main" in word for word in sys.orig_argv):
    begin()
    os.register_at_fork(after_in_child=begin)
    gc.callbacks.append(lambda phase, details: details["generation"] == 2 and note(f"gc {phase}"))
