"""The HTML report for a feature selection."""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from sklearn.base import clone

from fx.core.source import Source
from fx.formatting import format_list, pluralize
from fx.model import Model
from fx.preprocessing.column_selection import mark_encoded_columns
from fx.reports.audit import build_audit, describe_exclusions, get_forced_columns
from fx.reports.estimates import INTERVAL_NOTE, MARGIN
from fx.reports.folds import RowGroups
from fx.reports.leakage import get_column_warnings
from fx.reports.scoring import Task
from fx.reports.width_curve import WidthCurve
from fx.runtime.suppression import suppress_warnings
from fx.viz import plot
from fx.viz.report import Panel, Section, plot_gain_bars, plot_score_curves, render_report

MAX_ROWS = 20_000
"""Larger datasets are randomly subsampled to this size."""

_PLOT_LIMIT, _MAX_AUDIT_ROWS = 30, 50  # columns; audit.csv lists all of them
_WIDTHS = (1, 2, 3, 4, 5, 7, 10, 15, 20, 30, 50, 100)
_MODEL_NAMES = {"linear": "a linear model", "boosted": "boosted trees"}


@dataclass
class SelectionReport:
    """`model` is a `TablePreparation` and a `ChainSelector`, fitted on `source`.

    Rows that share the identifier `group` share a fold. The user declared `id_columns` identifiers.
    """

    source: Source
    model: Model
    group: str | None = None
    id_columns: Collection[str] = ()

    def __post_init__(self) -> None:
        self.schema, self.selector = self.source.schema, self.model[-1]
        self.preparation = copy.deepcopy(self.model[0])
        self.preparation.set_required_columns(None)
        self.rows = self.source.sample_rows(MAX_ROWS, seed=0)
        self.task = Task.from_batch(self.rows, self.schema.target.kind)
        self.groups = RowGroups.from_batch(self.rows, self.schema, self.group)
        self.messages = get_column_warnings(self.rows, self.task, self.preparation, self.selector)
        self.reasons = self.selector.reasons_
        self.selection = [name for name in self.selector.ranking_ if self.reasons["kept"][name]]
        exclusions = describe_exclusions(
            self.rows, mark_encoded_columns(self.source).schema, self.id_columns, self.groups.column
        )
        self.audit = build_audit(self.schema, self.selector, exclusions, self.messages)

    def format_warnings(self) -> list[str]:
        messages = self.messages.items()
        return [f"{name}: {message}." for name, message in messages if name in self.selection]

    def format_summary(self) -> str:
        """Return the kept columns, and counts that add up to the columns besides the target."""
        target, outcomes = self.schema.target.name, self.audit["outcome"]
        counts = {outcome: (outcomes == outcome).sum() for outcome in ("dropped", "set aside")}
        column_count = len(self.selection) + sum(counts.values())
        if not self.selection:
            message = f"None of the {pluralize(counts['dropped'], 'column')} tested is "
            message += f"significantly informative about {target} in {len(self.rows):,} rows."
            return message + f" Set aside {counts['set aside']:,} more." * bool(counts["set aside"])
        forced_names = get_forced_columns(self.selector)
        ranking = [name for name in self.selection if name not in forced_names]
        groups = {"best first": ranking, "required by --keep": forced_names}
        details = "; ".join(f"{k}: {format_list(names)}" for k, names in groups.items() if names)
        others = " and ".join(f"{outcome} {count:,}" for outcome, count in counts.items() if count)
        return (
            f"Kept {len(self.selection):,} of {pluralize(column_count, 'column')} to predict "
            f"{target}, {details}." + f" {others.capitalize()}." * bool(others)
        )

    @cached_property
    def ranking(self) -> list[str]:
        """The columns of which `--n-features k` keeps the first k."""
        if (self.reasons["kept"] | self.reasons["reason"].isin(["constant", "duplicate"])).all():
            return self.selection
        max_width = max(_WIDTHS[-1], len(self.selection))
        selector = clone(self.selector).set_params(n_features=max_width)
        with suppress_warnings():  # that too few columns are informative
            source = self.preparation.transform_training_source(self.source, selector)
            return selector.fit(source).ranking_

    @cached_property
    def curve(self) -> WidthCurve:
        min_width, max_width = len(get_forced_columns(self.selector)) or 1, len(self.ranking)
        widths = {*_WIDTHS, min(max_width, _WIDTHS[-1])}
        max_width = min(max_width, len(self.reasons) - 1)
        widths = {width for width in widths if min_width <= width <= max_width}
        widths = (widths | {len(self.selection)}) - {0}
        return WidthCurve.cross_validate(
            self.rows, self.schema, self.selector, sorted(widths), self.task, self.groups
        )

    def format_width_summary(self) -> str:
        """Return the fewest columns within `MARGIN` of all columns, or that there are none."""
        curve, all_text = self.curve, f"all {pluralize(len(self.reasons), 'usable column')}"
        if not curve.beats_chance:
            return (
                f"Nothing beats chance: neither a selection nor {all_text} score significantly "
                f"above the constant baseline, {self.task.baseline:.3f}."
            )
        all_text += f" ({curve.estimate_score(None).mean:.3f})"
        if (width := curve.sufficient_width) is None or width == len(self.reasons):
            return f"No smaller selection scores within {MARGIN} of {all_text}."
        names, difference = self.ranking[:width], curve.estimate_difference(width)
        summary = (
            f"The smallest selection within {MARGIN} of {all_text} and of every other width has "
            f"{pluralize(len(names), 'column')}: {format_list(names, _MAX_AUDIT_ROWS)}. It scores "
            f"{curve.estimate_score(width).mean:.3f}, a paired difference of {difference:+}."
        )
        is_kept = set(names) == set(self.selection)
        return summary if is_kept else f"{summary} To keep those, pass --n-features {len(names)}."

    def render_html(self, command: str) -> str:
        sections = [self._describe_scores()] if self.curve.widths else []
        sections += [self._describe_gains(), self._describe_audit()]
        categories = self.preparation.categories_
        numeric_names = [name for name in self.selection if name not in categories][:_PLOT_LIMIT]
        if len(numeric_names) > 1:
            figure = plot.correlations(self.preparation.impute_frame(self.rows)[numeric_names])
            text = "The top kept numeric columns. Dark cells indicate strong correlation."
            sections.append(Section("Correlations of the kept columns", text, figure))
        text = "This command selects the same columns from a table. Substitute your input file."
        sections.append(Section("Command", text, command=command))
        summary = [self.format_summary(), self._format_scores(), self.format_width_summary()]
        if notes := self.groups.format_notes():
            caveat = "The scores allow for that; the audit's p-values assume independent rows."
            summary.append(" ".join([*notes, caveat]))
        title = f"Columns for predicting {self.schema.target.name}"
        return render_report(title, summary, sections, self.format_warnings())

    def _format_scores(self) -> str:
        curve, width = self.curve, len(self.selection)
        text = (
            f"All usable columns score {curve.estimate_score(None)}, and the constant baseline "
            f"{self.task.baseline:.3f}. {self.task.explanation} Every score is that of "
            f"{_MODEL_NAMES[curve.model]}, the better of two models here, in "
            f"{pluralize(curve.repeat_count, 'run')} of {curve.fold_count}-fold cross-validation "
            f"on {len(self.rows):,} rows. {INTERVAL_NOTE}"
        )
        if not width:
            return text
        columns_text, score = pluralize(width, "column"), curve.estimate_score(width)
        return f"Selecting {columns_text} within each training fold scores {score}. {text}"

    def _describe_scores(self) -> Section:
        curve, width = self.curve, self.curve.sufficient_width if self.curve.beats_chance else None
        baselines = {"all columns": curve.estimate_score(None).mean, "baseline": self.task.baseline}
        highlight = (width, curve.estimate_score(width).mean) if width else None
        panel = Panel("", {"selected columns": curve.get_fold_scores()}, baselines, highlight)
        figure = plot_score_curves([panel], "Columns", self.task.metric.capitalize())
        table = curve.build_table()[["score"]].map("{:.3f}".format).reset_index()
        differences = map(curve.estimate_difference, curve.widths)
        table["difference from all columns"] = [f"{difference:+}" for difference in differences]
        caption = (
            "Each fold selects its own columns. The band spans the folds' scores. Differences are "
            "paired: both sides are scored on the same rows."
        )
        highlights = [curve.widths.index(width)] if width else []
        return Section("Score by column count", caption, figure, table, highlights)

    def _sort_columns(self) -> list[str]:
        """Return the selected columns, then other informative columns, then the remainder."""
        ranking = self.reasons["score"].sort_values(ascending=False, kind="stable").index
        informative_names = ranking[ranking.isin(self.selector.above_chance_)]
        return [*dict.fromkeys([*self.selection, *informative_names, *ranking])]

    def _describe_gains(self) -> Section:
        names = self._sort_columns()[:_PLOT_LIMIT]
        scale = 100 / max(self.selector.target_entropy_, 1e-12)
        pair_gains = self.selector.evidence_["pair_gain"].reindex(names).astype(float) * scale
        label = f"Information gain (% of the entropy of {self.schema.target.name})"
        gains = self.reasons["score"][names] * scale
        figure = plot_gain_bars(gains, pair_gains, self.reasons["kept"][names], label)
        caption = "Bars show each column's individual gain. Kept columns come first, by rank."
        suffix = f" These are the first {len(names)}." * (len(names) < len(self.reasons))
        return Section("Information gain by column", caption + suffix, figure)

    def _describe_audit(self) -> Section:
        table, names = self.audit.set_index("column"), self._sort_columns()
        exclusions = list(table.index[table["outcome"] == "set aside"])
        subset = table.loc[[*names[:_MAX_AUDIT_ROWS], *exclusions[:10]]].reset_index()
        caption = (
            f"These are {len(subset):,} of {len(table) - 1:,} columns; audit.csv lists all. "
            * (len(subset) < len(table) - 1)
            + "The kept columns are highlighted. A p-value is corrected for the "
            f"number of columns and tests, and is significant below {self.selector.significance}."
        )
        indices = np.flatnonzero(subset["outcome"] == "kept").tolist()
        return Section("Audit", caption, None, subset[["column", "outcome", "reason"]], indices)
