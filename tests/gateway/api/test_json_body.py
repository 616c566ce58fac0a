"""Reading and editing JSON bodies, with `json.loads`, which vLLM uses, as the reference."""

import base64
import json
import random

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from msgspec import Raw

from serving.gateway.api.affinity import affinity_of
from serving.gateway.api.errors import ApiError
from serving.gateway.api.json_body import MAX_FIELD_NAME, MAX_FIELDS, MIB, JsonBody, is_true, name_field
from serving.gateway.api.prompts import MAX_EXACT_ITEMS, has_media_uuid, list_shape
from tests.gateway.harness import hypothesis_settings

# A body of more than 1 MiB is split in another way.
small_and_large = pytest.mark.parametrize("padding", [b"", b" " * MIB], ids=["small", "large"])

texts = st.text(max_size=12) | st.sampled_from(["model", '"model":"x"', "\\", "}", "user"])
names = st.sampled_from(["model", "stream", "messages", "input", "role", "content", "tools", "system"]) | texts
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=8,
)
blanks = st.text(" \t\r\n", max_size=2)


@st.composite
def objects(draw):
    """Pairs, which may repeat a name, and one of the many ways to write them."""
    pairs = draw(st.lists(st.tuples(names, values), max_size=5))

    def spell(name):
        if name.isascii() and draw(st.booleans()):
            return '"' + "".join(f"\\u{ord(letter):04x}" for letter in name) + '"'
        return json.dumps(name)

    written = [
        f"{spell(name)}{draw(blanks)}:{draw(blanks)}{json.dumps(value, ensure_ascii=draw(st.booleans()))}{draw(blanks)}"
        for name, value in pairs
    ]
    return pairs, f"{draw(blanks)}{{{','.join(written)}}}{draw(blanks)}".encode()


def parsed(body):
    return JsonBody(bytearray(body if isinstance(body, bytes) else json.dumps(body).encode()))


def loaded(body):
    return {name: json.loads(bytes(raw)) for name, raw in body.fields.items()}


@small_and_large
@hypothesis_settings
@given(objects(), st.dictionaries(st.sampled_from(["model", "stream", "cache_salt"]), values))
def test_a_body_is_read_and_edited_as_the_engine_will_read_it(padding, case, changes):
    pairs, text = case
    if [name for name, _ in pairs].count("model") > 1:
        with pytest.raises(ApiError, match="more than once"):
            parsed(text + padding)
        return
    body, expected = parsed(text + padding), json.loads(text)
    edited = b"".join(body.edited({name: json.dumps(value).encode() for name, value in changes.items()}))
    assert json.loads(edited) == expected | changes
    assert len(json.loads(edited, object_pairs_hook=list)) == len(pairs) + len(changes.keys() - expected.keys())
    assert b"".join(body.edited({})) == text + padding
    assert loaded(body) == expected
    assert is_true(body.fields, "stream") == (expected.get("stream") is True)


@small_and_large
@hypothesis_settings
@given(objects(), st.integers(0), st.integers(0, 3), st.text('{}[]",:\\ 0N', max_size=2))
@example(([], rb'{"\ud800\udc00":null}'), 11, 1, "")
def test_a_damaged_body_is_rejected_if_the_engine_would_reject_it(padding, case, position, removed, inserted):
    text = case[1].decode()
    position %= len(text)
    text = (text[:position] + inserted + text[position + removed :]).encode() + padding
    try:
        expected = json.loads(text)
    except ValueError:
        expected = None
    if not isinstance(expected, dict):
        with pytest.raises(ApiError):
            parsed(text)
    elif [name for name, _ in json.loads(text, object_pairs_hook=list)].count("model") < 2:
        assert loaded(parsed(text)) == expected
        affinity_of(parsed(text).fields)


@small_and_large
def test_the_limits_on_fields_and_names_are_exact(padding):
    def body(fields):
        return parsed(json.dumps(fields).encode() + padding)

    assert len(body(dict.fromkeys(range(MAX_FIELDS))).fields) == MAX_FIELDS
    assert b"".join(body({"😀" * MAX_FIELD_NAME: 0, "n": 1}).edited({"n": b"2"})).rstrip().endswith(b'"n": 2}')
    with pytest.raises(ApiError, match="top-level fields"):
        body(dict.fromkeys(range(MAX_FIELDS + 1)))
    with pytest.raises(ApiError, match="name is longer"):
        body({"x" * (MAX_FIELD_NAME + 1): 0})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("odd", ["NaN", "[Infinity, -Infinity]", r'"\ud83d"', r'{"\uDC00": "\\ud800"}', '"\ud83d"'])
