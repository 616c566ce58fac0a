import pytest

from tests.gateway.harness import CHAT, chat, model

PAGE = "https://chat.example.com"
ALLOWED = "access-control-allow-origin"
ASKING = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-stainless-os"}


async def test_cors_is_off_by_default(gateway):
    assert ALLOWED not in (await gateway.post(None, method="OPTIONS", headers={"origin": PAGE, **ASKING})).headers
    assert ALLOWED not in (await gateway.post(chat(), headers={"origin": PAGE})).headers


@pytest.mark.parametrize(
    "settings", [{"cors_origins": "https://Chat.example.com:443/"}, {"environment": {"PATCHBAY_CORS_ORIGINS": PAGE}}]
)
async def test_a_listed_origin_can_read_responses_and_errors(serve, engine, settings):
    gateway = await serve(model(engine), keys={"a": "sk-a"}, **settings)
    preflight = await gateway.post(None, CHAT, method="OPTIONS", headers={"origin": PAGE, **ASKING})
    assert (preflight.status, preflight.headers[ALLOWED]) == (200, PAGE)
    for key, status in (("sk-a", 200), (None, 401)):
        response = await gateway.post(chat(), key=key, headers={"origin": PAGE})
        assert (response.status, response.headers[ALLOWED]) == (status, PAGE)
        assert "x-patchbay-model" in response.headers["access-control-expose-headers"]
    assert ALLOWED not in (await gateway.post(chat(), key="sk-a", headers={"origin": f"{PAGE}.test"})).headers
