"""Console output that never raises, so that a failed print cannot lose a result."""

import os
from contextlib import suppress
from typing import TextIO


def print_line(message: str, stream: TextIO | None) -> None:
    """Print a line, unless the stream is closed or full. Unprintable characters are escaped."""
    if stream is None:
        return
    encoding = stream.encoding or "utf-8"
    try:
        escaped_message = message.encode(encoding, "backslashreplace").decode(encoding)
        print(escaped_message, file=stream, flush=True)
    except (OSError, ValueError):
        # Otherwise Python retries the flush at exit and reports a failure.
        with suppress(OSError, ValueError), open(os.devnull, "wb") as devnull:  # noqa: PTH123
            os.dup2(devnull.fileno(), stream.fileno())
