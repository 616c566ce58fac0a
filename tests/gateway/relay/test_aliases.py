"""Aliases and fallbacks, for which only the value of `model` changes."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serving.catalog.documents import load_document
from serving.errors import UsageError
from serving.gateway.api.json_body import JsonBody
from serving.gateway.config.schema import GatewayConfig
from tests.gateway.fake_engine import responds
from tests.gateway.harness import chat, hypothesis_settings, model, until

ODD = '{ "a":{"model":"x"},"b" : "\\"model\\":\\"x\\"", "n":1.0e0,\n"mod\\u0065l"\t:  %s , "c":[1E400,"\\u00e9é"]}\n'
FORM = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\n%b\r\n--b--\r\n'
VALUES = st.recursive(
    st.none() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=4,
)


def listing(*names):
    return responds(200, json.dumps({"data": [{"id": name} for name in names]}).encode())


async def test_an_alias_is_rewritten_and_no_other_byte_changes(serve, engine):
    gateway = await serve(model(engine, aliases=["default"]))
    for encoding in ("utf-8", "utf-8-sig"):
        response = await gateway.post((ODD % '"default"').encode(encoding))
        assert (response.status, response.headers["x-patchbay-model"]) == (200, "m")
        assert engine.received[-1].body == (ODD % '"m"').encode()
    await gateway.post((ODD % '"default"').encode("utf-16"))
    assert json.loads(engine.received[-1].body.decode()) == json.loads(ODD % '"m"')
    headers = {"content-type": "multipart/form-data; boundary=b"}
    await gateway.post(FORM % b"default", "/v1/audio/transcriptions", headers=headers)
    assert engine.received[-1].body == FORM % b"m"
    await gateway.get("/v1/audio/voices?a=b%26c&model=default")
    assert engine.received[-1].target == "/v1/audio/voices?a=b%26c&model=m"


@hypothesis_settings
@given(
    st.dictionaries(st.text(), VALUES, max_size=3),
    st.dictionaries(st.text(), VALUES, max_size=3),
    st.sampled_from([None, 2]),
    st.booleans(),
)
def test_any_body_keeps_its_other_bytes(before, after, indent, escaped):
    def body(name):
        fields = before | {"model": name} | after | {"model": name}
        return bytearray(json.dumps(fields, indent=indent, ensure_ascii=escaped), "utf-8")

    assert b"".join(JsonBody(body("default")).edited({"model": b'"m"'})) == body("m")


@pytest.mark.parametrize("page", [listing("m", "adapter"), responds(503, b"")], ids=["listed", "unknown"])
async def test_an_alias_that_may_be_an_adapter_reaches_the_engine(serve, engine, page):
    engine.pages["/v1/models"] = page
    gateway = await serve(model(engine, aliases=["adapter"]))
    await gateway.post(chat(model="adapter"))
    assert json.loads(engine.received[0].body)["model"] == "adapter"


async def test_fallbacks_answer_in_order_within_the_keys_models(serve, new_engine):
    big, middle, small = engines = [await new_engine() for _ in range(3)]
    models = {"big": model(big, fallbacks=["middle", "small é"]), "middle": model(middle), "small é": model(small)}
    gateway = await serve(models=models, keys={"a": "a", "b": {"key": "b", "models": ["big"]}}, key="a")
    big.handler = responds(400, b"{}")
    assert (await gateway.post(chat(model="big"))).status == 400
    for dying, successor, header in zip(engines, list(models)[1:], ["middle", "small%20%C3%A9"], strict=False):
        await dying.kill()
        response = await gateway.post((ODD % '"big"').encode())
        assert (response.status, response.headers["x-patchbay-model"]) == (200, header)
        sent = engines[list(models).index(successor)].received[0].body
        assert sent.startswith((ODD % f'"{successor}"').encode().removesuffix(b"}\n") + b',"cache_salt":')
        assert await gateway.metric("fallbacks_total", model="big", fallback=successor) == 1
    assert {row["model"] for row in (await gateway.usage("by=model"))["rows"]} == {"middle", "small é"}
    assert (await gateway.post(chat(model="big"), key="b")).error["code"] == "model_unavailable"
    await small.kill()
    assert "'big'" in (await gateway.post(chat(model="big"))).error["message"]
    await big.start()

    async def is_back():
        return (await gateway.post(chat(model="big"))).status == 400

    await until(is_back)


def test_an_unknown_fallback_model_is_a_config_error(tmp_path):
    (path := tmp_path / "g.yaml").write_text("models: {a: {replicas: [], fallbacks: smal}, small: {replicas: []}}")
    with pytest.raises(UsageError, match=r"'fallbacks'.*Did you mean 'small'"):
        load_document(path, GatewayConfig)
