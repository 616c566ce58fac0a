"""Creates and revokes keys in a keys file, preserving its formatting and comments."""

import contextlib
import fcntl
import json
import os
import re
import secrets
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from serving.catalog.documents import YamlFile, gc_paused
from serving.catalog.suggestions import did_you_mean
from serving.errors import UsageError
from serving.gateway.config.key_lines import line_ending, list_as_yaml, list_without_key, with_entry, without_entry
from serving.gateway.config.key_schema import KeyConfig, check_name, hash_of
from serving.gateway.config.keys import KeySource, is_yaml_format, merge_sources, parse_keys, read_keys_text

_CONTENT = re.compile(r"^[ \t]*+(?!#|---\s*$)\S", re.MULTILINE)
_COMMENT = re.compile(r"(?<!\S)#[^\r\n]*")


def parse_editable_keys(path: Path, text: str) -> KeySource:
    """Like `parse_keys`, but a file that has only comments is valid and has no keys."""
    return parse_keys(path, text) if _CONTENT.search(text.replace("\r", "\n")) else KeySource({}, {})


def create_key(path: Path, name: str, settings: Mapping[str, Any]) -> str:
    """Generate a key and add its hash to the file. Returns the secret, which is not stored."""
    if not name or name != name.strip() or not name.isprintable():
        raise UsageError("A key's name is printable text with no space at either end.")
    secret = f"pb-{secrets.token_urlsafe(32)}"
    try:
        check_name(name)
        key = KeyConfig.model_validate({"hash": hash_of(secret), **settings})
    except ValidationError as error:
        problems = (f"--{each['loc'][0]}: {each['msg'].removeprefix('Value error, ')}." for each in error.errors())
        raise UsageError("\n".join(problems)) from None
    except ValueError:
        raise UsageError("That looks like a secret. Give a name: the secret is generated.") from None
    if key.expired:
        raise UsageError(f"--expires: {key.expires:%Y-%m-%d %H:%M} UTC has passed.")
    _edit(path, lambda text: _with_key(path, text, name, key), may_create=True)
    return secret


def _with_key(path: Path, text: str, name: str, key: KeyConfig) -> str:
    before = merge_sources([parse_editable_keys(path, text)])
    if name in before.keys:
        raise UsageError(f"{before.locations[name]}: a key has that name. Revoke it first, or choose another name.")
    if not is_yaml_format(path, text):
        text = list_as_yaml(text)
    fields = key.model_dump(mode="json", by_alias=True, exclude_defaults=True) | {"hash": key.hash[0]}
    edited = with_entry(text, name, fields)
    with contextlib.suppress(UsageError):
        if parse_keys(path, edited).keys == {**before.keys, name: key}:
            return edited
    return _rewrite(path, text, lambda entries: entries | {name: fields})


def revoke_key(path: Path, name: str) -> list[str]:
    """Remove a key, even if the file has errors. Returns warnings about what remains."""
    before, after = _edit(path, lambda text: _without_key(path, text, name))
    try:
        remaining = merge_sources([parse_editable_keys(path, after)])
    except UsageError as error:
        return [
            f"The file has an error. Until it is fixed, a gateway applies no other change and does not start.\n{error}"
        ]
    if not remaining.keys:
        return [f"{path} has no keys left."]
    with contextlib.suppress(UsageError):
        removed = parse_keys(path, f"keys:\n{without_entry(before, name)[1]}").keys.values()
        digests = {digest for key in removed for digest in key.digests}
        duplicates = [
            remaining.locations[other] for other, key in remaining.keys.items() if digests.intersection(key.digests)
        ]
        return [
            f"{location}: this key has the same value, which works until it is revoked too." for location in duplicates
        ]
    return []


