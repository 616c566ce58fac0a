"""A fake engine interpreter with fault injection. Files in its checkpoint folder enable faults and record events.

While awake it holds a file lock that represents its GPU, and it exits if another engine holds that lock.
"""

import fcntl
import json
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

FOLDER = Path(sys.argv[sys.argv.index("serve") + 1])
GPU_LOCK = (FOLDER.parent / f"gpu{os.environ['CUDA_VISIBLE_DEVICES']}").open("w")
awake = threading.Event()


def record(event):
    with (FOLDER / "events").open("a") as events:
        print(event, file=events)


def has_fault(fault):
    return (FOLDER / fault).exists()


def wake():
    try:
        fcntl.flock(GPU_LOCK, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        record("clash")
        os._exit(1)
    awake.set()


class Handler(BaseHTTPRequestHandler):
    def respond(self, status, body=None):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body or {}).encode())

    def has_key(self):
        if not (has := self.headers["authorization"] == f"Bearer {os.environ['VLLM_API_KEY']}"):
            self.respond(401)
        return has

    def do_GET(self):
        if self.path == "/metrics":
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nvllm:generation_tokens_total 7\n")
            return
        if self.path == "/health" or self.has_key():
            self.respond(503 if has_fault(f"dead core {os.getpid()}") else 200, {"data": []})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if not self.has_key():
            return
        if self.path.startswith("/patchbay/"):
            self.sleep_or_wake(self.path.rpartition("/")[2])
            return
        if not awake.is_set():
            record("asked while asleep")
        if has_fault(f"hang {os.getpid()}"):
            time.sleep(3600)
        if "x-request-id" not in self.headers:
            record("guard")
            while has_fault("slow guard"):
                time.sleep(0.01)
        text = "!" * 99 if has_fault("garble") else f"Paris, says {FOLDER.name}"
        if body.get("stream"):
            self.stream(text)
        else:
            self.respond(200, {"choices": [{"index": 0, "message": {"content": text}, "finish_reason": "stop"}]})

    def stream(self, text):
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for letter in text:
            time.sleep(0.002)
            self.wfile.write(f"data: {json.dumps({'choices': [{'delta': {'content': letter}}]})}\n\n".encode())
        if not awake.is_set():
            record("cut off by sleep")
        self.wfile.write(b"data: [DONE]\n\n")

    def sleep_or_wake(self, action):
        if self.headers["x-patchbay-secret"] != os.environ["PATCHBAY_SLEEP_SECRET"] or has_fault(f"no {action}"):
            (FOLDER / f"no {action}").unlink()
            self.respond(500)
            return
        record(action)
        if action == "wake":
            wake()
        else:
            awake.clear()
            fcntl.flock(GPU_LOCK, fcntl.LOCK_UN)
        self.respond(200)

    def log_message(self, *_):
        # As a progress bar or a print would, this fails the request if the output cannot be written.
        os.write(1, b"%d \xff\x00 %b\n" % (os.getpid(), self.path.encode()))


if __name__ == "__main__":
    if standby := os.environ.get("PATCHBAY_STANDBY_FD"):
        os.read(int(standby), 1) or sys.exit()
    record("spare" if standby else "start")
    (FOLDER / "pid").write_text(str(os.getpid()))
    (FOLDER / "flags").write_text(" ".join(sys.argv))
    # A worker, which would outlive its server and hold the GPU.
    subprocess.Popen(["sleep", "3600"])
    if has_fault("no start"):
        raise MemoryError("the GPU is full")
    wake()
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()
