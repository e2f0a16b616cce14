"""Names for clusters, from their texts, their columns, the user's words or their labels."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import rel_entr
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from fx.collection import Collection
from fx.embedding.base import Embedder
from fx.embedding.image_text.labels import list_labels
from fx.embedding.registry import get_recorded_class, restore_embedder
from fx.exceptions import FxError
from fx.formatting import format_label, truncate_text
from fx.linear.tokenization import make_tokenizer
from fx.linear.vectorization import build_vocabulary
from fx.model import Model

_MAX_SAMPLE_ROWS = 20_000
_TERM_COUNT, _COLUMN_COUNT = 3, 2  # in a name, unless it takes more to distinguish two clusters
_MAX_PARTS = 4
_MIN_FRACTION = 2 / 3  # of a cluster that must have a category or a label to be named for it alone
_MIN_EFFECT = 0.3  # the difference of a column's means, in standard deviations
_MAX_LEVELS = 3  # A numeric column with no more values is a category.
_STOP_WORD_WEIGHT = 0.1
# The tokenizer splits contractions at the apostrophe.
_STOP_WORDS = ENGLISH_STOP_WORDS | {"ll", "ve", "don", "didn", "doesn", "isn", "wasn", "aren"}

type _Statements = Iterator[tuple[int, np.ndarray, str]]
"""A cluster, each row's value of a variable, and what the variable says about the cluster."""


def name_clusters(
    collection: Collection, codes: np.ndarray, word_scores: pd.DataFrame | None = None
) -> list[str]:
    """Return a distinct name for each cluster, where `codes` numbers each row's cluster from 0.

    `word_scores` is a result of `score_words`.
    """
    if word_scores is not None:
        nearest_words = word_scores.groupby(codes).mean().idxmax(axis=1)
        return _make_distinct([[word] for word in nearest_words], 1)
    source, labels, rows = collection.source, collection.rows.labels, _sample_rows(codes)
    if collection.texts is not None:
        descriptions, part_count = _rank_terms(collection.texts[rows], codes[rows]), _TERM_COUNT
    elif source.schema.is_table and not source.schema.provenance.embedder:
        columns, _ = collection.get_all_columns()
        names = source.schema.get_columns("number", "category")
        table = pd.DataFrame({name: columns[name][rows] for name in names if name in columns})
        descriptions, part_count = _rank_columns(table, codes[rows]), _COLUMN_COUNT
    else:
        descriptions, part_count = [[] for _ in range(codes.max() + 1)], 1
    if labels is not None and labels.ndim == 1 and source.get_target_kind(labels) == "classes":
        for code, parts in enumerate(descriptions):
            descriptions[code] = parts or _find_common_labels(labels[codes == code])
    return _make_distinct(descriptions, part_count)


def validate_words(words: Sequence[str]) -> None:
    """Raise FxError unless `score_words` can choose among `words`."""
    try:
        list_labels(words)
    except FxError:
        raise FxError(
            f"--words needs at least two distinct words, separated by spaces; got {[*words]}"
        ) from None


def score_words(collection: Collection, words: Sequence[str]) -> pd.DataFrame:
    """Return each row's probability of each word, by the image-text model that embedded it."""
    schema = collection.source.schema
    if not (schema.provenance.embedder and hasattr(get_recorded_class(schema), "score_labels")):
        raise FxError(
            "--words needs images that were embedded by an image-text model, such as "
            "fx embed --weights laion/CLIP-ViT-B-32-laion2B-s34B-b79K"
        )
    embedders: list[Any] = [step for step in collection.steps if isinstance(step, Embedder)]
    [embedder] = embedders or [restore_embedder(schema, collection.device)]
    return embedder.score_labels(Collection(collection.source, Model.of()).matrix, words)


def _sample_rows(codes: np.ndarray) -> np.ndarray:
    """Return the indices of a random sample of the rows, with at least one of each cluster."""
    sample = np.random.default_rng(0).permutation(len(codes))[:_MAX_SAMPLE_ROWS]
    return np.union1d(sample, np.unique(codes, return_index=True)[1])


