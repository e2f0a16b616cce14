"""The exception for invalid input."""


class FxError(ValueError):
    """Invalid data, file or argument. The command line prints it as one line, without traceback."""
