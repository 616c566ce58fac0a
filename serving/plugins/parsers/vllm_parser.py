"""The `vllm.parsers` entry point: parses chat, Responses and Messages output in place of vLLM's parsers.

vLLM's own parsers stay underneath. They tell the engine where reasoning ends, and constrain calls that are not forced.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

from vllm import envs
from vllm.entrypoints.generate.base.protocol import DeltaFunctionCall, DeltaMessage, DeltaToolCall, FunctionCall
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.exceptions import VLLMValidationError
from vllm.parser.abstract_parser import DelegatingParser
from vllm.parser.metrics import record_tool_parser_invocation
from vllm.sampling_params import StructuredOutputsParams
from vllm.utils import random_uuid

from serving.plugins.parsers import grammars
from serving.plugins.parsers.families import NEMOTRON, Family, find_family
from serving.plugins.parsers.output import CallDelta, Delta
from serving.plugins.parsers.reasoning_tokens import ReasoningCounter
from serving.plugins.parsers.reply import ReplyParser
from serving.plugins.parsers.request_tools import RequestTools

# Naming the overridden methods makes a release that renames one fail the name check.
OVERRIDDEN = (
    DelegatingParser.adjust_request,
    DelegatingParser.count_reasoning_tokens,
    DelegatingParser.parse,
    DelegatingParser.parse_delta,
    DelegatingParser.set_prompt_token_ids,
)
_PROMPT_TAIL_TOKENS = 32


def select_parser(stock: Any, tool_parser_name: str | None, reasoning_parser_name: str | None) -> Any:
    """Return the parser class for these names. Other pairs of names, and a user's own parsers, keep `stock`."""
    family = find_family(tool_parser_name, reasoning_parser_name)
    parts = filter(None, (stock.tool_parser_cls, stock.reasoning_parser_cls))
    if not family or not stock.tool_parser_cls or any(part.__module__.partition(".")[0] != "vllm" for part in parts):
        return stock
    settings = {"family": family, "parses_reasoning": bool(reasoning_parser_name)}
    return type(FamilyParser.__name__, (FamilyParser, stock), settings)


