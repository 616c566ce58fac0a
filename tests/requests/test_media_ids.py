"""A client's media uuid never resolves to other content, with a recipe's real processor."""

import openai
import pytest

from tests.requests.media import red_png, red_video


def tokens(server, kind, url, uuid):
    part = {"type": f"{kind}_url", f"{kind}_url": url and {"url": url}, "uuid": uuid}
    return server.chat([part]).usage.prompt_tokens


@pytest.mark.parametrize(
    ("kind", "small", "large"),
    [("image", red_png(128), red_png(400)), ("video", red_video(64, 2), red_video(256, 4))],
    ids=["image", "video"],
)
def test_a_uuid_resolves_to_its_content_until_it_is_reused_for_other_content(server, kind, small, large):
    server.configure("qwen3-omni")
    with pytest.raises(openai.BadRequestError, match="is not known"):
        tokens(server, kind, None, "mine")
    first = tokens(server, kind, small, "mine")
    assert tokens(server, kind, None, "mine") == first
    assert tokens(server, kind, large, "mine") == tokens(server, kind, large, None) > first
    with pytest.raises(openai.BadRequestError, match="has named other content too"):
        tokens(server, kind, None, "mine")


def test_a_uuid_and_an_image_have_different_cache_keys_in_another_scope(server):
    def key(scope, url, uuid):
        content = [{"type": "image_url", "image_url": url and {"url": url}, "uuid": uuid}]
        messages, headers = [{"role": "user", "content": content}], {"x-patchbay-cache-scope": scope}
        server.openai.chat.completions.create(model="m", messages=messages, extra_headers=headers)
        return server.recorded("media_keys")

    server.configure("qwen3-omni")
    named = key("a", red_png(128), "scoped")
    with pytest.raises(openai.BadRequestError, match="is not known"):
        key("b", None, "scoped")
    assert key("b", red_png(400), "scoped") != named
    assert key("a", None, "scoped") == named
    assert key("a", red_png(128), None) == key("a", red_png(128), None) != key("b", red_png(128), None)
