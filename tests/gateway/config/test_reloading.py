"""Changes to the configuration, the keys and DNS, while requests run."""

import asyncio
import os
import signal

from tests.gateway.fake_engine import DONE, event, says, streams
from tests.gateway.harness import PARIS, chat, model, until, write_atomically


async def test_swapping_every_replica_drops_no_request(serve, engine, second_engine):
    async def slowly(request):
        await asyncio.sleep(0.3)
        return await says("Paris")(request)

    second_engine.probe = slowly
    gateway = await serve(model(engine))
    async with gateway.under_load() as statuses:
        gateway.write_config({"m": model(second_engine, known_answers=PARIS)})
        await gateway.wait_for_replicas("url", second_engine.url)
    assert set(statuses) == {200}
    assert second_engine.received


async def test_turning_the_guard_on_drops_no_request(gateway, engine):
    async with gateway.under_load() as statuses:
        gateway.write_config({"m": model(engine, known_answers=PARIS)})
        await gateway.wait_for_metric(1, "guard_checks_total", outcome="passed")
    assert set(statuses) == {200}


async def test_a_stream_outlives_its_model(gateway, engine, second_engine):
    finish = asyncio.Event()
    engine.handler = streams(event("a"), finish, DONE)
    async with gateway.open(chat(stream=True)) as response:
        async with gateway.reloading():
            gateway.write_config({"other": model(second_engine)})
        assert (await gateway.post(chat())).status == 404
        finish.set()
        assert await response.read() == event("a") + DONE


async def test_a_bad_configuration_keeps_the_old_one(gateway, engine):
    async with gateway.under_load() as statuses:
        mistakes = {
            "models: {m: {replica: []}}": "Did you mean 'replicas'?",
            "": "empty",
            "[": ":1:",
            "[" * 600: "yaml",
        }
        for text, problem in mistakes.items():
            async with gateway.reloading():
                write_atomically(gateway.config, text)
            assert problem in (await gateway.get("/status")).json["config_error"]
            assert await gateway.metric("config_valid") == 0
        async with gateway.reloading():
            gateway.write_config({"m": model(engine)})
    assert set(statuses) == {200}
    assert await gateway.metric("config_valid") == 1


async def test_sighup_reloads(gateway):
    async with gateway.reloading():
        os.kill(gateway.process.pid, signal.SIGHUP)
    assert await gateway.metric("config_reloads_total", outcome="applied") == 1


def mount_secret(folder, version, text):
    """As the kubelet does: the file is a link into `..data`, and `..data` is a link that is replaced."""
    (folder / version).mkdir(parents=True)
    (folder / version / "keys").write_text(text)
    (folder / "..next").symlink_to(version)
    (folder / "..next").replace(folder / "..data")
    if not (folder / "keys").exists():
        (folder / "keys").symlink_to("..data/keys")
    return str(folder / "keys")


async def test_a_key_rotates_under_load(serve, engine, tmp_path):
    secret = tmp_path / "secret"
    gateway = await serve(model(engine), keys_file=mount_secret(secret, "v1", "sk-old\n"), key="sk-old")
    async with gateway.under_load() as statuses:
        async with gateway.reloading():
            mount_secret(secret, "v2", "sk-old\nsk-new\n")
        gateway.key = "sk-new"
        async with gateway.reloading():
            mount_secret(secret, "v3", "sk-new\n")
    assert set(statuses) == {200}
    assert (await gateway.post(chat(), key="sk-old")).status == 401


async def test_a_key_is_revoked_even_while_the_configuration_is_bad(serve, engine, tmp_path):
    keys = mount_secret(tmp_path / "secret", "v1", "sk-leaked,sk-good")
    gateway = await serve(model(engine), environment={"PATCHBAY_API_KEYS_FILE": keys})
    async with gateway.reloading():
        write_atomically(gateway.config, "models: nonsense")
    async with gateway.reloading():
        mount_secret(tmp_path / "secret", "v2", "sk-good")
    assert [(await gateway.post(chat(), key=key)).status for key in ("sk-leaked", "sk-good")] == [401, 200]


async def test_losing_the_keys_does_not_open_the_gateway(serve, engine):
    gateway = await serve(model(engine), keys={"a": "sk-a"})
    async with gateway.reloading():
        gateway.write_config({"m": model(engine)})
    assert [(await gateway.post(chat(), key=key)).status for key in (None, "sk-a")] == [401, 401]
    async with gateway.reloading():
        os.kill(gateway.process.pid, signal.SIGHUP)
    assert (await gateway.post(chat())).status == 401


async def test_replicas_follow_dns(serve, engine, new_engine):
    second = await new_engine(host="127.0.0.2", port=engine.port)
    name = f"dns+http://engines.test:{engine.port}"
    gateway = await serve(models={"m": {"replicas": name}, "absent": {"replicas": "http://absent.test:8000"}})
    found, absent = (await gateway.get("/status")).json["models"]
    assert (found["unresolved"], found["replicas"]) == ([name], [])
    assert "absent.test does not resolve" in absent["replicas"][0]["problem"]
    assert (await gateway.post(chat())).status == 503

    records = gateway.folder / "engines.test"
    write_atomically(records, "127.0.0.1")
    await gateway.wait_for_replicas("state", "serving", "down")
    async with gateway.under_load() as statuses:
        write_atomically(records, "127.0.0.2")
        await gateway.wait_for_replicas("url", second.url, "http://absent.test:8000")
        await until(lambda: second.received)
        records.unlink()
        await asyncio.sleep(0.3)
    assert set(statuses) == {200}
    await second.kill()
    await gateway.wait_for_replicas("url", "http://absent.test:8000")


async def test_a_replica_can_be_named_by_host(serve, engine):
    gateway = await serve({"replicas": f"http://localhost:{engine.port}/v1/"})
    assert (await gateway.post(chat())).status == 200
    assert engine.received[0].target == "/v1/chat/completions"
