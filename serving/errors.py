"""Expected errors. The CLI prints them without a traceback and exits with their `exit_code`."""


class PatchbayError(Exception):
    """An expected failure. Its message gives the cause and the remedy."""

    exit_code = 1


class UsageError(PatchbayError):
    """The command line, or a file that the user wrote, is wrong."""

    exit_code = 2


class CouldNotTellError(PatchbayError):
    """The result is inconclusive, because something could not be read, reached or computed."""

    exit_code = 3


class DoesNotFitError(PatchbayError):
    """A recipe cannot run on the available GPUs."""


class PatchError(PatchbayError):
    """A patch series is malformed or cannot be applied."""


class EngineError(PatchbayError):
    """An engine could not be installed or started, or it crashed."""
