"""Formatting of values in messages."""

import difflib
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(names: Sequence[str], max_count: int = 12) -> str:
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Return a "did you mean" suffix with the candidate closest to `name`, or "" if none is."""
    spellings = {word.casefold(): word for word in candidates}
    matches = difflib.get_close_matches(name.casefold(), spellings, n=1)
    return f"; did you mean {spellings[matches[0]]!r}?" if matches else ""


def format_differing_keys(a: Mapping[str, object], b: Mapping[str, object]) -> str:
    """Return the comma-separated keys whose values differ between `a` and `b`."""
    return ", ".join(name for name in {**a, **b} if a.get(name) != b.get(name))


def format_label(label: object) -> str:
    """Format `label` as a string, without the trailing ".0" of an integral float."""
    return str(label) if isinstance(label, str) else str(label).removesuffix(".0")


def truncate_text(value: object, max_length: int = 30) -> str:
    """Format `value` on one line of at most `max_length` characters."""
    text = " ".join("".join(c if c.isprintable() else " " for c in str(value)).split())
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def format_tensorboard_hint(log_dir: Path) -> str:
    """Return the command that starts TensorBoard, even if fx's environment is not activated."""
    script = Path(sys.executable).with_name("tensorboard")
    program = str(script) if script.exists() and not shutil.which("tensorboard") else "tensorboard"
    return "Watch it with: " + shlex.join([program, "--logdir", str(log_dir)])


def replace_surrogates(text: str) -> str:
    """Replace unpaired surrogates in `text`, such as those of a truncated emoji, with "?"."""
    return text if text.isascii() else text.encode(errors="replace").decode()
