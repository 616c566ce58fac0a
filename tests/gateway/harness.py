"""Runs the real gateway in a process of its own, and talks to it over loopback."""

import asyncio
import contextlib
import gc
import inspect
import io
import json
import multiprocessing
import os
import resource
import signal
import socket
import sys
import time
from dataclasses import dataclass

import aiohttp
import psutil
from hypothesis import HealthCheck, settings
from prometheus_client.parser import text_string_to_metric_families

from serving.gateway.relay.poison_requests import tracker
from serving.gateway.server import run

CHAT = "/v1/chat/completions"
PARIS = {"confirmed": True, "prompts": [{"ask": "What is the capital of France?", "expect": "Paris"}]}
QUICK_CHECKS = {"health-interval": 0.1, "guard-recheck": 0.1, "dns-interval": 0.05, "reload-interval": 0.05}

hypothesis_settings = settings(deadline=None, suppress_health_check=list(HealthCheck), database=None, derandomize=True)

# Forking from a process that has done the imports starts a gateway in milliseconds.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["pytest", "aiohttp.web", "uvloop", "serving.gateway.server"])


def _serve(folder, port, environment):
    for name in [name for name in os.environ if name.startswith("PATCHBAY_")]:
        del os.environ[name]
    os.environ.update({"PATCHBAY_HOME": str(folder)} | environment)
    if limit := environment.get("DESCRIPTOR_LIMIT"):
        resource.setrlimit(resource.RLIMIT_NOFILE, (int(limit), int(limit)))
    if seconds := environment.get("TRIAL_SECONDS"):
        tracker._TRIAL_SECONDS = float(seconds)
    os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    real_lookup = socket.getaddrinfo

    def lookup(host, *args, **kwargs):
        """Names under .test come from a file, in place of a DNS server."""
        if not host.endswith(".test"):
            return real_lookup(host, *args, **kwargs)
        if not (records := folder / host).exists():
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [record for address in records.read_text().split() for record in real_lookup(address, *args, **kwargs)]

    def count_blocks(*_):
        gc.collect()
        write_atomically(folder / "blocks", str(sys.getallocatedblocks()))

    signal.signal(signal.SIGUSR1, count_blocks)
    socket.getaddrinfo = lookup
    run(folder / "gateway.yaml", "127.0.0.1", port)


async def until(condition, seconds=30, pause=0.02):
    """Wait for a condition, which may be async, and return its value."""
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        if value := (await value if inspect.isawaitable(value) else value):
            return value
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(pause)


def chat(text="Hi", model="m", **more):
    return {"model": model, "messages": [{"role": "user", "content": text}], **more}


def model(*engines, **settings):
    return {"replicas": [engine.url for engine in engines], **settings}


def write_atomically(path, text):
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(text)
    draft.replace(path)


@dataclass
class Response:
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        return self.json["error"]

    @property
    def last_event(self):
        return json.loads(self.body.removesuffix(b"\n\n").rpartition(b"data: ")[2])


