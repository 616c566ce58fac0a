"""`patchbay keys`."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from typer.testing import CliRunner

from serving.cli.app import build_app
from serving.errors import UsageError
from serving.gateway.config.keys import file_source
from tests.gateway.harness import chat, model, until

APP = build_app()
BY_HAND = "# The team\nkeys:\n    ann: sk-ann  # since May\n    bob:\n        key: sk-bob\n        models: [m]\n# End\n"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "keys.yaml"


def keys(*words):
    done = CliRunner().invoke(APP, ["keys", *map(str, words)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout.strip()


async def test_a_key_is_shown_once_works_at_once_and_is_revoked(serve, engine, file):
    file.write_text("sk-plain\n")
    gateway = await serve(model(engine), keys_file=str(file.rename(file := file.with_suffix(".txt"))))

    async def gets(status, key):
        return (await gateway.post(chat(), key=key)).status == status

    secret = keys("create", "ci", "--config", gateway.config, "--models", "m", "--tokens-per-day", 500)
    await until(lambda: gets(200, secret))
    assert secret not in file.read_text() + keys("list", "--file", file) + keys("list", "--file", file, "--json")
    assert await gets(401, file_source(file).keys["ci"].hash[0])
    assert (await gateway.usage(key=secret))["budgets"][0]["left"] == 500 - 18
    keys("revoke", "ci", "--config", gateway.config)
    await until(lambda: gets(401, secret))
    assert await gets(200, "sk-plain")


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_the_rest_of_the_file_stays_as_it_was_written(file, ending):
    file.write_text(BY_HAND, newline=ending)
    file.chmod(0o640)
    before = file.read_bytes()
    for name in ("no", "1.10", "a: b # c", "日本", "x" * 200):
        keys("create", name, "--file", file)
        assert list(file_source(file).keys) == ["ann", "bob", name]
        keys("revoke", name, "--file", file)
        assert file.read_bytes() == before
    assert file.stat().st_mode & 0o777 == 0o640


def test_the_list_shows_what_was_asked_for(file):
    keys("create", "etl", "--file", file, "--batch", "--weight", 0.5, "--expires", "90d", "--tokens-per-month", 10**9)
    [listed] = json.loads(keys("list", "--file", file, "--json"))
    expected = {"name": "etl", "stored": "hashed", "batch": True, "weight": 0.5, "tokens_per_month": 10**9}
    assert listed.items() >= expected.items()
    left = datetime.fromisoformat(listed["expires"]) - datetime.now(UTC)
    assert timedelta(days=89) < left <= timedelta(days=90)
    assert "batch, tokens-per-month 1000000000, weight 0.5" in keys("list", "--file", file)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["create", "ann"], "keys.yaml:3: a key has that name"),
        (["create", "a\nb"], "printable text"),
        (["create", "x", "--tokens-per-day", 0], "--tokens-per-day: Input should be greater than 0"),
        (["create", "x", "--expires", "01/02/2030"], "is not a time"),
        (["create", "x", "--expires", ""], "is not a time"),
        (["create", "x", "--expires", "2020-01-01"], "has passed"),
        (["revoke", "anne"], "Did you mean 'ann'"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(file, words, cause):
    file.write_text(BY_HAND)
    with pytest.raises(UsageError, match=cause):
        keys(*words, "--file", file)
    assert file.read_text() == BY_HAND
