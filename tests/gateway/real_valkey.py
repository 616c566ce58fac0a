"""A real Valkey server on loopback, which keeps its data across a restart."""

import contextlib
import subprocess

from valkey import Valkey
from valkey.exceptions import ValkeyError

from tests.deploy.tools import program
from tests.gateway.harness import until

PASSWORD = "open-sesame"


class RunningValkey:
    def __init__(self, folder, port):
        folder.mkdir()
        self.url = f"valkey://:{PASSWORD}@127.0.0.1:{port}"
        options = {"bind": "127.0.0.1", "port": port, "dir": folder, "appendonly": "yes", "requirepass": PASSWORD}
        words = (word for name, value in options.items() for word in (f"--{name}", str(value)))
        self._command = [program("valkey-server"), *words]

    async def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        await until(self._is_listening)
        return self

    def _is_listening(self):
        with contextlib.suppress(ValkeyError):
            return self.run("PING")

    def run(self, *command):
        with Valkey.from_url(self.url) as client:
            return client.execute_command(*command)

    def kill(self):
        self.process.kill()
        self.process.wait()
