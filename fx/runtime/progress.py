"""Progress bars on standard error, shown only after a delay."""

import math
import sys

from tqdm import tqdm

from fx.runtime.distributed import get_rank


class _ProgressBar(tqdm):
    def display(self, *args: object, **kwargs: object) -> None:
        try:
            super().display(*args, **kwargs)
        except OSError:  # Standard error was closed by its reader: continue without the bar.
            self.disable = True


def make_progress_bar(description: str, total: int | None, unit: str = "rows") -> tqdm:
    """Return a progress bar. The environment variable TQDM_DISABLE=1 disables all bars."""
    is_visible = get_rank() == 0 and sys.stderr is not None and not sys.stderr.closed
    is_terminal = is_visible and sys.stderr.isatty()
    return _ProgressBar(
        desc=description,
        total=total,
        unit=f" {unit}",
        delay=2 if is_visible else math.inf,
        leave=False,
        mininterval=0.2 if is_terminal else 5,
    )