def test_nonstandard_json_that_python_accepts_keeps_its_meaning(encoding, odd):
    text = rf'{{"odd": {odd}, "model": "NaN-Infinity-é\ud83d\ude00", "stream": true, "messages": [{{"x": {odd}}}]}}'
    body, expected = parsed(text.encode(encoding, "surrogatepass")), json.loads(text)
    assert (name_field(body.fields, "model"), is_true(body.fields, "stream")) == (expected["model"], True)
    assert affinity_of(body.fields)
    sent = b"".join(body.edited({"model": b'"m"', "n": b"1"})).decode(errors="surrogatepass")
    assert json.dumps(json.loads(sent)) == json.dumps(expected | {"model": "m", "n": 1})
    with pytest.raises(ApiError, match="more than once"):
        parsed(text.replace('"odd"', '"model"').encode(encoding, "surrogatepass"))


def test_a_long_conversation_that_javascript_cut_inside_an_emoji_is_accepted_and_keeps_its_replica():
    image = {"type": "image_url", "image_url": {"url": base64.b64encode(random.Random(0).randbytes(MIB)).decode()}}
    turn = [{"role": "assistant", "content": "f(a, [b], {c}) 😀\n" * 2000}, {"role": "user", "content": [image]}]
    opening = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Look."}]
    request = {"messages": [*opening, {"role": "tool", "content": "cut \ud83d"}, *turn * 5]}
    body = parsed(request)
    assert json.loads(b"".join(body.edited({}))) == request
    assert affinity_of(body.fields) == affinity_of(parsed({"messages": opening + turn}).fields)
    with pytest.raises(ApiError, match=r"surrogate.* at most 3\.2 MiB"):
        JsonBody(bytearray(json.dumps(request).encode()), limit=16 * MIB)


def test_equal_prompts_have_no_affinity_across_cache_scopes():
    fields = parsed({"prompt": "Hello"}).fields
    ours, theirs = affinity_of(fields, b"a"), affinity_of(fields, b"b")
    assert ours.prefix != theirs.prefix
    assert ours.conversation != theirs.conversation


@hypothesis_settings
@given(
    st.lists(st.text('a",[\\')) | st.lists(st.integers()) | st.lists(st.lists(st.integers())),
    st.sampled_from([None, 1]),
)
@example(['"a", "b"'] * MAX_EXACT_ITEMS, None)
@example(["a, b"] * (MAX_EXACT_ITEMS + 1), None)
def test_a_list_of_prompts_is_counted(items, indent):
    first = json.dumps(items[0]).encode()[:1] if items else b""
    assert list_shape(Raw(json.dumps(items, indent=indent).encode())) == (len(items), first)


def test_an_undecodable_list_is_never_undercounted():
    assert list_shape(Raw(rb'["\ud83d", "\"", "c"]')) == (3, b'"')
    assert list_shape(Raw(b'"[1, 2]"')) == (0, b"")


PART = {"type": "image_url", "image_url": {"url": "data:,"}, "uuid": "a"}


@pytest.mark.parametrize("spelling", ["uuid", r"\u0075uid", r"uu\u0069\u0064"])
@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        ({"messages": [{"role": "user", "content": ["text", PART]}]}, True),
        ({"messages": [{"role": "user", "content": [PART | {"role": "user"}]}]}, True),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result", "content": [PART]}]}]}, True),
        ({"messages": [{"role": "user", "content": [{"text": "\ud83d"}, PART]}]}, True),
        ({"messages": [{}] * MAX_EXACT_ITEMS + [{"role": "user", "content": [PART]}]}, True),
        ({"input": [{"type": "function_call_output", "output": [PART]}]}, True),
        ({"input": [[{"role": "user", "content": [PART]}]]}, True),
        ({"query": "cats", "documents": {"content": [PART]}}, True),
        ({"messages": [{"role": "user", "content": [PART | {"uuid": None}]}]}, False),
        ({"messages": [{"role": "user", "content": json.dumps(PART), "uuid": "of the message"}]}, False),
        ({"messages": [{"role": "assistant", "content": [{"type": "tool_use", "input": {"uuid": "a"}}]}]}, False),
        ({"messages": [{"role": "assistant", "tool_calls": [{"function": {"arguments": {"uuid": "a"}}}]}]}, False),
        ({"messages": [], "tools": [{"input_schema": {"properties": {"uuid": {}}}}]}, False),
    ],
)
def test_a_uuid_counts_only_on_a_content_part(request_, expected, spelling):
    assert has_media_uuid(parsed(json.dumps(request_).replace('"uuid"', f'"{spelling}"').encode()).fields) is expected
