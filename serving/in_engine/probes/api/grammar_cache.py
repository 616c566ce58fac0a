"""Whether requests with different cache salts share compiled grammars."""

import inspect
from typing import Any
from unittest import mock

from serving.in_engine.probes import ProbeFinding, combine_cases, probe


@probe("grammar-cache-salt", "Grammar cache timing reveals whether another client has used a schema")
def grammar_cache_salt() -> ProbeFinding:
    import xgrammar
    from vllm.v1.structured_output import StructuredOutputManager
    from vllm.v1.structured_output.backend_types import StructuredOutputOptions
    from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend

    words = ["1", "2", "</s>"]
    tokenizer = mock.Mock(added_tokens_decoder={}, get_vocab=lambda: {word: n for n, word in enumerate(words)})
    del tokenizer.xgrammar_tokenizer_info
    info = xgrammar.TokenizerInfo(words, stop_token_ids=[2])
    with mock.patch.object(xgrammar.TokenizerInfo, "from_huggingface", return_value=info):
        backend = XgrammarBackend(mock.Mock(speculative_config=None), tokenizer, len(words))
    compile_schema, was_cached = xgrammar.GrammarCompiler.compile_json_schema, []

    def record_cache_hit(compiler: Any, *arguments: Any, **options: Any) -> Any:
        before = compiler.get_cache_size_bytes()
        grammar = compile_schema(compiler, *arguments, **options)
        was_cached.append(compiler.get_cache_size_bytes() == before)
        return grammar

    create = StructuredOutputManager._create_grammar
    for salt in "aab":
        request = mock.Mock(cache_salt=salt, sampling_params=None)
        request.structured_output_request.structured_output_key = StructuredOutputOptions.JSON, '{"type": "integer"}'
        available = {"self": mock.Mock(backend=backend), "request": request, "backend": backend}
        with mock.patch.object(xgrammar.GrammarCompiler, "compile_json_schema", record_cache_hit):
            create(*(available[name] for name in inspect.signature(create).parameters))
    problems = {
        "the same salt": None if was_cached[1] else "compiles the schema again",
        "another salt": "hits the first salt's cache" if was_cached[2] else None,
    }
    return combine_cases(problems, "has its own grammars")
