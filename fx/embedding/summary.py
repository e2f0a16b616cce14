"""The outcome of an embedding job."""

from dataclasses import dataclass

from fx.core.schema import Modality
from fx.formatting import format_list, pluralize
from fx.io.archives.archive_set import DAMAGE_PREFIX
from fx.io.items import MODALITY_NOUNS, format_suffix_error


@dataclass
class JobSummary:
    """The four counts that default to 0 are of rows of the previous output."""

    item_count: int
    new_count: int
    reused_count: int
    skip_list: list[tuple[str | int, str]]  # (name, reason), including unsupported suffixes
    skip_heading: str  # what those names are: path or row
    notices: list[str]
    unreadable_count: int = 0  # retained, although their file was skipped in this run
    missing_count: int = 0  # retained, although their item is missing
    dropped_count: int = 0
    replaced_count: int = 0  # rows whose position or identifier now has another item
    text_count: int | None = None  # if the items are the passages of that many texts

    def format_lines(self, modality: Modality, column: str | None, is_pruned: bool) -> list[str]:
        column_suffix = f" in the column {column!r}" if column else ""
        embedded_count = self.new_count + self.reused_count
        items_text = pluralize(self.item_count, MODALITY_NOUNS[modality])
        replaced_line = f"Rows whose {MODALITY_NOUNS[modality]} has changed: {{:,}}, replaced"
        if self.text_count is not None:
            passages_text = pluralize(self.item_count, "passage")
            items_text = f"{passages_text} of {pluralize(self.text_count, 'text')}"
            replaced_line = "Passages that the texts no longer have: {:,}, dropped"
        summary_line = (
            f"Found {items_text}{column_suffix}: "
            f"{embedded_count:,} embedded ({self.new_count:,} now, {self.reused_count:,} before), "
            f"{self.item_count - embedded_count:,} skipped"
        )
        gone_prefix = f"Rows of {'texts' if modality == 'texts' else 'files'} that are gone: {{:,}}"
        missing_line = f"{gone_prefix}, kept; --prune drops them"
        if is_pruned:
            missing_line = (
                "Rows whose whole directory is missing or empty: {:,}, kept in case it is only "
                "unmounted; --prune-folders drops them"
            )
        reasons = [reason for _, reason in self.skip_list]
        suffix_line = f"Other files, skipped since their suffix is not for {modality}: {{:,}}"
        counts = {
            suffix_line: reasons.count(format_suffix_error(modality)),
            "Skipped files that keep their earlier rows: {:,}": self.unreadable_count,
            replaced_line: self.replaced_count,
            f"{gone_prefix}, dropped": self.dropped_count,
            missing_line: self.missing_count,
        }
        lines = [summary_line, *self.notices, *(line.format(n) for line, n in counts.items() if n)]
        damaged_names = [str(n) for n, reason in self.skip_list if reason.startswith(DAMAGE_PREFIX)]
        if damaged_names:
            lines.append(f"Damaged, so items may be missing: {format_list(damaged_names)}")
        return lines
