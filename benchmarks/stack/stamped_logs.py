"""Copies growing logs into one file, with the time at which each line appeared."""

import contextlib
import threading
import time

_POLL_SECONDS = 0.03


@contextlib.contextmanager
def stamped_logs(folder, target):
    """Follow the logs in `folder` and its subfolders by inode, because some are renamed."""
    done, files, unfinished = threading.Event(), {}, {}

    def copy(output, opened):
        for path in (*folder.glob("*"), *folder.glob("*/*")):
            with contextlib.suppress(FileNotFoundError):
                if path.suffix in (".log", ".out") and (inode := path.stat().st_ino) not in files:
                    files[inode] = f"{path.stem}#{len(files)}", opened.enter_context(path.open(errors="replace"))
        for name, file in files.values():
            *lines, unfinished[name] = (unfinished.get(name, "") + file.read()).split("\n")
            output.writelines(f"{time.time():.2f} {name} {line}\n" for line in lines if line)

    def follow():
        with target.open("w", buffering=1) as output, contextlib.ExitStack() as opened:
            while not done.wait(_POLL_SECONDS):
                copy(output, opened)
            copy(output, opened)

    thread = threading.Thread(target=follow)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
