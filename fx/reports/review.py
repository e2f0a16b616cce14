"""The review of an inspection's duplicates, outliers and suspect labels on a map's page."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from fx.collection import Collection
from fx.formatting import format_label
from fx.reports.maps import get_unused_name
from fx.viz.interactive import Highlight, MapPage, get_thumbnail_size
from fx.viz.review import Finding, Review

_MAX_PREVIEW_SIZE = 448  # pixels
_MAX_GROUP_PREVIEWS = 24  # The page shows no more rows of one finding.


def add_review(
    page: MapPage,
    collection: Collection,
    tables: dict[str, pd.DataFrame],
    neighbors: np.ndarray,
    labels: np.ndarray | None,
) -> None:
    """Add the named `tables` of duplicates, outliers and suspect labels, in that order, to `page`.

    `neighbors` has the indices of each row's voters, and `labels` each row's class.
    """
    duplicates, outliers, suspects = tables.values()
    given_labels = None if labels is None else [*map(_format_class, labels)]
    findings = [
        *_list_duplicates(duplicates),
        *_list_outliers(outliers, neighbors),
        *_list_suspects(suspects, neighbors, given_labels or []),
    ]
    rows = sorted({row for finding in findings for row in finding.rows[:_MAX_GROUP_PREVIEWS]})
    size = get_thumbnail_size(max(1, len(rows)), _MAX_PREVIEW_SIZE)
    images = collection.load_thumbnails(size, rows) if rows else None
    page.review = Review(
        findings,
        card_columns=list(page.columns),
        id_columns=list(collection.identifiers),
        label_column=None if labels is None else next(iter(page.columns)),  # The target is first.
        classes=sorted(set(given_labels or ()) - {""}, key=str.casefold),
        previews={} if images is None else dict(zip(rows, images, strict=True)),
    )
    page.highlights = [
        Highlight(name, table.index.to_numpy(), kind)
        for (name, table), kind in zip(
            tables.items(), ("duplicate", "outlier", "suspect"), strict=True
        )
    ]
    columns = {
        "duplicate_group": duplicates["group"].map("group {}".format),
        "outlier_score": outliers["score"],
        **suspects[["likely_label", "votes_for_likely", "votes_for_given"]],
    }
    all_rows = range(len(collection.rows))
    page.columns = dict(page.columns)
    for name, values in columns.items():
        if len(values):
            page.columns[get_unused_name(name, page.columns)] = values.reindex(all_rows).to_numpy()


def _format_class(label: object) -> str:
    return "" if pd.isna(label) else format_label(label)


def _list_duplicates(table: pd.DataFrame) -> Iterator[Finding]:
    rows, similarities = table.index.to_numpy(), table["similarity"].to_numpy()
    conflicts = {name: table[f"crosses_{name}"].to_numpy() for name in ("labels", "splits")}
    for group, indices in table.groupby("group").indices.items():
        summary = f"{len(indices):,} copies, similarity {similarities[indices].min():g}"
        summary += "".join(f", across {name}" for name in conflicts if conflicts[name][indices[0]])
        yield Finding("duplicate", f"Group {group}", summary, rows[indices].tolist(), int(group))


def _list_outliers(table: pd.DataFrame, neighbors: np.ndarray) -> Iterator[Finding]:
    for row, score in table["score"].items():
        summary = f"far from its neighbors, score {score:.1f}"
        yield Finding("outlier", "Outlier", summary, [row], neighbors=neighbors[row].tolist())


def _list_suspects(
    table: pd.DataFrame, neighbors: np.ndarray, labels: list[str]
) -> Iterator[Finding]:
    columns = table[["likely_label", "votes_for_likely", "votes_for_given"]]
    for row, label, likely_votes, given_votes in columns.itertuples():
        summary = (
            f"likely {label} ({likely_votes:.0%} of votes), not {labels[row]} ({given_votes:.0%})"
        )
        voters = neighbors[row].tolist()
        yield Finding("suspect", "Suspect label", summary, [row], None, label, voters)
