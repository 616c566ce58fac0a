from tests.gateway.harness import chat


async def test_a_thread_gets_the_error_that_makes_anthropics_sdk_resend_the_conversation(gateway, engine):
    response = await gateway.post(chat(max_tokens=8, thread={"type": "create"}), "/v1/messages")
    assert response.status == 400
    assert response.error["details"] == {"error_code": "thread_unsupported_request"}
    assert engine.received == []
    assert (await gateway.post(chat(max_tokens=8, thread=None), "/v1/messages")).status == 200
