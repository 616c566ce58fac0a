"""The HTTP APIs, with no I/O: routes, errors, and the parsing of requests and responses."""
