"""Per-column explanations of a feature selection."""

from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from fx.core.batch import Batch
from fx.core.layout import normalize_name
from fx.core.schema import Schema
from fx.formatting import truncate_text
from fx.selection.base import DropReason
from fx.selection.chain import ChainSelector, Evidence
from fx.selection.significance import SignificanceTest

_KEEP_MESSAGES: dict[SignificanceTest, str] = {
    "alone": "Informative about {target} on its own ({p})",
    "pair": "Informative about {target} jointly with {partner} ({p})",
    "later": "Informative about {target} given the best other columns ({p})",
    "weak": "Not significant ({p}), but within the false discovery rate",
}
_DROP_MESSAGES: dict[DropReason, str] = {
    "constant": "Constant: every row has the same value.",
    "identifier": "A row identifier.",
    "chance": "Not significant ({p}) after correcting for the number of columns, {count:,}.",
    "duplicate": "A duplicate of {stand_in}: their correlation is 1 or -1.",
    "correlation": "Redundant with {stand_in}: their correlation is {value:.3f}.",
    "VIF": "Collinear with higher-ranked columns, mainly {stand_in}, at a VIF of {value:.3g}.",
    "rank": "Not among the top {value:.0f}.",
}
_EXCLUSION_MESSAGES = {
    "identifier": "Looks like an identifier: {distinct_count:,} distinct values in {count:,} "
    "nonempty cells, such as {examples}.",
    "index": "The index of the data frame.",
    "row names": "An unnamed first column, with values such as {examples}.",
    "split": "Names of data splits: {examples}.",
    "empty": "Empty in the first rows, which determine the column types.",
    "weights": "The sample weights.",
}
_MIN_P_VALUE = 1e-9


def build_audit(
    schema: Schema,
    selector: ChainSelector,
    exclusions: Mapping[str, tuple[str, str]],
    warnings: Mapping[str, str],
) -> pd.DataFrame:
    """Return the outcome and reason for each input column, in input order.

    `exclusions` is the result of `describe_exclusions`.
    """
    column_results, evidence = selector.get_results(), selector.evidence_.to_dict("index")
    forced_columns, target, records = get_forced_columns(selector), str(schema.target.name), []
    for name in schema.kinds:
        if name == schema.target.name:
            record = {"outcome": "target", "step": "target", "reason": "The column to predict."}
        elif name in exclusions:
            step, reason = exclusions[name]
            record = {"outcome": "set aside", "step": step, "reason": reason}
        elif (result := column_results[name]).reason is None:
            reason = _format_evidence(evidence.get(name), target)
            step = "--keep" if name in forced_columns else "rank"
            reason = "Required by --keep. " * (name in forced_columns) + reason
            record = vars(result) | {"outcome": "kept", "step": step, "reason": reason}
        else:
            p_text = _format_p_value(result.value or 1)
            reason = _DROP_MESSAGES[result.reason].format(
                **vars(result), count=len(column_results), p=p_text
            )
            if result.reason == "rank":
                reason += f" {_format_evidence(evidence.get(name), target)}"
            record = vars(result) | {"outcome": "dropped", "step": result.reason, "reason": reason}
        records.append(record | {"column": name, "note": warnings.get(name)})
    field_names = ["column", "outcome", "step", "score", "stand_in", "reason", "note"]
    return pd.DataFrame(records, columns=field_names)


def describe_exclusions(
    rows: Batch, schema: Schema, id_columns: Collection[str], group: str | None
) -> dict[str, tuple[str, str]]:
    """Map each column that the reader excluded to its cause, and a sentence with the evidence."""
    declared_names, exclusions = set(map(normalize_name, id_columns)), {}
    for name, cause in schema.exclusion_reasons.items():
        if name == group:
            exclusions[name] = "group", "Named by --group: its rows stay in one fold."
        elif normalize_name(name) in declared_names:
            exclusions[name] = cause, "Named by --id."
        else:
            evidence = _format_exclusion(cause, rows.ids[name])
            exclusions[name] = cause, f"{evidence} Use --keep to include it."
    return exclusions


def get_forced_columns(selector: ChainSelector) -> list[str]:
    """Return the columns in `selector.keep` by their table names. They are ranked first."""
    return selector.ranking_[: len(set(selector.keep))]


def _format_exclusion(cause: str, column: np.ndarray) -> str:
    cells = pd.Series(column).dropna()
    values = cells.unique()
    examples = ", ".join(f'"{truncate_text(value)}"' for value in values[:2])
    template = _EXCLUSION_MESSAGES.get(cause, "Its values are {cause}.")
    return template.format(
        cause=cause, examples=examples, count=len(cells), distinct_count=len(values)
    )


def _format_evidence(evidence: Evidence | None, target: str) -> str:
    if evidence is None:  # Only a forced column can be kept without passing a test.
        return f"Not significantly informative about {target}."
    p_text = _format_p_value(evidence["p_value"])
    template = _KEEP_MESSAGES[evidence["how"]]
    message = template.format(target=target, partner=evidence["partner"], p=p_text)
    if evidence["adds"] < 0.0005:  # It adds nothing, or forward selection stopped before it.
        return f"{message}."
    return f"{message}. It explains {evidence['adds']:.1%} more of the target's variance."


def _format_p_value(p_value: float) -> str:
    return f"p < {_MIN_P_VALUE:.0e}" if p_value < _MIN_P_VALUE else f"p = {p_value:.2g}"
