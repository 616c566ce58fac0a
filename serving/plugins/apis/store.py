"""Keeps responses for `previous_response_id`, in a bounded amount of memory for each owner."""

from collections import Counter, OrderedDict
from typing import TypedDict

MAX_OWNER_BYTES = 64 * 2**20
MAX_TOTAL_BYTES = 1024 * 2**20
_BYTES_PER_OBJECT, _BYTES_PER_REFERENCE = 512, 8


class StoredResponse(TypedDict):
    """Its strings are ASCII JSON, so their length is their size."""

    owner: str
    turns: list[str]
    """The conversation so far, as lists of items. The responses of one conversation share these strings."""
    response: str | None
    """None for a background response, which vLLM holds."""


def _own_size(response_id: str, stored: StoredResponse) -> int:
    references = _BYTES_PER_REFERENCE * len(stored["turns"])
    return _BYTES_PER_OBJECT + len(response_id) + len(stored["response"] or "") + references


class _Owner:
    """One key's responses, least recently used first. A shared turn counts once."""

    def __init__(self) -> None:
        self.responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self.size = 0
        self._turns: dict[str, str] = {}
        self._uses: Counter[str] = Counter()

    def add(self, response_id: str, stored: StoredResponse) -> None:
        stored["turns"] = [self._turns.setdefault(turn, turn) for turn in stored["turns"]]
        self.responses[response_id] = stored
        self.size += _own_size(response_id, stored)
        for turn in stored["turns"]:
            self.size += 0 if self._uses[turn] else _BYTES_PER_OBJECT + len(turn)
            self._uses[turn] += 1

    def remove(self, response_id: str) -> None:
        stored = self.responses.pop(response_id)
        self.size -= _own_size(response_id, stored)
        for turn in stored["turns"]:
            self._uses[turn] -= 1
            if not self._uses[turn]:
                del self._uses[turn], self._turns[turn]
                self.size -= _BYTES_PER_OBJECT + len(turn)


class ResponseStore:
    """An owner over its limit loses its least recently used responses. If the store is full, the largest owner does."""

    def __init__(self, max_owner_bytes: int = MAX_OWNER_BYTES, max_total_bytes: int = MAX_TOTAL_BYTES) -> None:
        self._max_owner_bytes, self._max_total_bytes = max_owner_bytes, max_total_bytes
        self._owners: dict[str, _Owner] = {}
        self._owner_of: dict[str, str] = {}
        self.size = 0

    def __contains__(self, response_id: str) -> bool:
        return response_id in self._owner_of

    async def find(self, response_id: str, wait: float = 0) -> StoredResponse | None:
        if response_id not in self:
            return None
        responses = self._owners[self._owner_of[response_id]].responses
        responses.move_to_end(response_id)
        return responses[response_id]

    def add(self, response_id: str, stored: StoredResponse) -> bool:
        """Returns False if the response alone exceeds the owner's limit, or its id is another owner's."""
        name = stored["owner"]
        alone = _own_size(response_id, stored) + sum(_BYTES_PER_OBJECT + len(turn) for turn in stored["turns"])
        if alone > self._max_owner_bytes or self._owner_of.get(response_id, name) != name:
            return False
        if response_id in self:
            self._remove(response_id)
        owner = self._owners.setdefault(name, _Owner())
        self.size -= owner.size
        owner.add(response_id, stored)
        self.size += owner.size
        self._owner_of[response_id] = name
        while owner.size > self._max_owner_bytes:
            self._remove(next(iter(owner.responses)))
        while self.size > self._max_total_bytes:
            self._remove(next(iter(max(self._owners.values(), key=lambda each: each.size).responses)))
        return response_id in self

    def _remove(self, response_id: str) -> None:
        name = self._owner_of.pop(response_id)
        owner = self._owners[name]
        self.size -= owner.size
        owner.remove(response_id)
        self.size += owner.size
        if not owner.responses:
            del self._owners[name]
