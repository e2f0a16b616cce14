"""Class names and their prompts, for zero-shot classification."""

from collections.abc import Iterable, Sequence

from fx.exceptions import FxError

DEFAULT_TEMPLATE = "a photo of {}."


def list_labels(labels: Iterable[str]) -> list[str]:
    """Return `labels` as a list. Raise FxError unless they are at least two distinct names."""
    names = list(labels) if isinstance(labels, Iterable) and not isinstance(labels, str) else []
    if len(names) < 2 or not all(isinstance(name, str) and name.strip() for name in names):
        raise FxError(f"labels should be a list of at least two class names; got {labels!r:.60}")
    names_by_key: dict[str, str] = {}
    for name in map(str, names):
        if (key := _format_name(name).lower()) in names_by_key:  # The tokenizers ignore case.
            raise FxError(f"labels has one class twice: {names_by_key[key]!r} and {name!r}")
        names_by_key[key] = name
    return list(names_by_key.values())


def make_prompts(labels: Sequence[str], template: str) -> list[str]:
    """Return `template` with each label in place of {}. Other braces are ordinary text."""
    if not isinstance(template, str) or "{}" not in template:
        raise FxError(f"template should contain {{}}, as {DEFAULT_TEMPLATE!r}; got {template!r}")
    return [template.replace("{}", _format_name(label)) for label in labels]


def _format_name(label: str) -> str:
    """Separate words by spaces, since directory names often use underscores."""
    return " ".join(label.replace("_", " ").split())
