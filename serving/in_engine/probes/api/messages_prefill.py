"""On Anthropic's API, a final assistant message is the start of the reply."""

from serving.in_engine.probes import ProbeFinding, absent, present, probe


@probe("messages-prefill", "`/v1/messages` starts a new reply after a final assistant message")
def messages_prefill() -> ProbeFinding:
    from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
    from vllm.entrypoints.anthropic.serving import AnthropicServingMessages

    messages = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "One, two,"}]
    request = AnthropicMessagesRequest(model="model", max_tokens=9, messages=messages)
    chat = AnthropicServingMessages.to_chat_completion_request(request)
    return absent("it is continued") if chat.continue_final_message else present("its turn is closed")
