"""Counts a reply's reasoning tokens, for its usage."""

from collections.abc import Sequence


class ReasoningCounter:
    def __init__(self, opener: int | None, closer: int | None, trigger: int | None, *, inside: bool) -> None:
        """The arguments are the ids of the tokens that open reasoning, close it, and start a call."""
        self._opener, self._closer, self._trigger = opener, closer, trigger
        self._inside = inside
        self._seen = 0
        self._count = 0
        self._count_at_call: int | None = None

    def count(self, token_ids: Sequence[int], *, reopens: bool, call_ended_reasoning: bool) -> int:
        """`token_ids` is the reply so far, and only those that are new since the last count are read."""
        for position, token in enumerate(token_ids[self._seen :], self._seen):
            if token == self._opener and (reopens or position == 0):
                self._inside = True
            elif token == self._closer:
                self._inside = False
            elif self._inside:
                if token == self._trigger and self._count_at_call is None:
                    self._count_at_call = self._count
                self._count += 1
        self._seen = len(token_ids)
        return self._count_at_call if call_ended_reasoning and self._count_at_call is not None else self._count