def _without_key(path: Path, text: str, name: str) -> str:
    if not is_yaml_format(path, text):
        if _is_valid(path, text):
            text = list_as_yaml(text)
        elif (edited := list_without_key(text, name)) != text:
            return edited
        else:
            raise _no_such_key(path, text, name)
    edited, removed = without_entry(text, name)
    # Removing lines can break the syntax only if they have an anchor, or are not a whole entry.
    if removed and "&" not in removed and _is_yaml(path, f"keys:\n{removed}"):
        return edited
    if not _is_yaml(path, text):
        if removed:
            return edited
        raise _no_such_key(path, text, name)
    if removed and _is_yaml(path, edited):
        return edited

    def remove(entries: dict[str, Any]) -> dict[str, Any]:
        if name not in entries:
            raise _no_such_key(path, text, name)
        return {other: entry for other, entry in entries.items() if other != name}

    return _rewrite(path, text, remove)


def _no_such_key(path: Path, text: str, name: str) -> UsageError:
    """Returns an error that does not quote the name, which may be the secret itself."""
    try:
        keys = parse_editable_keys(path, text).keys
    except UsageError as error:
        return UsageError(f"No key of that name can be found in {path}, which has an error.\n{error}")
    digest = hash_of(name) if name.isascii() else ""
    if owner := next((other for other, key in keys.items() if name in key.key or digest in key.hash), None):
        return UsageError(f"That is the key itself. Give its name, '{owner}'.")
    return UsageError(f"{path} has no key of that name.{did_you_mean(name, keys) or ' See `patchbay keys list`.'}")


def _is_valid(path: Path, text: str) -> bool:
    try:
        parse_keys(path, text)
    except UsageError:
        return False
    return True


def _is_yaml(path: Path, text: str) -> bool:
    try:
        YamlFile(path, text, has_secrets=True)
    except UsageError:
        return False
    return True


def _rewrite(path: Path, text: str, change: Callable[[dict[str, Any]], dict[str, Any]]) -> str:
    """Regenerate a file that cannot be edited by lines. JSON stays JSON, and YAML's comments move to the top."""
    data = YamlFile(path, text, has_secrets=True).data
    entries = data["keys"] if isinstance(data.get("keys"), dict) else {}
    data["keys"] = change({str(name): entry for name, entry in entries.items()})
    try:
        json.loads(text)
    except ValueError:
        comments = "".join(f"{comment}\n" for comment in _COMMENT.findall(text))
        rewritten = comments + yaml.safe_dump(data, sort_keys=False, allow_unicode=True)
    else:
        rewritten = json.dumps(data, indent=2, ensure_ascii=False) + "\n"
    return rewritten.replace("\n", line_ending(text))


def _edit(path: Path, change: Callable[[str], str], *, may_create: bool = False) -> tuple[str, str]:
    """Apply `change` and replace the file atomically. Returns its text before and after."""

    def read() -> str:
        return "" if may_create and not path.exists() else read_keys_text(path)

    target, before = path.resolve(), read()
    with _locked(target.parent), gc_paused(), tempfile.TemporaryDirectory(dir=target.parent, prefix=".keys-") as folder:
        while True:
            before = read()
            after = change(before)
            temporary = Path(folder, target.name)
            _write_replacement(temporary, after, target)
            # An editor takes no lock, so start again if the file was saved meanwhile.
            if read() == before:
                temporary.replace(target)
                return before, after
            temporary.unlink()


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Lock the folder. A lock on the file would be lost when the file is replaced."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write_replacement(temporary: Path, text: str, target: Path) -> None:
    """Write the text to `temporary`, with the owner and mode of `target`."""
    # A new file holds only hashes, and a container's user must be able to read it. Only its owner may write it.
    temporary.touch(mode=0o644)
    with temporary.open("wb") as file:
        file.write(text.encode(errors="surrogateescape"))
        file.flush()
        os.fsync(file.fileno())
    if target.exists():
        status = target.stat()
        try:
            os.chown(temporary, status.st_uid, status.st_gid)
        except PermissionError:
            raise UsageError(f"{target} would lose its owner or group. Run this as its owner, or as root.") from None
        temporary.chmod(status.st_mode)
