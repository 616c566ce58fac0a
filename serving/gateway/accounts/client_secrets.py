"""Short-lived tokens that open realtime sessions for an API key, so that a browser never holds the key itself.

A token is signed and stored nowhere. It ends with the key that issued it, and every gateway that has the same signing
key accepts it.
"""

import base64
import hmac
import secrets
import zlib
from time import time
from typing import Any

import msgspec

from serving.gateway.accounts.callers import Caller, Keyring
from serving.gateway.api.errors import ApiError

PREFIX = b"ek_"
_SIGNATURE_BYTES = 32


class Grant(msgspec.Struct, array_like=True):
    key_id: bytes
    expires_at: int
    session: dict[str, Any]
    """The settings that each session starts with."""


class ClientSecrets:
    def __init__(self, keyring: Keyring, signing_key: str | None) -> None:
        self._keyring = keyring
        self._signing_key = signing_key.encode() if signing_key else secrets.token_bytes()
        self._digests: dict[bytes, bytes] = {}

    def reload(self) -> None:
        """Call after the keyring's keys have changed."""
        self._digests = {self._key_id(digest): digest for digest in self._keyring.digests}

    def issue(self, digest: bytes, expires_at: int, session: dict[str, Any]) -> str:
        content = zlib.compress(msgspec.json.encode(Grant(self._key_id(digest), expires_at, session)))
        token = base64.urlsafe_b64encode(self._signature(b"token", content) + content)
        return (PREFIX + token.rstrip(b"=")).decode()

    def redeem(self, token: bytes) -> Grant | None:
        """Returns None if this is not a token of ours. Raises a 401 if it has expired."""
        try:
            decoded = base64.urlsafe_b64decode(token.removeprefix(PREFIX) + b"==")
        except ValueError:
            return None
        signature, content = decoded[:_SIGNATURE_BYTES], decoded[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, self._signature(b"token", content)):
            return None
        grant = msgspec.json.decode(zlib.decompress(content), type=Grant)
        if time() >= grant.expires_at:
            raise ApiError(401, "expired_api_key", "The client secret has expired.")
        return grant

    def caller_of(self, grant: Grant) -> Caller:
        """Raises a 401 if the key that issued the token has since been removed, rotated or has expired."""
        return self._keyring.caller_with(self._digests.get(grant.key_id))

    def _key_id(self, digest: bytes) -> bytes:
        """Unlike the digest, it does not let the token's holder test guesses of the key."""
        return self._signature(b"key", digest)[:16]

    def _signature(self, purpose: bytes, content: bytes) -> bytes:
        return hmac.digest(self._signing_key, b"client secret %b:%b" % (purpose, content), "sha256")
