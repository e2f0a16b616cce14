"""The findings that a map's page offers for review."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fx.runtime.parallel import get_worker_count, parallel_map
from fx.typing import JsonDict
from fx.viz.image_utils import encode_jpeg_url


@dataclass(frozen=True)
class Finding:
    """Rows that need one decision each, such as a group of duplicates.

    Attributes:
        kind: The value of the column `finding` in the saved decisions.
        summary: The evidence, in one line.
        rows: The row indices.
        group: The number of a group of duplicates.
        likely_label: The label to propose.
        neighbors: The indices of the rows to show beside them.
    """

    kind: str
    title: str
    summary: str
    rows: list[int]
    group: int | None = None
    likely_label: str | None = None
    neighbors: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Review:
    """The `findings`, with the names of the page's columns that their review uses.

    Attributes:
        card_columns: The columns that are shown for each row.
        id_columns: The columns that identify a row in the saved decisions.
        label_column: The column of labels, if rows can be relabeled as one of `classes`.
        previews: Large images, by row index.
    """

    findings: Sequence[Finding]
    card_columns: Sequence[str] = ()
    id_columns: Sequence[str] = ()
    label_column: str | None = None
    classes: Sequence[str] = ()
    previews: Mapping[int, np.ndarray] = field(default_factory=dict)

    def to_json(self) -> JsonDict:
        images = self.previews.values()
        urls = parallel_map(encode_jpeg_url, images, worker_count=get_worker_count())
        findings = [dict(vars(finding)) for finding in self.findings]
        for finding in findings:
            finding["likelyLabel"] = finding.pop("likely_label")
        return {
            "findings": findings,
            "cardColumns": list(self.card_columns),
            "idColumns": list(self.id_columns),
            "labelColumn": self.label_column,
            "classes": list(self.classes),
            "previews": dict(zip(self.previews, urls, strict=True)),
        }
