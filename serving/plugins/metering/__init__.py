"""The engine's side of the gateway's protocol: token counts and limits, cache scopes, and the API key.

The patch `request-hooks` calls `hooks.Hooks`. Only that module imports vLLM. It also installs `plugins.apis`.
"""
