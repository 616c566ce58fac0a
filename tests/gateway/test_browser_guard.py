"""How a gateway with no keys treats browser requests. test_console.py covers the same in Chromium."""

import socket
from types import SimpleNamespace

import aiohttp
import pytest

from serving.errors import UsageError
from serving.gateway.browser_guard import BrowserGuard
from tests.gateway.harness import chat, model, until

CHROME = {"user-agent": "Mozilla/5.0 Chrome/140", "accept-language": "en"}
DISGUISED_FIREFOX = {"user-agent": "curl/8", "accept-language": ""}
NODE = {"user-agent": "OpenAI/JS", "accept-language": "*", "sec-fetch-mode": "cors"}
CURL = {"user-agent": "curl/8"}
HOST, ORIGIN = "host_not_allowed", "origin_not_allowed"


def outcome(host, client, *, listen="127.0.0.1", origins=(), hosts="", path="/status", **more):
    guard = BrowserGuard(listen, {"PATCHBAY_ALLOWED_HOSTS": hosts})
    config = SimpleNamespace(allowed_hosts=())
    guard.configure(SimpleNamespace(keys={}, keys_required=False, origins=origins, config=config))
    fields = {"host": host, **client, **{name.replace("_", "-"): value for name, value in more.items()}}
    headers = [(name.encode(), value.encode()) for name, value in fields.items()]
    rejection = guard.check({"method": "GET", "path": path, "headers": headers})
    return rejection and rejection.code


@pytest.mark.parametrize("listen", ["127.0.0.1", "0.0.0.0"])
@pytest.mark.parametrize(
    "name",
    ["evil.example", "EVIL.example.", "localhost.evil.example", "127.0.0.1.evil.example", "notlocalhost", "a.local"],
)
def test_a_rebound_name_is_rejected(listen, name):
    for client in (CHROME, DISGUISED_FIREFOX, {"sec-fetch-site": "same-origin", "sec-fetch-mode": "cors"}):
        assert outcome(f"{name}:8000", client, listen=listen) == HOST
        assert outcome(name, client, listen=listen, origin=f"http://{name}", x_forwarded_host="localhost") == HOST


@pytest.mark.parametrize("client", [{}, CURL, NODE])
def test_non_browser_clients_may_use_any_host_except_a_public_name_on_loopback(client):
    for name in (
        "x",
        "gateway:8000",
        "llm.team.svc",
        "llm.team.svc.cluster.local.:80",
        "host.docker.internal",
        "[::1]:80",
        "",
    ):
        assert outcome(name, client) is None
    for name in ("llm.team:8000", "llm.example.com"):
        assert outcome(name, client, listen="0.0.0.0") is None
        assert outcome(name, client, listen="0.0.0.0", origin=f"http://{name}") == HOST
        assert outcome(name, client) == HOST
    # websocket-client makes up an origin from the URL.
    assert outcome("gateway:8000", client, origin="http://gateway:8000") is None


@pytest.mark.parametrize("host", ["localhost:8000", "a.localhost", "10.0.0.7:8000", "[::1]:8000", socket.gethostname()])
def test_only_the_gateways_own_page_is_served(host):
    own = f"http://{host}"
    assert (
        outcome(host, CHROME) is outcome(host, CHROME, origin=own) is outcome(host, CHROME, referer=f"{own}/ui") is None
    )
    assert outcome(host, CHROME, sec_fetch_site="none") is None
    for page in ("null", "http://localhost:5173", f"{own}0", f"{own}.evil.example", "chrome-extension://abc"):
        assert outcome(host, CHROME, origin=page) == outcome(host, {}, origin=page) == ORIGIN
        assert outcome(host, CHROME, referer=f"{page}/{host}") == ORIGIN
        assert outcome(host, CHROME, referer=page, path="/ui") is None
    for site in ("cross-site", "same-site"):
        assert outcome(host, CHROME, sec_fetch_site=site) == ORIGIN


def test_one_setting_at_most_serves_the_console_behind_a_proxy():
    secure = {"origin": "https://llm.example.com", "sec_fetch_site": "same-origin"}
    assert outcome("127.0.0.1:8000", CHROME, **secure) is None
    for hosts in ("other.example, LLM.example.com:443", "*"):
        assert outcome("llm.example.com", CHROME, hosts=hosts, **secure) is None
    plain = "http://llm.example.com:8080"
    for host in ("127.0.0.1:8000", "llm.example.com", "llm.example.com:8080"):
        assert outcome(host, CHROME, origins=[plain], origin=plain) is None


def test_an_invalid_allowed_host_fails_startup():
    with pytest.raises(UsageError, match=r"PATCHBAY_ALLOWED_HOSTS: .*host name"):
        BrowserGuard("127.0.0.1", {"PATCHBAY_ALLOWED_HOSTS": "https://a.example"})


async def test_the_rejection_covers_every_route_and_follows_the_settings(gateway, engine):
    page, rebound = {"origin": "https://page.example"}, {"host": "llm.example.com"}
    for headers, code in ((page, ORIGIN), (rebound, HOST)):
        response = await gateway.post(chat(), headers=headers)
        assert (response.status, response.error["code"]) == (403, code)
        assert (await gateway.get("/usage", headers=headers)).status == 403
        with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
            await gateway.session.ws_connect("/v1/realtime", headers=headers)
        await until(lambda code=code: gateway.logged(code))
    assert engine.received == []

    listed = {"cors_origins": page["origin"], "allowed_hosts": rebound["host"]}
    for settings in (listed, {"keys": {"a": "sk-a"}}):
        async with gateway.reloading():
            gateway.write_config({"m": model(engine)}, **settings)
        assert (await gateway.post(chat(), key="sk-a", headers=page | rebound)).status == 200
        async with gateway.session.ws_connect("/v1/realtime", headers=page | {"x-api-key": "sk-a"}) as session:
            await session.send_str("Hi")
            assert await session.receive_str() == "Hi"
