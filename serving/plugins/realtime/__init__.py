"""OpenAI's realtime protocol for a model that speaks, in place of vllm-omni's.

Each response is a streamed request to the engine's own chat route, so it has that route's voices, tool parser, limits
and token counts.
"""
