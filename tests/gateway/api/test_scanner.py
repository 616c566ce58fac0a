"""Properties of the body scanners and the event splitter, with Python's own parsers as the reference."""

import contextlib
import itertools
import json
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from serving.gateway.api.affinity import affinity_of
from serving.gateway.api.refusals import Refusal
from serving.gateway.api.scanner import JsonScanner, is_true, multipart_model, name_field
from serving.gateway.wire.events import EventStream
from tests.gateway.harness import patient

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


@patient
@given(objects())
def test_the_scanner_reads_what_the_engine_will_read(case):
    pairs, body = case
    expected = json.loads(body)
    if [name for name, _ in pairs].count("model") > 1 or not isinstance(expected.get("model"), str | None):
        with pytest.raises(Refusal):
            name_field(JsonScanner().scan(body), "model")
        return
    fields = JsonScanner().scan(body)
    assert {name: json.loads(bytes(raw)) for name, raw in fields.items()} == expected
    assert name_field(fields, "model") == (expected.get("model") or None)
    assert is_true(fields, "stream") == (expected.get("stream") is True)
    assert affinity_of(fields) == affinity_of(JsonScanner().scan(body))


@patient
@given(objects(), st.integers(0), st.integers(0, 3), st.binary(max_size=3))
@example(([], rb'{"\ud800\udc00":null}'), 11, 1, b"")
def test_a_damaged_body_is_refused_or_read_as_the_engine_would(case, position, removed, inserted):
    body = case[1]
    position %= len(body)
    body = body[:position] + inserted + body[position + removed :]
    # Damage beside one of these may pass. Such a body is sent on unchanged, and the engine gives the 400.
    left_to_the_engine = (json.JSONDecodeError,) if re.search(rb"NaN|Infinity|\\u[dD]", body) else ()
    with contextlib.suppress(Refusal, *left_to_the_engine):
        fields = JsonScanner().scan(body)
        affinity_of(fields)
        assert name_field(fields, "model") == (
            json.loads(body.decode(json.detect_encoding(body), "replace")).get("model") or None
        )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("odd", ["NaN", "[Infinity, -Infinity]", r'"\ud83d"', r'{"\uDC00": "\\ud800"}', '"\ud83d"'])
def test_whatever_pythons_parser_takes_is_read(encoding, odd):
    text = rf'{{"odd": {odd}, "model": "NaN-Infinity-é\ud83d\ude00", "stream": true, "messages": [{{"x": {odd}}}]}}'
    body = text.encode(encoding, "surrogatepass")
    fields = JsonScanner().scan(body)
    assert (name_field(fields, "model"), is_true(fields, "stream")) == (json.loads(body)["model"], True)
    assert affinity_of(fields)
    with pytest.raises(Refusal, match="more than once"):
        JsonScanner().scan(text.replace('"odd"', '"model"').encode(encoding, "surrogatepass"))


def form(parts):
    return b"".join(b"--Xy\r\ncontent-disposition: form-data; %b\r\n\r\n%b\r\n" % part for part in parts) + b"--Xy--"


FORM = b'multipart/form-data; boundary="Xy"'
file_heads = st.sampled_from(
    [
        b'name="file"; filename="model"',
        b'filename="; name=model"; name="f"',
        b"name=models",
        'name="f"; filename="é"'.encode(),
    ]
)
contents = st.binary(max_size=30) | st.sampled_from([b"\r\n--X", b"--Xy", b'name="model"\r\n\r\nother', b"\r\n\r\n"])
model_heads = st.sampled_from([b'name="model"', b"name=model", b"NAME=model", b"name*=utf-8''mod%65l"])


@patient
@given(st.lists(st.tuples(file_heads, contents.filter(lambda c: not c.startswith(b"--Xy")))), model_heads, st.data())
def test_a_forms_model_is_found_anywhere_and_only_once(parts, head, data):
    assert multipart_model(form(parts), FORM) is None
    parts.insert(data.draw(st.integers(0, len(parts))), (head, "modèle".encode()))
    assert multipart_model(form(parts), FORM) == "modèle"
    with pytest.raises(Refusal, match="more than once"):
        multipart_model(form([*parts, (b'name="model"', b"other")]), FORM)
    with pytest.raises(Refusal, match="cut short"):
        multipart_model(form(parts)[: data.draw(st.integers(0, len(form(parts)) - 1))], FORM)


@patient
@given(st.lists(st.sampled_from([b"name", b"boundary", b"*", b"*0", b"=", b"; ", b'"', b"''", b"%", b"\xff", b"\0"])))
@example([b"name*=a; name*0=b; boundary*=a; boundary*0=b"])
def test_odd_form_headers_are_read_or_refused(pieces):
    for body, content_type in [(form([(b"".join(pieces), b"m")]), FORM), (form([]), FORM + b"; " + b"".join(pieces))]:
        with contextlib.suppress(Refusal):
            assert multipart_model(body, content_type) is None


@patient
@given(st.lists(st.tuples(texts, st.sampled_from(["\n\n", "\r\n\r\n"])), min_size=1), st.sets(st.integers(0, 200)))
def test_however_a_stream_is_cut_whole_events_come_out_at_once(events, cuts):
    encoded = [f"data: {json.dumps(text, ensure_ascii=False)}{blank}".encode() for text, blank in events]
    whole, ends = b"".join(encoded), [0, *itertools.accumulate(map(len, encoded))]
    stream, passed = EventStream(), b""
    for start, stop in itertools.pairwise(sorted({0, len(whole)} | {cut for cut in cuts if cut < len(whole)})):
        passed += stream.feed(whole[start:stop])
        assert passed == whole[: max(end for end in ends if end <= stop)]
