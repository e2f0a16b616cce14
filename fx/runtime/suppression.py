"""Thread-local suppression of other libraries' warnings and log records.

`warnings.catch_warnings` and `Logger.setLevel` are process-wide, and the former restores the wrong
filters if threads overlap.
"""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from threading import get_ident
from typing import Any


class _ThreadMatcher:
    """A substitute for a warning filter's message regex that matches only in one thread."""

    def __init__(self) -> None:
        self.thread_id: int | None = get_ident()

    def match(self, message: str) -> bool:
        return get_ident() == self.thread_id


@contextmanager
def suppress_warnings(module: str = "") -> Iterator[None]:
    """Ignore warnings that the calling thread raises in the block, from `module` if given."""
    filters: Any = warnings.filters
    matcher = _ThreadMatcher()
    filters.insert(0, warning_filter := ("ignore", matcher, Warning, re.compile(module), 0))
    try:
        yield
    finally:
        matcher.thread_id = None  # Another thread's `catch_warnings` may hold a copy of the list.
        with suppress(ValueError):
            filters.remove(warning_filter)


@contextmanager
def suppress_logs(*loggers: logging.Logger | str, min_level: int) -> Iterator[None]:
    """Drop the calling thread's records from `loggers` whose level is less than `min_level`."""
    target_loggers = [
        logging.getLogger(name) if isinstance(name, str) else name for name in loggers
    ]
    thread_id, prefixes = get_ident(), tuple(target.name for target in target_loggers)

    def should_log(record: logging.LogRecord) -> bool:
        is_exempt = record.thread != thread_id or record.levelno >= min_level
        return is_exempt or not record.name.startswith(prefixes)

    handlers: list[logging.Handler] = [logging.lastResort] if logging.lastResort else []
    logger: logging.Logger | None
    for logger in target_loggers:
        while logger is not None:
            handlers += logger.handlers
            logger = logger.parent
    with ExitStack() as exit_stack:
        for handler in handlers:
            handler.addFilter(should_log)
            exit_stack.callback(handler.removeFilter, should_log)
        yield
