"""Products with a centered, scaled wide matrix, without copying it or forming its covariance."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from fx.core.batch import Batch
from fx.core.source import Source
from fx.exceptions import FxError
from fx.linalg.matmul import multiply_matrices, sum_outer_products
from fx.linalg.moments import MAX_COLUMNS
from fx.runtime.memory import MAX_CACHE_BYTES, get_chunk_size
from fx.runtime.parallel import parallel_map


def load_wide_source(source: Source, n_features: int, solver: str) -> Source:
    """Load a streamed `source` into memory if it has few enough rows for the Gram solver."""
    if solver == "gram":
        return source.materialize(math.inf)
    is_wide = solver == "auto" and n_features > 1024
    return source.materialize(min(8 * n_features**2, MAX_CACHE_BYTES)) if is_wide else source


def compute_weight_roots(batch: Batch, device: torch.device) -> Tensor | None:
    """Return the square roots of the sample weights, shape (rows, 1), or None if unweighted."""
    weights = batch.weights
    return None if weights is None else torch.tensor(weights**0.5, device=device)[:, None]


@dataclass
class WideMatrix:
    """Z = roots · (x − means[codes]) · weights, computed one block of columns at a time.

    The blocks are multiplied in `dtype`, and the results are float64.
    """

    x: Tensor  # (rows, columns)
    means: Tensor  # (classes, columns)
    weights: Tensor  # (columns,)
    codes: Tensor | slice  # each row's class index, or slice(None) for a single class
    roots: Tensor | None = None  # (rows, 1): see `compute_weight_roots`
    dtype: torch.dtype = torch.float64

    def compute_gram(self) -> Tensor:
        """Return Z·Zᵀ, shape (rows, rows)."""
        if (n_rows := len(self.x)) > MAX_COLUMNS:
            raise FxError(f"the Gram matrix is limited to {MAX_COLUMNS:,} rows, not {n_rows:,}")
        products = self._map_blocks(lambda _, block: sum_outer_products(block.T, block.T))
        return reduce(Tensor.add_, products)

    def combine_rows(self, coefs: Tensor) -> Tensor:
        """Return coefs·Z, shape (k, columns), for `coefs` of shape (k, rows)."""
        coefs = coefs.to(self.dtype)
        return torch.cat([*self._map_blocks(lambda _, block: multiply_matrices(coefs, block))], 1)

    def project_vectors(self, vectors: Tensor) -> Tensor:
        """Return vectors·Zᵀ, shape (k, rows), for `vectors` of shape (k, columns)."""
        vectors = vectors.to(self.dtype)
        terms = self._map_blocks(lambda span, block: multiply_matrices(vectors[:, span], block.T))
        return reduce(Tensor.add_, terms)

    def _map_blocks(self, function: Callable[[slice, Tensor], Tensor]) -> Iterator[Tensor]:
        n_rows, n_cols = self.x.shape
        stride = max(get_chunk_size(n_rows, self.means.device, reused=True), min(2 * n_rows, 4096))
        means, weights = self.means.to(self.dtype), self.weights.to(self.dtype)

        def process_block(start: int) -> Tensor:
            columns = slice(start, start + stride)
            block = self.x[:, columns].to(means.device, self.dtype, copy=True)
            block.sub_(means[self.codes, columns]).mul_(weights[columns])
            if self.roots is not None:
                block *= self.roots
            return function(columns, block).double()

        is_parallel = self.means.is_cpu and n_cols > stride and n_rows <= 2048
        return parallel_map(process_block, range(0, n_cols, stride), enabled=is_parallel)
