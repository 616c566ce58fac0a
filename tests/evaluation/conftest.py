import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from serving.evaluation.checks import EvalTarget
from serving.evaluation.server import Server, address_of


@pytest.fixture
def faking():
    """A subject whose server answers `behave(path, body)`: a status, or a reply. A list is sent as events."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            reply = http.behave(
                self.path, json.loads(self.rfile.read(int(self.headers["content-length"] or 0)) or "{}")
            )
            self.send_response(reply if isinstance(reply, int) else 200)
            self.end_headers()
            if isinstance(reply, list):
                reply = "".join(f"data: {json.dumps(event)}\n\n" for event in reply)
            self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    def start(behave, **more):
        http.behave = behave
        return EvalTarget(Server(address_of(f"127.0.0.1:{http.server_port}"), model="m"), **more)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        yield start
        http.shutdown()
