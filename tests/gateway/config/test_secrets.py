"""No mistake in a file or a variable gets a secret quoted."""

import random
import re

import pytest

from serving.errors import UsageError
from serving.gateway.config import reloading
from serving.gateway.config.reloading import LiveConfig
from tests.gateway.config.test_keys_command import keys

CORE = "zq7wxv4j"
SECRETS = [f"sk-{CORE}", f"sk_{CORE.upper()}/b+c==", f"pb-{CORE}{'A1' * 17}x"]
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
  ops: {{key: [sk-{CORE}-1, sk-{CORE}-2], admin: true}}
  bare: sk-{CORE}-3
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
    engine-key: sk-{CORE}-4
    fallbacks: [n]
    reference: off
    guard: warn
    known-answers: {{prompts: [{{ask: a, expect: b}}]}}
  n: {{replicas: [], recipe: demo}}
store: valkey://:{CORE}@127.0.0.1:1/0
cors-origins: [https://a.example]
allowed-hosts: [a.example]
timeouts: {{drain: 1}}
"""


def mutated(text, chance):
    """A secret in place of a word, or between two, and sometimes a slip of the hand too."""
    words = list(re.finditer(r"[^\s,\[\]{}]*[^\s,\[\]{}:]", text))
    start, end = chance.choice(words).span()
    pasted = chance.choice(FORMS).format(*[chance.choice(SECRETS)] * 60)
    text = text[:start] + pasted + chance.choice(["", "", "", ", " + text[start:end]]) + text[end:]
    lines = text.splitlines(keepends=True)
    match chance.randrange(6):
        case 0:
            lines.insert(at := chance.randrange(len(lines)), lines[at])
        case 1:
            at = chance.choice([found.start() for found in re.finditer(r"[ :\[\]{}\n]", text)])
            return text[:at] + chance.choice(["", "\t", " "]) + text[at + 1 :]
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


@pytest.mark.parametrize("place", ["gateway.yaml", "keys"])
def test_errors_give_the_line_and_never_the_secret(start, place):
    chance, refused = random.Random(place), 0
    assert start(GATEWAY + ENTRIES) == ("", "[]")
    for _ in range(200):
        if place == "keys":
            text = mutated(chance.choice([ENTRIES, ENTRIES, f"sk-{CORE}-1\nsk-{CORE}-2\n"]), chance)
            error, logged = start("models: {m: {replicas: []}}\nkeys-file: keys", text)
        else:
            error, logged = start(text := mutated(GATEWAY + ENTRIES, chance))
        assert CORE not in (error + logged).lower(), text
        assert not error or re.search(rf"/{place}:\d+: ", error), text
        refused += bool(error)
    assert refused > 100


def test_the_commands_never_quote_it(tmp_path):
    chance, file = random.Random(0), tmp_path / "keys.yaml"
    for _ in range(12):
        text = mutated(ENTRIES, chance).replace("[m]", f"[m, sk-{CORE}-3, {SECRETS[0]}]")
        for words in (["list"], ["create", "new"], ["revoke", f"sk-{CORE}-3"], ["revoke", "ops"]):
            file.write_text(text)
            try:
                said = keys(*words, "--file", file, both=True)
            except UsageError as error:
                said = str(error)
            assert CORE not in said.lower(), text


@pytest.mark.parametrize("variable", ["API_KEYS", "API_KEYS_FILE", "STORE", "CORS_ORIGINS"])
def test_a_variable_is_named_and_not_quoted(start, variable):
    name, value = f"PATCHBAY_{variable}", f"valkey:/:{CORE}@a b"
    error, logged = start("models: {m: {replicas: []}}", **{name: value})
    assert name in error
    assert CORE not in error + logged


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