class FamilyParser(DelegatingParser):
    family: ClassVar[Family]
    parses_reasoning: ClassVar[bool]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._prompt: Sequence[int] = ()
        self._reply: ReplyParser | None = None
        self._counter: ReasoningCounter | None = None
        self._reasoning_for_content: list[str] | None = None
        # Nemotron's option to answer with the reasoning when the reply has nothing else.
        options = kwargs.get("chat_template_kwargs") or {}
        self._needs_content = self.family is NEMOTRON and options.get("force_nonempty_content") is True

    def set_prompt_token_ids(self, prompt_token_ids: Sequence[int]) -> None:
        super().set_prompt_token_ids(prompt_token_ids)
        self._prompt = prompt_token_ids

    def adjust_request(self, request: Any) -> Any:
        tools = RequestTools.of(request)
        if tools.functions:
            request.skip_special_tokens = False
        if not tools.forced:
            return super().adjust_request(request)
        if not tools.functions:
            raise VLLMValidationError("tool_choice names no function that is in tools.", parameter="tool_choice")
        if envs.VLLM_ENFORCE_STRICT_TOOL_CALLING:
            self._force_call(request, tools)
        return request

    def parse(
        self, model_output: str, request: Any, enable_auto_tools: bool = False, model_output_token_ids: Any = ()
    ) -> tuple[str | None, str | None, list[Any]]:
        self._reply = self._counter = None
        delta = self._feed(model_output, request, last=True)
        record_tool_parser_invocation(is_tool_called=bool(delta.calls), is_streaming=False, request=request)
        calls = [FunctionCall(name=call.name, arguments="".join(call.arguments)) for call in delta.calls]
        return "".join(delta.reasoning) or None, "".join(delta.content) or None, calls

    def parse_delta(
        self,
        delta_text: str,
        delta_token_ids: list[int],
        request: Any,
        prompt_token_ids: list[int] | None = None,
        *,
        finished: bool,
    ) -> Any:
        if self._reply is None and prompt_token_ids is not None:
            self.set_prompt_token_ids(prompt_token_ids)
        delta = self._feed(delta_text, request, last=finished)
        record_tool_parser_invocation(is_tool_called=bool(delta.calls), is_streaming=True, request=request)
        fields = {
            "reasoning": request.include_reasoning and "".join(delta.reasoning),
            "content": "".join(delta.content),
            "tool_calls": list(map(_call_delta, delta.calls)),
        }
        fields = {name: value for name, value in fields.items() if value}
        return DeltaMessage(**fields) if fields else None

    def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int:
        if not (self.parses_reasoning and (thinking := self.family.thinking)):
            return 0
        if self._counter is None:
            ids = map(self.reasoning_parser.vocab.get, (*thinking.tags, self.family.reader.triggers[0]))
            self._counter = ReasoningCounter(*ids, inside=self._starts_in_reasoning())
        by_call = bool(self._reply and self._reply.call_ended_reasoning)
        return self._counter.count(token_ids, reopens=thinking.opened_by_model, call_ended_reasoning=by_call)

    def _feed(self, text: str, request: Any, *, last: bool) -> Delta:
        if self._reply is None:
            self._reply = ReplyParser(
                self.family if self.parses_reasoning else self.family.without_thinking(),
                RequestTools.of(request).parameters,
                in_reasoning=self._starts_in_reasoning(),
                max_calls=1 if getattr(request, "parallel_tool_calls", None) is False else None,
            )
            self._reasoning_for_content = [] if self._needs_content else None
        delta = self._reply.feed(text, last=last)
        if self._reasoning_for_content is not None:
            self._reasoning_for_content += delta.reasoning
            if last and not (self._reply.output.has_text or self._reply.output.call_count):
                delta.content = self._reasoning_for_content
        return delta

    def _starts_in_reasoning(self) -> bool:
        if not (self.parses_reasoning and (thinking := self.family.thinking)):
            return False
        tail = self.model_tokenizer.decode(list(self._prompt[-_PROMPT_TAIL_TOKENS:]), skip_special_tokens=False)
        if tail.endswith(thinking.openers):
            return True
        if thinking.opened_by_model or tail.rstrip().endswith(thinking.closers):
            return False
        return not self.is_reasoning_end(list(self._prompt))

    def _force_call(self, request: Any, tools: RequestTools) -> None:
        # The engine applies a grammar once reasoning has ended, which is never if the model does not open it.
        thinking = self.family.thinking
        may_think = bool(thinking and thinking.opened_by_model and not self._starts_in_reasoning())
        calls = [self._call_format(name, function) for name, function in tools.functions.items()]
        parallel = not tools.named and request.parallel_tool_calls is not False
        tag = grammars.structural_tag(self.family, calls, parallel=parallel, may_think=may_think)
        request.structured_outputs = StructuredOutputsParams(structural_tag=tag)
        setattr(request, "text" if isinstance(request, ResponsesRequest) else "response_format", None)
        request._grammar_from_parser = may_think

    def _call_format(self, name: str, function: dict[str, Any]) -> grammars.Format:
        wanted = function.get("format")
        try:
            if wanted:
                return grammars.custom_call_format(self.family, name, wanted.syntax, wanted.definition)
            return grammars.call_format(self.family, name, function.get("parameters"))
        except (RuntimeError, ValueError) as error:
            if function.get("strict") is False:
                return grammars.call_format(self.family, name, {"additionalProperties": True})
            reason = str(error).strip().rpartition(": ")[2]
            message = f"The parameters of {name} cannot be enforced ({reason}). Set strict to false to leave them free."
            if wanted:
                message = f"The grammar of {name} cannot be enforced ({reason})."
            raise VLLMValidationError(message, parameter="tools") from error


def _call_delta(call: CallDelta) -> Any:
    arguments = "".join(call.arguments)
    if call.name is None:
        return DeltaToolCall(index=call.index, function=DeltaFunctionCall(arguments=arguments))
    function = DeltaFunctionCall(name=call.name, arguments=arguments)
    return DeltaToolCall(index=call.index, id=f"chatcmpl-tool-{random_uuid()}", type="function", function=function)