class RunningGateway:
    def __init__(self, folder, port, key=None):
        folder.mkdir(exist_ok=True)
        self.folder, self.port, self.key = folder, port, key
        self.url = f"http://127.0.0.1:{self.port}"
        self.config = folder / "gateway.yaml"

    def write_config(self, models, checks=None, **settings):
        config = {"models": models, "checks": QUICK_CHECKS | (checks or {}), **settings}
        write_atomically(self.config, json.dumps(config))

    async def start(self, environment=None):
        self.session = aiohttp.ClientSession(
            self.url, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(total=None, sock_read=300)
        )
        self._environment = environment
        self.process = _processes.Process(target=_serve, args=(self.folder, self.port, environment or {}))
        self.process.start()
        await until(self._is_listening, 120)
        return self

    async def _is_listening(self):
        assert self.process.is_alive(), self.log
        with contextlib.suppress(aiohttp.ClientError):
            return await self.get("/health")

    async def restart(self, how=signal.SIGTERM):
        await self.session.close()
        os.kill(self.process.pid, how)
        await asyncio.to_thread(self.process.join)
        self.process.close()
        await self.start(self._environment)

    async def stop(self):
        await self.session.close()
        self.process.kill()
        self.process.join()
        self.process.close()
        assert "Traceback" not in self.log, self.log[-4000:]

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def logged(self, event):
        lines = (json.loads(line) for line in self.log.split("\n")[:-1])
        return [line for line in lines if line["event"] == event]

    @property
    def resident_mb(self):
        return psutil.Process(self.process.pid).memory_info().rss / 1e6

    async def allocated_blocks(self):
        """Python's live allocations. Unlike resident memory, they fall when objects are freed."""
        (file := self.folder / "blocks").unlink(missing_ok=True)
        os.kill(self.process.pid, signal.SIGUSR1)
        await until(file.exists)
        return int(file.read_text())

    def open(self, body=None, path=CHAT, *, method="POST", key=..., headers=None):
        key = self.key if key is ... else key
        headers = {**({"authorization": f"Bearer {key}"} if key else {}), **(headers or {})}
        if isinstance(body, dict):
            body = json.dumps(body).encode()
        if isinstance(body, bytes):
            body, headers = io.BytesIO(body), {"content-type": "application/json", **headers}
        return self.session.request(method, path, data=body, headers=headers)

    async def post(self, body=None, path=CHAT, **options):
        async with self.open(body, path, **options) as response:
            return Response(response.status, response.headers, await response.read())

    async def get(self, path, **options):
        return await self.post(None, path, method="GET", **options)

    @contextlib.asynccontextmanager
    async def raw(self, data):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        try:
            writer.write(data)
            yield reader, writer
        finally:
            writer.transport.abort()

    async def usage(self, query="", **options):
        response = await self.get(f"/usage?{query}", **options)
        assert response.status == 200, response.body
        return response.json

    async def used(self, **options):
        """Returns the totals of requests, prompt, cached and output tokens, estimated requests and estimated tokens."""
        return list((await self.usage(**options))["total"].values())

    async def replicas(self, field, **options):
        models = (await self.get("/status", **options)).json["models"]
        return [replica[field] for entry in models for replica in entry["replicas"]]

    async def wait_for_replicas(self, field, *values, seconds=30):
        """Wait until the replicas, in order, have these values of a field."""
        seen = None

        async def holds():
            nonlocal seen
            return (seen := await self.replicas(field)) == list(values)

        try:
            await until(holds, seconds)
        except AssertionError:
            raise AssertionError(f"{field} stayed at {seen}, not {list(values)}") from None

    async def metric(self, name, **labels):
        families = text_string_to_metric_families((await self.get("/metrics")).body.decode())
        samples = [sample for family in families for sample in family.samples if sample.name == f"patchbay_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    async def wait_for_metric(self, minimum, name, **labels):
        async def reached():
            return await self.metric(name, **labels) >= minimum

        await until(reached)

    @contextlib.asynccontextmanager
    async def reloading(self):
        """After the block, wait until the gateway has reloaded its files."""
        before = await self.metric("config_reloads_total")
        yield
        await self.wait_for_metric(before + 1, "config_reloads_total")

    @contextlib.asynccontextmanager
    async def under_load(self, clients=4, body=None):
        """Send steady traffic from before the block until after it. Yields the list of response statuses."""
        statuses, running = [], True

        async def client():
            while running:
                statuses.append((await self.post(body or chat(f"Question {len(statuses)}"))).status)
                await asyncio.sleep(0.005)

        tasks = asyncio.gather(*(client() for _ in range(clients)))
        try:
            await until(lambda: len(statuses) > clients)
            yield statuses
            so_far = len(statuses)
            await until(lambda: len(statuses) > so_far + 2 * clients)
        finally:
            running = False
            await tasks


def raw_request(body, length=None):
    body = json.dumps(body).encode() if isinstance(body, dict) else body
    return b"POST %b HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%b" % (CHAT.encode(), length or len(body), body)
