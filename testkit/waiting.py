import time


def eventually(condition, what, timeout=900, pause=0.5):
    """Poll `condition` until it is truthy, and return its result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
    return result
