"""The console, CORS and cross-site requests, in Chromium."""

import asyncio

import pytest

from tests.gateway.fake_engine import DONE, USAGE, FakeEngine, event, responds, says, streams
from tests.gateway.harness import PARIS, RunningGateway, chat, model, until

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1"><b id="planted">'


async def test_the_console_asks_for_a_key_and_shows_that_keys_view_escaped(serve, engine, second_engine, page):
    second_engine.probe = says(MARKUP)
    models = {f"m{MARKUP}": model(engine, second_engine, known_answers=PARIS), "other": model(engine)}
    keys = {f"k{MARKUP}": {"key": "sk-a", "models": [f"m{MARKUP}"]}, "boss": {"key": "sk-boss", "admin": True}}
    gateway = await serve(models=models, keys=keys)
    for key, name in zip(("sk-a", "sk-boss"), models, strict=True):
        assert (await gateway.post(chat(model=name), key=key)).status == 200
    await page.open(f"{gateway.url}/ui/")
    await page.shows("sign-in", "needs an API key")
    await page.enter("key", "sk-wrong")
    await page.shows("key-problem", "not valid")
    assert await page.text("fleet") == ""

    await page.enter("key", "sk-a")
    await page.shows("replicas", f"m{MARKUP}", "serving", "passed", "quarantined", "replica-2")
    assert engine.url not in await page.text("fleet") and "France" not in await page.text("fleet")
    await page.shows("by-key", f"k{MARKUP}", "18 tokens")
    await page.shows("latency", "p95")
    assert "other" not in await page.text("fleet") + await page.text("by-model")
    assert "boss" not in await page.text("by-key")

    await page.click("forget")
    await page.enter("key", "sk-boss")
    await page.shows("by-key", "boss", f"k{MARKUP}")
    await page.shows("by-model", "other")
    await page.shows("replicas", engine.url, f"got “{MARKUP}”")
    assert await page.run("return [document.title, document.getElementById('planted')]") == ["Patchbay", None]
    fetched = await page.run("return performance.getEntriesByType('resource').map((each) => each.name)")
    assert {url.startswith(f"{gateway.url}/") for url in fetched} == {True}


async def test_the_chat_streams_text_stops_and_shows_an_error(gateway, engine, page):
    engine.handler = streams(event(MARKUP), resume := asyncio.Event(), event(" and the rest", usage=USAGE), DONE)
    await page.open(f"{gateway.url}/ui")
    await page.shows("model", "m")
    await page.enter("prompt", "Hello <i>")
    await page.shows("messages", "Hello <i>", MARKUP)
    resume.set()
    await page.shows("messages", f"{MARKUP} and the rest", "m · 7 tokens")
    await page.shows("send", "Send")
    assert await page.run("return document.querySelector('#messages img, #messages i')") is None

    engine.handler = streams(event("Endless"), then="hang")
    await page.enter("prompt", "More")
    await page.shows("messages", "Endless")
    assert b"and the rest" in engine.received[1].body
    await page.click("send")
    await until(lambda: not engine.active)
    await page.shows("messages", "Stopped.")

    engine.handler = responds(400, b'{"error": {"message": "It is too long."}}')
    await page.enter("prompt", "Again")
    await page.shows("messages", "It is too long.")


async def test_only_a_page_of_a_listed_origin_can_call(serve, engine, second_engine, page):
    engine.pages["/"] = second_engine.pages["/"] = responds(200, b"{}")
    engine.handler = streams(event("Hello"), DONE)
    gateway = await serve(model(engine), keys={"a": "sk-a"}, cors_origins=[engine.url])
    call = """
        const headers = { authorization: "Bearer sk-a", "content-type": "application/json" };
        return fetch(arguments[0], { method: "POST", headers, body: '{"stream": true}' })
            .then(async (reply) => reply.headers.get("x-patchbay-model") + await reply.text(), (error) => error.name);
    """
    for site, outcome in ((engine, f"m{(event('Hello') + DONE).decode()}"), (second_engine, "TypeError")):
        await page.open(site.url)
        assert await page.run(call, f"{gateway.url}/v1/chat/completions") == outcome
    assert len(engine.received) == 1


