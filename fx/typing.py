"""Type aliases that several packages share."""

from collections.abc import Iterable
from typing import Any

from numpy.typing import ArrayLike

type DataLike = ArrayLike | Iterable[object]
"""An array, tensor, data frame or sparse matrix, a `Source`, or an iterable of rows or batches."""

type JsonDict = dict[str, Any]
"""An object that is read from or written to JSON or YAML."""
