"""Makes the chat, Responses and Messages APIs use each part of a request, or reject it by name.

It works on JSON, in front of vLLM's routes. Only `detection` imports vLLM.
"""
