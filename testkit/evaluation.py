"""Background load for an evaluation, and its error as a multiple of the noise floor."""

import contextlib
import secrets
import threading

from serving.evaluation.server import COMPLETIONS

SHORT_PROMPTS = ("Once upon a time", "The recipe", "In 1905")


@contextlib.contextmanager
def under_load(server, prompts=SHORT_PROMPTS, tokens=24):
    done = threading.Event()

    def keep_busy():
        while not done.is_set():
            server.post(COMPLETIONS, prompt=prompts, max_tokens=tokens, cache_salt=secrets.token_hex())

    (thread := threading.Thread(target=keep_busy)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def error_over_noise_floor(results):
    return max(m.value / m.floor for result in results for m in result.measures if m.name.startswith("mean"))
