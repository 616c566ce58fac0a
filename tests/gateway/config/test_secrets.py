"""No error in a file or a variable makes a message quote a secret."""

import random
import re

import pytest

from serving.errors import UsageError
from serving.gateway.config import reloading
from serving.gateway.config.reloading import LiveConfig
from tests.gateway.config.test_keys_command import keys

MARKER = "zq7wxv4j"
SECRETS = [f"sk-{MARKER}", f"sk_{MARKER.upper()}/b+c==", f"pb-{MARKER}{'A1' * 17}x"]
# Ways in which a secret gets pasted, and characters that a secret may begin with.
FORMS = [
    *("{}", "{}", "{}", "'{}'", '"{}', "{}: x", "{0}: {0}", "x, {}", "[{}]", "{{{}}}", "{} x", "- {}", "{} " * 60),
    *("*{}", "&{0} &{0}", "!{}", "!{}!a", "!!float {}", "!!binary é{}", "%{}", "@{}", "|{}", "~{}", '"\\{}"', "\0{}"),
    *(
        "http://a:{}",
        "http://a?key={}",
        "http://me:{}@a",
        "http://[{}]",
        "valkey:/:{}@a",
        "valkey://a:1#{}@b",
        "{}.yaml",
    ),
]
ENTRIES = f"""\
keys:
  ops: {{key: [sk-{MARKER}-1, sk-{MARKER}-2], admin: true}}
  bare: sk-{MARKER}-3
  team:
    hash: sha256:{"ab" * 32}
    models: [m]
    expires: 2999-01-01
    tokens-per-day: 5
    weight: 0.5
"""
GATEWAY = f"""\
models:
  m:
    replicas: [http://127.0.0.1:1]
    engine-key: sk-{MARKER}-4
    fallbacks: [n]
    reference: off
    guard: warn
    known-answers: {{prompts: [{{ask: a, expect: b}}]}}
  n: {{replicas: [], recipe: demo}}
store: valkey://:{MARKER}@127.0.0.1:1/0
cors-origins: [https://a.example]
allowed-hosts: [a.example]
timeouts: {{drain: 1}}
"""


def mutated(text, rng):
    """Returns the text with a secret in place of a word or between two, and sometimes with a typo too."""
    words = list(re.finditer(r"[^\s,\[\]{}]*[^\s,\[\]{}:]", text))
    start, end = rng.choice(words).span()
    pasted = rng.choice(FORMS).format(*[rng.choice(SECRETS)] * 60)
    text = text[:start] + pasted + rng.choice(["", "", "", ", " + text[start:end]]) + text[end:]
    lines = text.splitlines(keepends=True)
    match rng.randrange(6):
        case 0:
            lines.insert(at := rng.randrange(len(lines)), lines[at])
        case 1:
            at = rng.choice([found.start() for found in re.finditer(r"[ :\[\]{}\n]", text)])
            return text[:at] + rng.choice(["", "\t", " "]) + text[at + 1 :]
    return "".join(lines)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Returns the start-up error, if any, and what was logged."""

    def start(gateway, listed=None, **environment):
        logged = []
        monkeypatch.setattr(reloading, "log", lambda *words, **fields: logged.append((words, fields)))
        (tmp_path / "gateway.yaml").write_text(gateway)
        if listed is not None:
            (tmp_path / "keys").write_text(listed)
        try:
            LiveConfig(tmp_path / "gateway.yaml", "127.0.0.1", environment)
        except UsageError as error:
            return str(error), str(logged)
        return "", str(logged)

    return start


@pytest.mark.parametrize("location", ["gateway.yaml", "keys"])
def test_errors_give_the_line_and_never_the_secret(start, location):
    rng, rejected = random.Random(location), 0
    assert start(GATEWAY + ENTRIES) == ("", "[]")
    for _ in range(200):
        if location == "keys":
            text = mutated(rng.choice([ENTRIES, ENTRIES, f"sk-{MARKER}-1\nsk-{MARKER}-2\n"]), rng)
            error, logged = start("models: {m: {replicas: []}}\nkeys-file: keys", text)
        else:
            error, logged = start(text := mutated(GATEWAY + ENTRIES, rng))
        assert MARKER not in (error + logged).lower(), text
        assert not error or re.search(rf"/{location}:\d+: ", error), text
        rejected += bool(error)
    assert rejected > 100


def test_the_commands_never_quote_a_secret(tmp_path):
    rng, file = random.Random(0), tmp_path / "keys.yaml"
    for _ in range(12):
        text = mutated(ENTRIES, rng).replace("[m]", f"[m, sk-{MARKER}-3, {SECRETS[0]}]")
        for words in (["list"], ["create", "new"], ["revoke", f"sk-{MARKER}-3"], ["revoke", "ops"]):
            file.write_text(text)
            try:
                output = keys(*words, "--file", file, both=True)
            except UsageError as error:
                output = str(error)
            assert MARKER not in output.lower(), text


@pytest.mark.parametrize("variable", ["API_KEYS", "API_KEYS_FILE", "STORE", "CORS_ORIGINS"])
def test_a_variable_is_named_and_not_quoted(start, variable):
    name, value = f"PATCHBAY_{variable}", f"valkey:/:{MARKER}@a b"
    error, logged = start("models: {m: {replicas: []}}", **{name: value})
    assert name in error
    assert MARKER not in error + logged


@pytest.mark.parametrize(
    ("entries", "problem"),
    [
        ("a: {key: old, NEW}", r"keys:2: keys\.\*: unknown field\. Choose from: admin, .* \(column 17\)"),
        ("a: {key: old, expires: NEW}", r"keys:2: keys\.\*\.expires: this is not a time\. Write a day"),
        ("NEW: a\n  NEW: b", "keys:3: this name is given twice, first on line 2"),
        ("a: [NEW\n  b: c", r"keys:3: this is not valid YAML .* brackets and quotes from line 2 to here"),
        ("a: NEW\n  b: NEW", r"keys:3: this key has the same value as the one at \S+keys:2\. Give each its own"),
        (f"{SECRETS[2]}: ann", "keys:2: .*this looks like a secret, where a name belongs"),
        ("a:\n  " + "- " * 100_000, "keys:3: this is nested too deeply"),
        ("a: x\n  b:\xa0NEW", "keys:3: there is a no-break space"),
    ],
    ids=range(8),
)
def test_an_error_says_where_and_what_to_change(start, entries, problem):
    error, _ = start("models: {m: {replicas: []}}\nkeys-file: keys", f"keys:\n  {entries}\n")
    assert re.search(problem, error)
    assert "NEW" not in error
