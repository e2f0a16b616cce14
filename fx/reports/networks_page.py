"""The text and the HTML page of `NetworkScores`."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fx.formatting import pluralize
from fx.io.items import MODALITY_NOUNS
from fx.reports.estimates import INTERVAL_NOTE, MARGIN
from fx.reports.networks import FOLD_COUNT, NetworkScores
from fx.viz.report import Section, render_report
from fx.viz.style import DARK_GRAY, GRAY, PALETTE, apply_style

_MAX_LABEL_LENGTH = 45
_MIN_SPEEDUP = 1.5  # A smaller difference in speed is not worth a note.


@dataclass(frozen=True)
class NetworksPage:
    scores: NetworkScores

    @property
    def _best_name(self) -> str | None:
        choice = self.scores.choice
        return choice.key if choice.gain.is_positive else None

    def format_summary(self) -> list[str]:
        """Return the recommendation in one sentence, followed by explanatory paragraphs."""
        scores, task, choice = self.scores, self.scores.table.task, self.scores.choice
        result = f"scores {choice.score}, against {task.baseline:.3f} for the constant baseline"
        if (name := self._best_name) is None:
            paragraphs = [f"Nothing beats chance: the best network {result}."]
        else:
            speed = f"{_format_speed(scores.speeds[name])} {scores.modality} a second"
            paragraphs = [f"Use {name}: it {result}, and embeds {speed}."]
            paragraphs += self._format_alternatives(name)
        if len(scores.speeds) > 1:
            paragraphs.append(
                f"The choice is the fastest of {len(scores.speeds)} networks within {MARGIN} of "
                "the best score. Its score above allows for that choice; the table's does not."
            )
        notes = scores.table.groups.format_notes()
        return [*paragraphs, *notes, f"{task.explanation} {INTERVAL_NOTE}"]

    def _format_alternatives(self, best_name: str) -> list[str]:
        """Name each faster network whose lower score may be due to the sample."""
        table, speeds, sentences = self.scores.table, self.scores.speeds, []
        for name, speed in speeds.items():
            loss, speedup = table.estimate_difference(best_name, name), speed / speeds[best_name]
            if speedup >= _MIN_SPEEDUP and not loss.is_positive:
                sentences.append(
                    f"{name} is {speedup:.1f} times as fast, and this sample does not show that "
                    f"it is worse: it loses {loss}."
                )
        return sentences

    def format_table(self) -> pd.DataFrame:
        scores, table, rows = self.scores, self.scores.table, []
        for name, speed in scores.speeds.items():
            difference = table.estimate_difference(name, scores.choice.key)
            rows.append(
                {
                    "weights": name,
                    "features": scores.feature_counts[name],
                    "score": f"{table.estimate_score(name)}",
                    "difference": "" if name == scores.choice.key else f"{difference:+}",
                    f"{scores.modality} a second": _format_speed(speed),
                    f"time for {scores.item_count:,}": _format_duration(scores.item_count / speed),
                }
            )
        return pd.DataFrame(rows)

    def render_html(self, title: str, command: str | None) -> str:
        scores, groups, best_name = self.scores, self.scores.table.groups, self._best_name
        chart_caption = (
            "Higher is better in both charts. Speed was measured once on this machine. It "
            "includes decoding, but not loading the network."
        )
        table_caption = (
            f"Each score is the {scores.table.task.score_name} on the network's features, in the "
            f"same {min(FOLD_COUNT, groups.count)} folds of "
            f"{pluralize(len(groups.codes), MODALITY_NOUNS[scores.modality])}. A difference is "
            f"from {scores.choice.key} on the same rows, so its interval is the one to judge by."
        )
        highlights = [index for index, name in enumerate(scores.speeds) if name == best_name]
        sections = [
            Section("Score and speed", chart_caption, _plot_networks(scores, best_name)),
            Section("All results", table_caption, None, self.format_table(), highlights),
        ]
        if command is not None:
            caption = "This command embeds all of your data with the recommended network."
            sections.append(Section("Command", caption, command=command))
        return render_report(title, self.format_summary(), sections, [])


def _format_speed(items_per_second: float) -> str:
    return f"{items_per_second:,.0f}" if items_per_second >= 10 else f"{items_per_second:.2g}"


def _format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


@apply_style
def _plot_networks(scores: NetworkScores, best_name: str | None) -> Figure:
    """Plot each network's score with its interval, beside its speed."""
    frame, task = scores.to_frame(), scores.table.task
    figure, y = Figure((9, 1.2 + 0.4 * len(frame)), dpi=110), np.arange(len(frame))
    score_ax, speed_ax = figure.subplots(1, 2, sharey=True)
    is_best = frame["weights"] == best_name
    score_ax.errorbar(frame["score"], y, xerr=frame["score radius"], fmt="none", color=DARK_GRAY)
    score_ax.scatter(frame["score"], y, c=np.where(is_best, PALETTE[0], DARK_GRAY), zorder=3)
    score_ax.axvline(task.baseline, color=DARK_GRAY, linestyle=":")
    score_ax.set(xlabel=f"{task.metric.capitalize()}; dotted: baseline", ylim=(len(y) - 0.5, -0.5))
    labels = [
        name if len(name) <= _MAX_LABEL_LENGTH else f"…{name[1 - _MAX_LABEL_LENGTH :]}"
        for name in frame["weights"]
    ]
    score_ax.set_yticks(y, labels)
    speeds = frame["items per second"]
    bars = speed_ax.barh(y, speeds, 0.6, color=np.where(is_best, PALETTE[0], GRAY))
    speed_ax.bar_label(bars, [*map(_format_speed, speeds)], padding=4)
    speed_ax.set(xlabel=f"{scores.modality.capitalize()} a second", xlim=(0, 1.2 * speeds.max()))
    return figure
