"""Collects what the parser has found since the last chunk."""

import json
from dataclasses import dataclass, field

from serving.plugins.parsers.cursor import Cursor, Mismatch

# A call is held back until it is complete, so that a malformed one can still become text. It starts to stream once
# its strings have more characters than this.
HELD_CHARACTERS = 80

to_json = json.JSONEncoder(ensure_ascii=False).encode


@dataclass
class CallDelta:
    index: int
    name: str | None  # only in a call's first delta
    arguments: list[str] = field(default_factory=list)


@dataclass
class Delta:
    reasoning: list[str] = field(default_factory=list)
    content: list[str] = field(default_factory=list)
    calls: list[CallDelta] = field(default_factory=list)


class JsonWriter:
    def __init__(self) -> None:
        self.pieces: list[str] = []

    def write(self, json_text: str) -> None:
        self.pieces.append(json_text)

    def write_characters(self, text: str) -> None:
        """Write part of a string, between its quotes."""
        self.write(to_json(text)[1:-1])


class Output(JsonWriter):
    """`write` adds to the arguments of the current call."""

    def __init__(self, cursor: Cursor, max_calls: int | None) -> None:
        self.call_count = 0
        self.has_text = False
        self.sent_to = 0  # the position after the last part of a call that can no longer be taken back
        self._cursor = cursor
        self._max_calls = max_calls
        self._delta = Delta()
        self._held: list[CallDelta] = []
        self._written_to = 0
        self._characters = 0
        self._space: list[str] | None = []  # None once the text since the last call is more than whitespace

    def drain(self) -> Delta:
        delta, self._delta = self._delta, Delta()
        return delta

    def reasoning(self, text: str) -> None:
        self._delta.reasoning.append(text)

    def content(self, text: str) -> None:
        if self._space is None:
            self._delta.content.append(text)
        elif text.isspace():
            self._space.append(text)
        else:
            self._delta.content += [*self._space, text]
            self._space, self.has_text = None, True

    def finish(self) -> None:
        """Whitespace alone is content, unless it only separates calls."""
        if self._space and not self.call_count:
            self._delta.content += self._space

    def begin_call(self, name: str) -> None:
        index = self.call_count + len(self._held)
        if index == self._max_calls:
            self.send_calls()
            raise Mismatch
        self._held.append(CallDelta(index, name))
        self._characters = 0

    def write(self, json_text: str) -> None:
        self._written_to = self._cursor.position
        if self._held:
            self._held[-1].arguments.append(json_text)
            return
        if not self._delta.calls:
            self._delta.calls.append(CallDelta(self.call_count - 1, None))
        self._delta.calls[-1].arguments.append(json_text)
        self.sent_to = self._written_to

    def write_characters(self, text: str) -> None:
        super().write_characters(text)
        self._characters += len(text)
        if self._characters > HELD_CHARACTERS:
            self.send_calls()

    def send_calls(self) -> None:
        if self._held:
            self._delta.calls += self._held
            self.call_count += len(self._held)
            self._held, self._space, self.sent_to = [], [], self._written_to

    def discard_held_calls(self) -> None:
        self._held = []