def _rank_terms(texts: np.ndarray, codes: np.ndarray) -> list[list[str]]:
    """Return each cluster's terms that are both frequent in it and rare outside it, best first."""
    documents, sizes = ["" if pd.isna(text) else str(text) for text in texts], np.bincount(codes)
    tokenizer = make_tokenizer("auto", (1, 1), None)
    try:
        terms, counts = build_vocabulary(documents, tokenizer, 1, None, None)
    except FxError:  # The texts have no terms.
        return [[] for _ in sizes]
    occurrences = counts.sign()
    totals = occurrences.sum(axis=0)
    # A stop word names a cluster only if it is far more distinctive than any other term.
    weights = np.array([_STOP_WORD_WEIGHT if term in _STOP_WORDS else 1 for term in terms])
    descriptions = []
    for code, size in enumerate(sizes):
        inside = occurrences[codes == code].sum(axis=0) / size
        outside = (totals - size * inside) / max(len(codes) - size, 1)
        scores = weights * np.sqrt(inside) * rel_entr(inside, outside + 1 / len(codes))
        parts: list[str] = []
        for index in np.argsort(-scores, kind="stable")[: 5 * _MAX_PARTS]:
            # Skip variants such as "call" and "calls", and the characters of a Chinese word.
            term = truncate_text(terms[index])
            if scores[index] > 0 and not any(_are_variants(term, part) for part in parts):
                parts.append(term)
        descriptions.append(parts)
    return descriptions


def _are_variants(a: str, b: str) -> bool:
    return a.startswith(b) or b.startswith(a) or (not a.isascii() and (a in b or b in a))


def _rank_columns(table: pd.DataFrame, codes: np.ndarray) -> list[list[str]]:
    """Return each cluster's statements about columns, the most distinctive first."""
    statements: list[list[tuple[float, str]]] = [[] for _ in range(codes.max() + 1)]
    masks = [codes == code for code in range(len(statements))]
    for name, values in table.items():
        is_quantity = values.dtype.kind in "fiu" and values.nunique() > _MAX_LEVELS
        describe_column = _describe_quantity if is_quantity else _describe_category
        for code, x, text in describe_column(truncate_text(name), values, masks):
            if masks[code].all() or not x.std():
                continue
            effect = abs(x[masks[code]].mean() - x[~masks[code]].mean()) / x.std()
            if effect >= _MIN_EFFECT:
                statements[code].append((-effect, text))
    return [[text for _, text in sorted(candidates)] for candidates in statements]


def _describe_quantity(name: str, values: pd.Series, masks: list[np.ndarray]) -> _Statements:
    # Ranks, so that a few extreme values do not describe a cluster. NaN ranks in the middle.
    ranks = ((values.rank() - 0.5) / values.count()).fillna(0.5).to_numpy()
    for code, mask in enumerate(masks):
        yield code, ranks, f"{'high' if ranks[mask].mean() > 0.5 else 'low'} {name}"


def _describe_category(name: str, values: pd.Series, masks: list[np.ndarray]) -> _Statements:
    levels, categories = pd.factorize(values, use_na_sentinel=False)
    for code, mask in enumerate(masks):
        level = np.bincount(levels[mask]).argmax()
        indicators, category = levels == level, categories[level]
        if indicators[mask].mean() >= max(_MIN_FRACTION, indicators.mean()):
            text = f"no {name}" if pd.isna(category) else f"{name}: {_format_value(category)}"
            yield code, indicators, text


def _find_common_labels(labels: np.ndarray) -> list[str]:
    """Return the commonest label, together with the second unless it has a clear majority."""
    fractions = pd.Series(labels).value_counts(normalize=True)
    top_labels = fractions.index[: 1 if fractions.max() >= _MIN_FRACTION else 2]
    return [" / ".join(map(_format_value, top_labels))] if len(top_labels) else []


def _format_value(value: object) -> str:
    return truncate_text(format_label(value))


def _make_distinct(descriptions: Sequence[Sequence[str]], part_count: int) -> list[str]:
    """Join `part_count` parts of each description. Equal names get more parts, or else a number."""
    prefixes = [parts[:part_count] for parts in descriptions]
    for count in range(part_count + 1, _MAX_PARTS + 1):
        set_counts = Counter(map(frozenset, prefixes))  # The order of the parts is no difference.
        for index, prefix in enumerate(prefixes):
            if set_counts[frozenset(prefix)] > 1:
                prefixes[index] = descriptions[index][:count]
    names_by_set = {frozenset(prefix): ", ".join(prefix) for prefix in reversed(prefixes)}
    names = [names_by_set[frozenset(prefix)] for prefix in prefixes]
    name_counts = Counter(name.casefold() for name in names)
    used_names = set(name_counts)
    for index, name in enumerate(names):
        if not name or name_counts[name.casefold()] > 1:
            candidates = (f"{name} ({n})" if name else f"cluster {n}" for n in itertools.count(1))
            names[index] = next(text for text in candidates if text.casefold() not in used_names)
            used_names.add(names[index].casefold())
    return names
