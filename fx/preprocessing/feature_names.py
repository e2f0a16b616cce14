"""Feature names that LightGBM and XGBoost accept, and that contain no sentence from the data."""

from collections.abc import Iterable
from unicodedata import east_asian_width

_MAX_LABEL_WORDS, _MAX_LABEL_WIDTH = 3, 30  # A CJK character has the width of half a word.
# LightGBM rejects JSON's special characters, and XGBoost rejects brackets and the less-than sign.
_REPLACEMENTS = str.maketrans(dict(zip('[]{}",:', "()()'__", strict=True)) | {"<": "lt"})


def format_value_label(value: str, fallback: str) -> str:
    """Return `value` for use in a feature name, or `fallback` if it may be a sentence."""
    width = sum(4 if east_asian_width(character) == "W" else 1 for character in value[:100])
    is_short = len(value.split()) <= _MAX_LABEL_WORDS and width <= _MAX_LABEL_WIDTH
    return value if is_short else fallback


def make_safe_names(names: Iterable[str]) -> list[str]:
    """Replace the unsupported characters in `names`, and number the duplicates."""
    safe_names, counts = [], dict[str, int]()
    for name in names:
        if not name.isprintable():
            name = "".join(character if character.isprintable() else " " for character in name)
        base_name = name = name.translate(_REPLACEMENTS) or "_"
        base_key = base_name.replace(" ", "_")  # LightGBM makes this replacement.
        while (key := name.replace(" ", "_")) in counts:
            counts[base_key] += 1
            name = f"{base_name}_{counts[base_key]}"
        counts[key] = 1
        safe_names.append(name)
    return safe_names