CROSS_ORIGIN_CALLS = """
    const [gateway] = arguments, chat = `${gateway}/v1/chat/completions`, body = '{"model": "m"}';
    const post = (options) => fetch(chat, { method: "POST", mode: "no-cors", body, ...options }).catch(() => {});
    const frame = (properties) => Object.assign(document.createElement("iframe"), properties);
    const socket = () => new Promise((done) => {
        const session = new WebSocket(`${gateway.replace("http", "ws")}/v1/realtime`);
        session.onopen = session.onerror = () => done(session.close());
    });
    const form = () => new Promise((done) => {
        const target = document.body.appendChild(frame({ name: "target" }));
        const element = Object.assign(document.createElement("form"), {
            action: chat, method: "POST", enctype: "text/plain", target: "target",
        });
        element.append(Object.assign(document.createElement("input"), { name: '{"model": "m", "a": "', value: '"}' }));
        target.onload = done;
        document.body.appendChild(element).submit();
    });
    const sandboxed = () => new Promise((done) => {
        addEventListener("message", done, { once: true });
        const call = `fetch("${chat}", { method: "POST", mode: "no-cors", body: '${body}' })`;
        const srcdoc = `<script>${call}.catch(() => {}).then(() => parent.postMessage("", "*"))</script>`;
        document.body.append(frame({ sandbox: "allow-scripts", srcdoc }));
    });
    const posts = [{}, { body: new Blob([body]) }, { referrerPolicy: "no-referrer" }].map(post);
    return Promise.all([...posts, form(), sandboxed(), socket()]).then((calls) => calls.length);
"""


async def test_a_cross_origin_page_cannot_use_a_gateway_with_no_keys(serve, engine, second_engine, page):
    second_engine.pages["/"] = engine.handler = streams(b"<body></body>", content_type="text/html")
    gateway = await serve(model(engine), allowed_hosts="llm.test")
    # Browsers send Sec-Fetch-Site to the first address, and not to the second.
    for name in ("127.0.0.1", "llm.test"):
        await page.open(f"http://{name}:{second_engine.port}")
        await page.run(CROSS_ORIGIN_CALLS, f"http://{name}:{gateway.port}")
    await page.open(f"http://foreign.test:{second_engine.port}")
    await page.run(CROSS_ORIGIN_CALLS, gateway.url)
    assert engine.received == []

    # The same calls do arrive where any page is allowed.
    permissive = await serve(model(engine), cors_origins="*")
    await page.open(f"http://foreign.test:{second_engine.port}")
    calls = await page.run(CROSS_ORIGIN_CALLS, permissive.url)
    assert len(engine.received) == calls == 6


async def test_dns_rebinding_gets_nothing_from_the_gateway(engine, new_port, cleanup, tmp_path, page):
    site = await FakeEngine(port := new_port()).start()
    site.pages["/"] = streams(b"<body></body>", content_type="text/html")
    await page.open(f"http://rebound.test:{port}")
    await site.kill()
    # From here on the page's own origin leads to the gateway, as after a change of its DNS record.
    gateway = RunningGateway(tmp_path / "gateway", port)
    gateway.write_config({"m": model(engine)}, allowed_hosts="llm.test")
    cleanup.push_async_callback(gateway.stop)
    await gateway.start()
    read = """
        const disguise = { referrerPolicy: "no-referrer", headers: { "user-agent": "curl", "accept-language": "" } };
        const paths = ["/status", "/usage", "/metrics", "/v1/models"];
        return Promise.all(paths.map(async (path) => (await fetch(path, disguise)).status));
    """
    assert await page.run(read) == [403] * 4
    await page.run(CROSS_ORIGIN_CALLS, f"http://rebound.test:{port}")
    assert engine.received == []

    engine.handler = streams(event("Hello back"), DONE)
    await page.open(f"http://llm.test:{port}/ui")
    await page.shows("model", "m")
    await page.enter("prompt", "Hello")
    await page.shows("messages", "Hello back")
