"""The prompt of a chat request that also carries token ids, on a server with no KV connector."""


def _prompt(server, **fields):
    server.chat("From the messages", **fields)
    return server.prompt()


def _prompts(server):
    ids = server.engine.renderer.tokenizer.encode("From the ids")
    return {"without ids": _prompt(server), "with ids": _prompt(server, kv_transfer_params={"prompt_token_ids": ids})}


def observe(recipes):
    return {recipe: _prompts(recipes.server(recipe)) for recipe in ("glm-5.3", "nemotron-3", "gemma-4")}
