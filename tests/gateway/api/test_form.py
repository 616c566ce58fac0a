"""Finding and changing the model in a multipart form."""

import contextlib

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from serving.gateway.api.errors import ApiError
from serving.gateway.api.form import Form
from tests.gateway.harness import hypothesis_settings


def model_of(body, content_type):
    return Form(bytearray(body), content_type).model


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


@hypothesis_settings
@given(st.lists(st.tuples(file_heads, contents.filter(lambda c: not c.startswith(b"--Xy")))), model_heads, st.data())
def test_a_forms_model_is_found_anywhere_and_only_once(parts, head, data):
    assert model_of(form(parts), FORM) is None
    parts.insert(data.draw(st.integers(0, len(parts))), (head, "modèle".encode()))
    assert model_of(form(parts), FORM) == "modèle"
    with pytest.raises(ApiError, match="more than once"):
        model_of(form([*parts, (b'name="model"', b"other")]), FORM)
    with pytest.raises(ApiError, match="truncated"):
        model_of(form(parts)[: data.draw(st.integers(0, len(form(parts)) - 1))], FORM)


@hypothesis_settings
@given(st.lists(st.sampled_from([b"name", b"boundary", b"*", b"*0", b"=", b"; ", b'"', b"''", b"%", b"\xff", b"\0"])))
@example([b"name*=a; name*0=b; boundary*=a; boundary*0=b"])
def test_unusual_form_headers_are_parsed_or_rejected(pieces):
    for body, content_type in [(form([(b"".join(pieces), b"m")]), FORM), (form([]), FORM + b"; " + b"".join(pieces))]:
        with contextlib.suppress(ApiError):
            assert model_of(body, content_type) is None


def test_only_the_model_is_edited_and_identity_ignores_the_boundary():
    def sent(name, audio, boundary=b"Xy"):
        body = form([(b"name=file", audio), (b"name=model", name)]).replace(b"Xy", boundary)
        return Form(bytearray(body), FORM.replace(b"Xy", boundary))

    assert b"".join(sent(b"default", b"RIFF").edited("m")) == b"".join(sent(b"m", b"RIFF").edited())
    same = b"".join(sent(b"m", b"RIFF").without_boundary())
    assert same == b"".join(sent(b"m", b"RIFF", b"another").without_boundary())
    assert same != b"".join(sent(b"m", b"OggS").without_boundary())


def test_a_header_with_too_many_parameters_is_rejected():
    for body, content_type in [(form([(b'name="' + b";" * 4000, b"")]), FORM), (form([]), FORM + b";" * 60_000)]:
        with pytest.raises(ApiError, match="too many parameters"):
            model_of(body, content_type)


@pytest.mark.parametrize("name", [b"-m", b"--X", b"--Xyz", b"m\r\n--Xyz"])
def test_a_model_that_resembles_the_boundary_is_read_and_replaced_whole(name):
    parsed = Form(bytearray(form([(b"name=model", name), (b"name=file", b"RIFF")])), FORM)
    assert parsed.model == name.decode()
    assert b"".join(parsed.edited("m")) == form([(b"name=model", b"m"), (b"name=file", b"RIFF")])


def test_false_boundaries_count_towards_the_limit_on_parts():
    with pytest.raises(ApiError, match="more than 128 parts"):
        model_of(form([(b"name=file", b"\r\n--Xy-x" * 200)]), FORM)


@pytest.mark.parametrize(
    "head", [b"", b"not a: name\r\n", b"a:%bb\r\n" % (b" " * 4100)], ids=["none", "invalid", "long"]
)
def test_a_part_with_bad_headers_is_rejected_and_not_logged(head, caplog):
    with pytest.raises(ApiError, match=r"malformed|no Content-Disposition"):
        model_of(b"--Xy\r\n%b\r\nm\r\n--Xy--" % head, FORM)
    assert caplog.records == []
