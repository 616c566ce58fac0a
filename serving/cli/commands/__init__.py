"""One module for each command, with a `register(app)` function.

Import anything heavy inside the command, so that `patchbay --help` is quick and the gateway stays small.
"""
