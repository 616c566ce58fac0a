import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from serving.evaluation.checks import EvalTarget
from serving.evaluation.server import Server, address_of


@pytest.fixture
def fake_target():
    """Make an EvalTarget whose fake server returns `respond(path, body)`: a status or a body. A list is sent as SSE."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            response = http.respond(
                self.path, json.loads(self.rfile.read(int(self.headers["content-length"] or 0)) or "{}")
            )
            self.send_response(response if isinstance(response, int) else 200)
            self.end_headers()
            if isinstance(response, list):
                response = "".join(f"data: {json.dumps(event)}\n\n" for event in response)
            self.wfile.write((response if isinstance(response, str) else json.dumps(response)).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    def start(respond, **more):
        http.respond = respond
        return EvalTarget(Server(address_of(f"127.0.0.1:{http.server_port}"), model="m"), **more)

    class Http(ThreadingHTTPServer):
        request_queue_size = 64

    with Http(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        yield start
        http.shutdown()
