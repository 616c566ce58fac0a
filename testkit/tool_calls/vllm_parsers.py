"""Runs in an engine: drives a family's parser as vLLM's chat server does, with a stand-in for the tokenizer."""

import re

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.parser_manager import ParserManager

from testkit.tool_calls.examples import Reply
from testkit.tool_calls.formats import FORMATS


class Tokenizer:
    """Each of the format's tags is a token, and other text has about three characters a token."""

    chat_template = None
    all_special_tokens = all_special_ids = ()

    def __init__(self, tags):
        # Nemotron's <function= and <parameter= tags are ordinary text.
        self._texts = [tag for tag in tags if "function" not in tag and "parameter" not in tag]
        self._vocab = {tag: number for number, tag in enumerate(self._texts)}
        self._ids = dict(self._vocab)
        self._split = re.compile("|".join(map(re.escape, self._texts)) + r"| ?[A-Za-z]{1,6}|[\s\S]").findall

    def get_vocab(self):
        return self._vocab

    def encode(self, text, **_):
        pieces = self._split(text)
        for piece in pieces:
            if piece not in self._ids:
                self._ids[piece] = len(self._texts)
                self._texts.append(piece)
        return [self._ids[piece] for piece in pieces]

    def decode(self, ids, **_):
        return "".join(self._texts[number] for number in ([ids] if isinstance(ids, int) else ids))


class VllmParser:
    def __init__(self, family):
        markup = FORMATS[family]
        self.tokenizer = Tokenizer(markup.tags)
        self._prompt = self.tokenizer.encode(markup.prompt)
        self._class = ParserManager.get_parser(markup.tool_parser, markup.reasoning_parser, enable_auto_tools=True)

    def start(self, tools, **fields):
        functions = [{"type": "function", "function": {"name": name, "parameters": tools[name]}} for name in tools]
        request = ChatCompletionRequest(messages=[{"role": "user", "content": "Go"}], tools=functions, **fields)
        parser = self._class(self.tokenizer, request.tools, chat_template_kwargs={"enable_thinking": True})
        parser.set_prompt_token_ids(self._prompt)
        return parser, request

    def whole(self, tools, output):
        parser, request = self.start(tools)
        reasoning, content, calls = parser.parse(output, request, True, self.tokenizer.encode(output))
        return Reply(reasoning or "", content or "", [(call.name, call.arguments) for call in calls or ()])

    def deltas(self, tools, chunks):
        parser, request = self.start(tools)
        for number, ids in enumerate(chunks, 1):
            yield parser.parse_delta(
                self.tokenizer.decode(ids), ids, request, self._prompt, finished=number == len(chunks)
            )

    def streamed(self, tools, chunks):
        deltas, calls = list(filter(None, self.deltas(tools, chunks))), {}
        for call in (call for delta in deltas for call in delta.tool_calls if call.function):
            name, arguments = calls.get(call.index, ("", ""))
            calls[call.index] = name + (call.function.name or ""), arguments + (call.function.arguments or "")
        reasoning, content = (
            "".join(getattr(delta, part) or "" for delta in deltas) for part in ("reasoning", "content")
        )
        return Reply(reasoning, content, list(calls.values()))
