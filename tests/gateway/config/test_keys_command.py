"""`patchbay keys`."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from typer.testing import CliRunner

from serving.cli.app import build_app
from serving.errors import UsageError
from serving.gateway.config import keys_file
from serving.gateway.config.keys import derived_name, file_source
from serving.gateway.config.keys_file import create_key, revoke_key
from serving.gateway.config.reloading import LiveConfig
from serving.gateway.config.revocation import ListedKeys
from tests.gateway.harness import chat, model, until

APP = build_app()
HANDWRITTEN = (
    "# The team\nkeys:\n    ann: sk-ann  # since May\n    bob:\n        key: sk-bob\n        models: [m]\n# End\n"
)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "keys.yaml"


def keys(*words, both=False, **options):
    done = CliRunner().invoke(APP, ["keys", *map(str, words)], catch_exceptions=False, **options)
    assert done.exit_code == 0, done.output
    return (done.output if both else done.stdout).strip()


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
    file.write_text(HANDWRITTEN, newline=ending)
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
        (["create", "x", "--cache-group", ""], "--cache-group: "),
        (["create", "pb-" + "Ab3" * 14 + "x"], "looks like a secret"),
        (["revoke", "sk-ann"], "That is the key itself. Give its name, 'ann'"),
        (["revoke", "models"], "no key of that name"),
        (["revoke", "anne"], "Did you mean 'ann'"),
    ],
)
def test_invalid_input_is_reported_and_changes_nothing(file, words, cause):
    file.write_text(HANDWRITTEN)
    with pytest.raises(UsageError, match=cause):
        keys(*words, "--file", file)
    assert file.read_text() == HANDWRITTEN


def test_a_cache_group_is_stored_and_listed(file):
    keys("create", "ann", "--file", file, "--cache-group", "search")
    assert file_source(file).keys["ann"].cache_group == "search"
    assert "cache-group search" in keys("list", "--file", file)


def test_the_list_hides_a_misplaced_secret(file):
    file.write_text("keys:\n  ann: first\n  first: {key: second, cache-group: second, models: [m, first, sk-new]}\n")
    listed = keys("list", "--file", file) + keys("list", "--file", file, "--json")
    assert [word in listed for word in ("ann", '"first"', " first", "second", "sk-new")] == [True] + [False] * 4


@pytest.mark.parametrize("name", ["keys.yaml", "keys.txt"])
@pytest.mark.parametrize(
    "text", ["", "\n \n", "# Ours", "# keys: none yet\r\n\r\n", "\ufeff# Ours\n", "keys:\n  # Ours\n"]
)
def test_the_first_key_goes_into_a_file_that_has_none(tmp_path, name, text):
    (file := tmp_path / name).write_bytes(text.encode())
    assert keys("list", "--file", file, "--json") == "[]"
    keys("create", "ops", "--file", file)
    assert list(file_source(file).keys) == ["ops"]
    assert set(text.lstrip("\ufeff").splitlines()) - {" "} <= set(file.read_text().splitlines())


@pytest.mark.parametrize(
    "saved",
    [
        HANDWRITTEN.encode("utf-16"),
        HANDWRITTEN.replace("\n", "\r").encode(),
        HANDWRITTEN.replace("\n", " \t\n").encode(),
        f"---\n{HANDWRITTEN}...\n".encode(),
        b"# The team\nkeys: {ann: sk-ann, bob: {key: sk-bob, models: [m], weight:}}  # End",
        b"# The team\nkeys:\n  {bob: {key: sk-bob, models: m},\n  ann: sk-ann,\n  }\n# End",
        b"# The team\nkeys:\n  'ann': &all\n    key: sk-ann\n    models:\n    - m\n"
        b"  bob: {<<: *all, key: sk-bob} # End",
    ],
)
def test_any_layout_is_edited_with_its_keys_and_comments_kept(file, saved):
    file.write_bytes(saved)
    bob = file_source(file).keys["bob"]
    create_key(file, "new", {})
    assert revoke_key(file, "ann") == []
    left = file_source(file).keys
    assert (list(left), left["bob"], bob.models) == (["bob", "new"], bob, ("m",))
    assert [word in file.read_text() for word in ("# The team", "# End", "sk-ann")] == [True, True, False]


def test_json_stays_json(file):
    file.write_text(json.dumps({"keys": {"ann": "sk-ann", "bob": "sk-bob"}}, indent=2))
    create_key(file, "new", {})
    revoke_key(file, "ann")
    assert list(json.loads(file.read_text())["keys"]) == ["bob", "new"]


@pytest.mark.parametrize("entry", ["  ann: sk-ann\n", "  ann:\n    key:\n    - sk-ann\n    admin: true\n"])
@pytest.mark.parametrize(
    "typo",
    [
        b"  bob: {key: sk-bob, modles: [m]}\n",
        b"  bob: {key: sk-bob\n",
        b'  bob: "sk-bob\n',
        b"  bob sk-bob\n",
        b"   bob:\n    key: sk-bob\n",
        b" bob: sk-bob\n",
        b"\tbob: sk-bob\n",
        b"bob: sk-bob\n",
        b"  admin: sk-bob\n  admin: sk-other\n",
        b"  bob: *sk-bob\n",
        b"  bob: sk-bob  # Jos\xe9\n",
    ],
)
def test_a_typo_in_another_entry_does_not_stop_a_revocation(file, entry, typo):
    file.write_text(f"keys:\n  cy: sk-cy\n{entry}")
    in_force = file_source(file).keys
    for above, below in ((typo, b""), (b"", typo)):
        file.write_bytes(b"keys:\n  cy: sk-cy\n" + above + entry.encode() + below)
        [warning] = revoke_key(file, "ann")
        assert "keys.yaml:" in warning
        assert file.read_bytes() == b"keys:\n  cy: sk-cy\n" + typo
        assert list(ListedKeys(file.read_bytes()).filter(in_force)) == ["cy"]


@pytest.mark.parametrize(
    ("entry", "left"),
    [
        ("  ann:\n\tkey: sk-ann\n    admin: true\n", ""),
        ("  ann:\n  key: sk-ann\n  admin: true\n", ""),
        ("    ann:\n    key: sk-ann\n    admin: true\n", ""),
        ("  ann: sk-ann\n  # Again\n  ann: sk-new\n", "  # Again\n"),
        ("  ann:\n    bob: sk-bob\n    key: sk-ann\n", "#   ann:\n#     bob: sk-bob\n#     key: sk-ann\n"),
    ],
)
def test_a_mistyped_entry_is_revoked_whole(file, entry, left):
    file.write_text(f"keys:\n  cy:\n    key: sk-cy\n{entry}")
    assert revoke_key(file, "ann") == []
    assert file.read_text() == f"keys:\n  cy:\n    key: sk-cy\n{left}"


def test_a_revocation_says_if_another_entry_has_the_same_value(file):
    file.write_text("keys:\n  ann: sk-ann\n  bob: sk-ann\n")
    assert "keys.yaml:2: this key has the same value" in keys("revoke", "ann", "--file", file, both=True)


async def test_a_key_is_revoked_in_a_gateway_whose_files_both_have_a_typo(serve, engine, file):
    file.write_text(HANDWRITTEN)
    gateway = await serve(model(engine), keys_file=str(file))
    file.write_text(HANDWRITTEN.replace("[m]", "[m"))
    gateway.config.write_text(gateway.config.read_text().replace("replicas", "replcas"))
    keys("revoke", "ann", "--config", gateway.config)

    async def is_revoked():
        return (await gateway.post(chat(), key="sk-ann")).status == 401

    await until(is_revoked)
    assert (await gateway.post(chat(), key="sk-bob")).status == 200


def test_edits_at_the_same_time_lose_nothing(file):
    file.write_text("keys:\n" + "".join(f"  old-{number}: sk-{number}\n" for number in range(8)))
    with ThreadPoolExecutor(16) as pool:
        edits = [pool.submit(create_key, file, f"new-{number}", {}) for number in range(8)]
        edits += [pool.submit(revoke_key, file, f"old-{number}") for number in range(8)]
    assert not any(edit.exception() for edit in edits)
    assert set(file_source(file).keys) == {f"new-{number}" for number in range(8)}


def test_what_an_editor_saves_during_an_edit_is_kept(file, monkeypatch):
    file.write_text("keys:\n  ann: sk-ann\n")
    with_entry = keys_file.with_entry

    def save_meanwhile(*arguments):
        file.write_text("keys:\n  bob: sk-bob\n")
        return with_entry(*arguments)

    monkeypatch.setattr(keys_file, "with_entry", save_meanwhile)
    create_key(file, "new", {})
    assert list(file_source(file).keys) == ["bob", "new"]


def test_only_its_owner_may_write_a_new_file(file):
    usual = os.umask(0)
    try:
        create_key(file, "ann", {})
    finally:
        os.umask(usual)
    assert file.stat().st_mode & 0o777 == 0o644


def test_a_plain_key_keeps_its_name_and_its_former_position(tmp_path):
    (file := tmp_path / "keys.txt").write_bytes(b"# Jos\xe9\nsk-a\n1.10, it's  # Bob's two\nsk-a\n")
    (config := tmp_path / "gateway.yaml").write_text(
        "models: {m: {replicas: []}}\nkeys-file: keys.txt\nkeys: {env-2: x}"
    )
    environment = {"PATCHBAY_API_KEYS": "sk-e,sk-f"}
    before = LiveConfig(config, "127.0.0.1", environment)
    positions = {"env-1": "sk-e", "file-1": "sk-a", "file-2": "1.10", "file-3": "it's"}
    assert {old: before.keys[new].key[0] for old, new in before.positional_names.items()} == positions
    keys("revoke", first := before.positional_names.pop("file-1"), "--file", file)
    keys("create", "ops", "--file", file)
    after = LiveConfig(config, "127.0.0.1", environment)
    assert after.positional_names == before.positional_names
    assert after.keys == {name: key for name, key in before.keys.items() if name != first} | {"ops": after.keys["ops"]}
    assert "# Bob's two\n" in file.read_text()


def test_a_plain_key_is_revoked_from_a_list_with_a_typo(tmp_path):
    (file := tmp_path / "keys.txt").write_text("sk-a, sk-b\nsk c\n")
    assert "keys.txt:2: " in keys("revoke", derived_name("sk-a"), "--file", file, both=True)
    assert file.read_text() == "sk-b\nsk c\n"


def test_a_name_is_found_from_its_key_or_its_location(file):
    # Ledgers hold this name, so it must never change.
    assert keys("name", input="sk-a\n") == "key-71faa394ea9f"
    listed = json.loads(keys("list", "--json", env={"PATCHBAY_API_KEYS": "sk-b,sk-a"}))
    assert (listed[1]["name"], listed[1]["source"]) == (derived_name("sk-a"), "PATCHBAY_API_KEYS, key 2")
    assert keys("name", "--file", file, input=keys("create", "ann", "--file", file)) == "ann"
