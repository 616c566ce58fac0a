"""Request bodies of a given size, in the shapes that are most expensive to parse. Each names the model `default`."""

HEAD = b'{"model":"default",'
CHAT = b'"messages":[{"role":"user","content":"Hi"}]'
USER = b'"messages":[{"role":"user","content":'
EMOJI, ESCAPED_EMOJI = "😀".encode(), rb"\ud83d\ude00"
FORM_MODEL = b'--b\r\ncontent-disposition: form-data; name="model"\r\n\r\ndefault\r\n'
FORM_FILE = b'--b\r\ncontent-disposition: form-data; name="file"\r\n\r\n'
FORM_END = b"\r\n--b--\r\n"


def filled(before, unit, after, encoding=None):
    def build(size):
        start, piece, end = (part.decode().encode(encoding) if encoding else part for part in (before, unit, after))
        return start + piece * ((size - len(start) - len(end)) // len(piece)) + end

    return build


def text(unit, ending=b"", more=b"", encoding=None):
    return filled(HEAD + more + USER + b'"', unit, ending + b'"}]}', encoding)


def field(name, before, unit, after):
    return filled(HEAD + CHAT + b',"%b":%b' % (name, before), unit, after + b"}")


def prompt(before, unit, after):
    return filled(HEAD + b'"prompt":' + before, unit, after + b"}")


def share(part, build):
    return lambda size: build(int(size * part))


# One character outside the Basic Multilingual Plane makes a Python string take four bytes for each of the others.
ACCEPTED = {
    "ascii text": text(b"x"),
    "text with one emoji": text(b"x", EMOJI),
    "text with one escaped emoji": text(b"x", ESCAPED_EMOJI),
    "emoji": text(EMOJI),
    "escaped emoji": text(ESCAPED_EMOJI),
    "chinese": text("文".encode()),
    "escapes": text(rb"\"\\\n"),
    "byte-order mark": filled(b"\xef\xbb\xbf" + HEAD + USER + b'"', b"x", EMOJI + b'"}]}'),
    "long number": field(b"x", b"", b"9", b""),
    "tiny values": field(b"x", b"[", b"0,", b"0]"),
    "tiny objects": field(b"x", b"[", b"{},", b"{}]"),
    "many inner fields": field(b"x", b"{", b'"a":0,', b'"a":0}'),
    "nested arrays": field(b"x", b"[", b"[" * 200 + b"]" * 200 + b",", b"0]"),
    "blanks before": filled(b"", b" ", HEAD + CHAT + b"}"),
    "blanks before a name": filled(b"{", b" ", HEAD[1:] + CHAT + b"}"),
    "blanks before a value": filled(b'{"model":', b"\n", b'"default",' + CHAT + b"}"),
    "blanks after a value": filled(HEAD[:-1], b" ", b"," + CHAT + b"}"),
    "blanks after": filled(HEAD + CHAT + b"}", b" ", b""),
    "many messages": filled(HEAD + b'"messages":[', b'{"role":"tool"},', b"{}]}"),
    "many parts": filled(HEAD + USER + b"[", b'{"text":""},', b"{}]}]}"),
    "long role": filled(HEAD + b'"messages":[{"role":"', b"x", ESCAPED_EMOJI + b'"}]}'),
    "long name in a message": filled(HEAD + b'"messages":[{"', b"x", ESCAPED_EMOJI + b'":0}]}'),
    "long tools": field(b"tools", b'[{"description":"', b"x", EMOJI + b'"}]'),
    "a lone surrogate in 12 MiB": share(0.199, text(b"x", ESCAPED_EMOJI + rb"\ud83d")),
    "NaN in 12 MiB": share(0.199, text(b"x", EMOJI, more=b'"x":NaN,')),
    "NaN among small objects": share(0.01, field(b"x", b"[", b'{"ab":[1.5]},', b"NaN]")),
    "utf-16 of 12 MiB": share(0.199, text("文".encode(), EMOJI, encoding="utf-16-le")),
}
REJECTED = {
    "long name": filled(HEAD + CHAT + b',"', b"x", ESCAPED_EMOJI + b'":0}'),
    "long name of escapes": filled(HEAD + CHAT + b',"', rb"\"", b'":0}'),
    "many fields": filled(HEAD + CHAT, b',"a":0', b"}"),
    "long model": filled(b'{"model":"', b"x", EMOJI + b'"}'),
    "deep nesting": field(b"x", b"", b"[", b""),
    "cut short": filled(HEAD + USER + b'"' + EMOJI, b"x", b""),
    "not an object": filled(b"[", b"0,", b"0]"),
    "NaN": field(b"x", b"[", b"NaN,", b"0]"),
    "NaN at the end": field(b"x", b"[", b"0,", b"NaN]"),
    "NaN among 12 MiB of objects": share(0.199, field(b"x", b"[", b"{},", b"NaN]")),
    "lone surrogates": text(rb"\ud83d"),
    "utf-16": text(b"x", EMOJI, encoding="utf-16-le"),
    "utf-32": text(b"x", EMOJI, encoding="utf-32-be"),
}
# The relay reads these fields, and may reject them or leave that to the engine.
READ_BY_THE_RELAY = {
    **{
        f"{kind} as {name}": filled(HEAD + b'"stream":true,' + CHAT + b',"%b":%b' % (name.encode(), before), unit, end)
        for name in ("stream", "stream_options", "n", "max_tokens", "cache_salt", "priority")
        for kind, before, unit, end in (("text", b'"', b"1", EMOJI + b'"}'), ("objects", b'{"a":[', b"{},", b"{}]}}"))
    },
    "a uuid after many parts": filled(HEAD + USER + b"[", b"{},", b'{"uuid":"a"}]}]}'),
    "a uuid after a long text": filled(HEAD + USER + b'[{"text":"', b"x", EMOJI + b'","uuid":null}]}]}'),
    "a uuid after tiny values": filled(HEAD + USER + b'[{"x":[', b"0,", b'0],"uuid":null}]}]}'),
}
PROMPTS = {
    "token ids": prompt(b"[", b"1,", b"1]"),
    "empty prompts": prompt(b"[", b'"",', b'""]'),
    "lists of ids": prompt(b"[", b"[1],", b"[1]]"),
    "one long prompt": prompt(b'["', b",", EMOJI + b'"]'),
}
FORMS = {
    "a file": filled(FORM_MODEL + FORM_FILE, b"\xff", FORM_END),
    "a file of near boundaries": filled(FORM_FILE, b"\r\n--", b"\r\n" + FORM_MODEL + FORM_END[2:]),
    "a file of false boundaries": filled(FORM_MODEL + FORM_FILE, b"\r\n--b-x", FORM_END),
    "a long model": filled(FORM_MODEL[:-2], b"x", EMOJI + FORM_END),
    "many parts of a form": filled(FORM_MODEL, FORM_FILE + b"\r\n", FORM_END[2:]),
}
