"""The text and the HTML page of a `Comparison`."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from fx.core.schema import TargetKind
from fx.formatting import pluralize
from fx.reports.comparison import ALL_COLUMNS, LOSS_KEY, MIN_VARIANCE, Comparison
from fx.reports.estimates import INTERVAL_NOTE, MARGIN
from fx.reports.scoring import MODELS, Task
from fx.viz.report import Panel, Section, plot_projections, plot_score_curves, render_report


@dataclass(frozen=True)
class ComparisonPage:
    comparison: Comparison

    @property
    def _target(self) -> str:
        return self.comparison.schema.target.name or "the labels"

    def format_summary(self) -> list[str]:
        """Return the recommendation in one sentence, followed by explanatory paragraphs."""
        task, best = self.comparison.task, self.comparison.best_result
        if task is not None:
            paragraphs = (
                self._format_chance(task) if best is None else self._format_best(task, best)
            )
            paragraphs.append(f"{task.explanation} {INTERVAL_NOTE}")
        else:
            assert best is not None
            r2, label = 1 - best[LOSS_KEY], self._format_result(best)
            subject = "It is the smallest candidate that" if r2 >= MIN_VARIANCE else "No candidate"
            paragraphs = [
                f"Use {label}: it keeps {r2:.0%} of the variance of the test rows.",
                f"{subject} keeps {MIN_VARIANCE:.0%}. Pass --target to rank by prediction score.",
            ]
        return paragraphs + self.comparison.groups.format_notes()

    def _format_best(self, task: Task, best: pd.Series) -> list[str]:
        comparison = self.comparison
        choice, candidates = comparison.choice, comparison.candidates
        reference = comparison.choose_result(comparison.mean_scores[:1]).key
        difference = comparison.score_table.estimate_difference(choice.key, reference)
        criterion = f"It has the fewest features within {MARGIN} of the best candidate's"
        paragraphs = [
            f"Use {self._format_result(best)}: it scores {choice.score} at predicting "
            f"{self._target}, against {comparison.mean_scores['score'][0]:.3f} with all columns "
            f"and {task.baseline:.3f} for the constant baseline.",
            f"That score allows for the choice among {pluralize(len(candidates), 'candidate')} and "
            f"{len(MODELS)} models. Before that correction, as in the charts and the table, its "
            f"{choice.key[2]} model scores {best[choice.key[2]]:.3f}, and differs from all columns "
            f"by {difference:+} on the same rows. {criterion} {candidates['score'].max():.3f}.",
        ]
        linear_choice = comparison.choose_result(candidates, ["linear"])
        if linear_choice.key[:2] != choice.key[:2] and linear_choice.gain.is_positive:
            label = self._format_result(comparison.get_result(linear_choice))
            paragraphs.append(f"For a linear model, use {label}: it scores {linear_choice.score}.")
        return paragraphs

    def _format_chance(self, task: Task) -> list[str]:
        comparison = self.comparison
        reference = comparison.choose_result(comparison.mean_scores[:1])
        subject = "Keep all columns. No reduction" if reference.gain.is_positive else "Nothing"
        return [
            f"{subject} beats chance at predicting {self._target}: the best candidate scores "
            f"{comparison.choice.score}, against {comparison.mean_scores['score'][0]:.3f} with all "
            f"columns and {task.baseline:.3f} for the constant baseline.",
            f"That score allows for the choice among "
            f"{pluralize(len(comparison.candidates), 'candidate')} and {len(MODELS)} models. The "
            "charts and the table do not, so some of their scores are high by chance.",
        ]

    def _format_result(self, result: pd.Series) -> str:
        """Name a method with its width, which is the number in its command."""
        is_selector = self.comparison.methods[result["method"]].is_selector
        noun = "column" if is_selector else "feature"
        return f"{result['method']} with {pluralize(int(result['width']), noun)}"

    def render_html(self, title: str, command: str | None) -> str:
        comparison, task = self.comparison, self.comparison.task
        sections = [] if task is None else [self._describe_scores(task)]
        sections += [
            self._describe_losses(),
            self._describe_projections(),
            self._describe_results(),
        ]
        if command is not None:
            caption = (
                "This command fits the recommended method, with the same settings, on your data."
            )
            sections.append(Section("Command", caption, command=command))
        return render_report(title, self.format_summary(), sections, comparison.leakage_warnings)

    def _make_panel(self, column: str, title: str, baselines: dict[str, float]) -> Panel:
        table, best = self.comparison.fold_table, self.comparison.best_result
        results = table[table["method"] != ALL_COLUMNS].set_index("features")
        fold_means = results[column].map(lambda scores: pd.Series(scores).mean())
        curves = {str(name): s for name, s in fold_means.groupby(results["method"], sort=False)}
        if best is None or (column in MODELS and column != self.comparison.choice.key[2]):
            return Panel(title, curves, baselines)
        return Panel(title, curves, baselines, (best["features"], best[column]))

    def _describe_scores(self, task: Task) -> Section:
        panels = []
        for model in MODELS:
            all_score = self.comparison.mean_scores[model][0]
            baselines = {"all columns": all_score, "baseline": task.baseline}
            panels.append(self._make_panel(model, f"{model.capitalize()} model", baselines))
        figure = plot_score_curves(panels, "Features", task.metric.capitalize())
        caption = "Higher is better. Bands span the folds' scores."
        return Section(f"Scores for predicting {self._target}", caption, figure)

    def _describe_losses(self) -> Section:
        panel = self._make_panel(LOSS_KEY, "", {})
        figure = plot_score_curves([panel], "Features", "Fraction of the variance lost")
        caption = "The variance that cannot be reconstructed from the features. Lower is better."
        return Section("Reconstruction loss", caption, figure)

    def _describe_projections(self) -> Section:
        comparison, task = self.comparison, self.comparison.task
        labels = None if task is None else task.labels[comparison.folds[0][1]]
        kind: TargetKind = "quantity" if task and task.is_regression else "classes"
        target = comparison.schema.target.name or "label"
        figure = plot_projections(comparison.projections, labels, target, kind)
        caption = (
            "One fold's test rows, in each method's first two features or two best columns. "
            "Categories and other discrete values are jittered."
        )
        return Section("Projections", caption, figure)

    def _describe_results(self) -> Section:
        comparison, best = self.comparison, self.comparison.best_result
        scores = comparison.mean_scores
        table = scores[["method", "width", "features"]].copy()
        for model in MODELS if comparison.task else ():
            keys = zip(scores["method"], scores["width"], [model] * len(scores), strict=True)
            estimates = map(comparison.score_table.estimate_score, keys)
            table[f"{model} model"] = [f"{estimate}" for estimate in estimates]
        table[LOSS_KEY] = scores[LOSS_KEY].round(3)
        table["seconds to fit"] = scores["seconds"].round(3)
        caption = (
            f"Each candidate was fitted in {len(comparison.folds)} folds of "
            f"{pluralize(len(comparison.rows), 'row')}, and scored on the held-out rows."
        )
        if table["features"].equals(table["width"]):
            table = table.drop(columns="features")
        else:
            caption += (
                " Width is the number in the command. Features are the numbers that come out, of "
                "which a selected column may have several, such as one for each category."
            )
        highlights: list[Any] = [] if best is None else [best.name]
        caption += " The recommendation is highlighted." * len(highlights)
        return Section("All results", caption, None, table, highlights)
