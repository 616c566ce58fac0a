"""The protocols, with no I/O: routes, refusals, and what is read from requests and replies."""
