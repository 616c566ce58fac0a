"""A removed key stops working, whatever else is wrong with the files."""

import asyncio
import contextlib
import threading

import pytest

from serving.gateway.config import reloading
from serving.gateway.config.keys import derived_name
from serving.gateway.config.reloading import LiveConfig

MODELS = "models: {m: {replicas: 'http://127.0.0.1:1'}}\n"
WITH_FILE = MODELS + "keys-file: keys\n"
BOTH = "keys:\n  stays: sk-a2\n  leaves: {key: [sk-a], concurrency: 2}\n"
ONE = "keys:\n  stays: sk-a2\n"


@pytest.fixture
def reload(tmp_path):
    """Start on the first files, then write each further set and have it reloaded. None deletes a file."""

    def write(config, keys=None, other=None):
        for name, text in {"gateway.yaml": config, "keys": keys, "other": other}.items():
            (tmp_path / name).unlink(missing_ok=True)
            if text is not None:
                (tmp_path / name).write_text(text)

    async def run(first, *changes):
        write(*first)
        settings, applied = (
            LiveConfig(tmp_path / "gateway.yaml", "127.0.0.1", {"PATCHBAY_API_KEYS": "env"}),
            asyncio.Queue(),
        )
        watcher = asyncio.create_task(settings.watch(lambda: applied.put_nowait(None)))
        for change in changes:
            write(*change)
            settings.reload_due.set()
            await asyncio.wait_for(applied.get(), 60)
        watcher.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await watcher
        return settings

    return run


def secrets(settings):
    return {secret for key in settings.keys.values() for secret in key.key} - {"env"}


@pytest.mark.parametrize(
    "mistake",
    [
        "qeue: 1\n",
        "  broken: [\n",
        "  # leaves: sk-a\n\tbroken",
        "  stays: sk-a2\n",
        "  twin: sk-a2\n",
        "  new: {key: sk-new, modles: []}\n",
        "revoked: {leaves: sk-a}\n",
        '"\\ud800": 1\n',
    ],
)
async def test_a_mistake_in_the_same_file_keeps_only_the_keys_that_are_still_there(reload, mistake):
    inline = await reload([MODELS + BOTH], [MODELS + ONE + mistake])
    in_a_file = await reload([WITH_FILE, BOTH], [WITH_FILE, ONE + mistake])
    assert [(bool(each.error), secrets(each)) for each in (inline, in_a_file)] == [(True, {"sk-a2"})] * 2


@pytest.mark.parametrize(
    ("changes", "left"),
    [
        ([[MODELS + "keys-file: kyes", BOTH], [MODELS + "keys-file: kyes", ONE]], {"sk-a2"}),
        ([[MODELS + "key-file: keys", ONE]], {"sk-a2"}),
        ([[None, ONE]], {"sk-a2"}),
        ([[MODELS + "keys-file: other\nqeue: 1", BOTH, ONE]], {"sk-a2"}),
        ([[MODELS + "keys-file: other", BOTH, ONE + "  ["]], {"sk-a2"}),
        ([[WITH_FILE, "sk-a2\nnot a key\n#sk-a"]], {"sk-a2"}),
        ([[WITH_FILE, None]], set()),
        ([[WITH_FILE + "qeue: 1", BOTH]], {"sk-a", "sk-a2"}),
    ],
)
async def test_keys_are_revoked_through_any_rejected_reload(reload, changes, left):
    settings = await reload([WITH_FILE, BOTH], *changes)
    assert (bool(settings.error), secrets(settings), derived_name("env") in settings.keys) == (True, left, True)


async def test_a_later_change_does_not_bring_a_removed_key_back(reload):
    bad = WITH_FILE + ONE + "qeue: 1"
    assert secrets(await reload([WITH_FILE + BOTH, "sk-b"], [bad, "sk-b"], [bad, "sk-c"])) == {"sk-a2", "sk-c"}


async def test_the_event_loop_runs_while_the_keys_are_read(reload, monkeypatch):
    loop, all_keys, waits = asyncio.get_running_loop(), reloading.all_keys, []

    def load_after_a_loop_iteration(*arguments):
        if not waits:  # the start, when nothing is being served
            waits.append(None)
        else:
            loop.call_soon_threadsafe((turned := threading.Event()).set)
            waits.append(turned.wait(10))
        return all_keys(*arguments)

    monkeypatch.setattr(reloading, "all_keys", load_after_a_loop_iteration)
    assert secrets(await reload([WITH_FILE, BOTH], [WITH_FILE, ONE])) == {"sk-a2"}
    assert waits == [None, True]
