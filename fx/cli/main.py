"""Command dispatch, and one-line reporting of user errors."""

import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module

from fx import __version__
from fx.cli.console import print_line
from fx.cli.startup import configure_process, import_command
from fx.exceptions import FxError
from fx.formatting import format_suggestion
from fx.runtime.optional_dependencies import MissingExtraError

COMMANDS = {
    "train": "train an autoencoder, and log it to TensorBoard",
    "embed": "compute embeddings of images, audio or texts",
    "fit": "fit PCA, LDA, LSA, k-means, SIFT or a feature selector",
    "transform": "apply a saved model to data",
    "update": "refit a saved model with more data or other settings, or merge several",
    "export": "write a saved model as an ONNX file",
    "tsne": "draw a t-SNE map",
    "umap": "draw a UMAP map",
    "similar": "find the nearest neighbors of an image, audio file, text or row",
    "classify": "label images from class names alone",
    "inspect": "find duplicates, outliers and labels that may be wrong",
    "sample": "choose the rows that are worth labeling",
    "drift": "test whether new rows differ from reference rows",
    "select": "select a table's columns, with a reason for each",
    "compare": "compare methods and feature counts on a dataset",
}


def program(*prefix: str) -> int:
    """Run `main` as the process entry point, with `prefix` prepended to the arguments."""
    with configure_process():
        return main([*prefix, *sys.argv[1:]])


def main(arguments: Sequence[str]) -> int:
    """Run a command and return its exit status. Heavy imports wait until the command is known."""
    name, *command_arguments = arguments or ["--help"]
    if name in ("-h", "--help", "--version"):
        table = "".join(f"  {command:<11}{summary}\n" for command, summary in COMMANDS.items())
        usage = f"usage: fx COMMAND ...\n\n{table}\n'fx COMMAND --help' lists a command's options."
        print(f"fx {__version__}" if name == "--version" else usage)
        return 0
    if name not in COMMANDS:
        hint = format_suggestion(name, COMMANDS) or "; see 'fx --help'"
        return _report_error(f"there is no command {name!r}{hint}")
    try:
        from fx.runtime.distributed import join_process_group

        command = import_command(name)
        with warnings.catch_warnings(), _print_log_records(), join_process_group():
            warnings.showwarning = partial(_print_warning_once, set())
            command.main(command_arguments)
    except (FxError, OSError, ArithmeticError, MemoryError, MissingExtraError) as error:
        return _report_error(str(error) or "out of memory")
    except RuntimeError as error:
        if not isinstance(error, import_module("torch").OutOfMemoryError):
            raise
        return _report_error(str(error))
    except KeyboardInterrupt:
        return _report_error("interrupted", 130)
    return 0


class _StdoutHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from fx.cli.common import print_info

        print_info(record.getMessage())


@contextmanager
def _print_log_records() -> Iterator[None]:
    """Print the library's progress messages to stdout on rank 0, and to no other handler."""
    logger, handler = logging.getLogger("fx"), _StdoutHandler()
    saved_level, saved_propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(saved_level)
        logger.propagate = saved_propagate


def _report_error(message: str, status: int = 1) -> int:
    print_line(f"fx: error: {' '.join(message.split())}", sys.stderr)
    return status


def _print_warning_once(seen_messages: set[str], message: Warning | str, *_: object) -> None:
    if str(message) not in seen_messages:
        seen_messages.add(str(message))
        print_line(f"fx: warning: {message}", sys.stderr)
