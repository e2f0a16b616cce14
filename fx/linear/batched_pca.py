"""Independent PCAs of a batch of matrices."""

import math
from collections.abc import Callable
from itertools import chain
from typing import Any, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fx.core.batch import Batch
from fx.core.layout import Layout
from fx.core.matrix_extractor import MatrixExtractor
from fx.core.parameters import Count, Device
from fx.core.source import Source
from fx.core.state import expose_buffer
from fx.exceptions import FxError
from fx.linalg import eigen
from fx.linalg.matmul import compute_gram
from fx.linalg.moments import MAX_COLUMNS
from fx.runtime.arrays import as_float, as_indexable, get_epsilon, match_input_type, to_tensor
from fx.runtime.devices import use_full_precision
from fx.runtime.memory import get_chunk_size, retry_on_oom
from fx.runtime.parallel import parallel_map
from fx.typing import DataLike


class BatchedPCA(MatrixExtractor):
    """An independent PCA for each matrix in `X`, shape (batch, rows, columns).

    `mask`, shape (batch, rows), marks the valid rows when groups differ in size.
    The other rows may contain any value, including NaN, and their features are 0.

    Args:
        n_components: The number of components to keep for each matrix.
        whiten: Scale each feature to variance 1. Zero-variance components give 0.
        device: Where to fit: auto, cpu or cuda.

    Attributes:
        components_: Unit axes, shape (batch, components, columns).
        mean_: Column means, shape (batch, columns).
        explained_variance_, explained_variance_ratio_: Sample variances and their fractions of the
            total, shape (batch, components).

    Examples:
        >>> import torch
        >>> fx.BatchedPCA(3).fit_transform(torch.randn(100, 50, 8)).shape
        torch.Size([100, 50, 3])
    """

    not_exportable = "it fits only the batch of matrices that it was fitted on"

    _mean: Tensor
    _components: Tensor
    _variance: Tensor
    _variance_ratio: Tensor
    _gain: Tensor  # The whitening factor of each feature.

    def __init__(self, n_components: Count, *, whiten: bool = False, device: Device = "auto"):
        super().__init__()
        self.n_components = n_components
        self.whiten = whiten
        self.device = device

    components_ = expose_buffer("_components", "Unit axes, shape (batch, components, columns).")
    mean_ = expose_buffer("_mean", "Column means, shape (batch, columns).")
    explained_variance_ = expose_buffer("_variance", "Sample variances, shape (batch, components).")
    explained_variance_ratio_ = expose_buffer("_variance_ratio", "Fractions of each total.")

    def fit(
        self, X: DataLike, y: ArrayLike | None = None, *, mask: ArrayLike | None = None
    ) -> Self:
        """Fit one PCA to each matrix in `X`."""
        x, row_mask = _to_matrices(X, mask)
        return self._run_fit(lambda _: self._fit_matrices(x, row_mask), x, None)

    def transform(self, X: DataLike, *, mask: ArrayLike | None = None) -> Any:
        """Project each matrix onto its components. Return shape (batch, rows, components)."""
        self.ensure_ready()
        x, row_mask = self._validate_input(X, mask, self._mean.shape[1])
        with use_full_precision(self.device_), self._translate_oom_error():
            features = torch.cat(self._map_chunks(self._project_rows, x, row_mask))
        if not math.isfinite(features.sum()):  # NaN and infinity propagate to the features.
            _require_finite(x, row_mask)
        return match_input_type(features, X)

    def fit_transform(  # type: ignore[override]
        self, X: DataLike, y: ArrayLike | None = None, *, mask: ArrayLike | None = None
    ) -> Any:
        """Fit the model to `X` and return the features of `X`."""
        return self.fit(X, mask=mask).transform(X, mask=mask)

    def inverse_transform(self, X: DataLike) -> Any:
        """Reconstruct rows from the features `X`. Return shape (batch, rows, columns)."""
        self.ensure_ready()
        features = self._validate_input(X, None, self._variance.shape[1])[0]
        _require_finite(features, None)
        features = as_float(features).to(self.device_)
        scale = torch.where(self._gain > 0, 1 / self._gain, 0.0)
        axes = (self._components * scale[..., None]).to(features.dtype)
        with use_full_precision(self.device_):
            return match_input_type(features @ axes + self._mean[:, None].to(features.dtype), X)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        self.ensure_ready()
        return self._project_rows(x, mask, slice(None))

    def _project_rows(self, x: Tensor, mask: Tensor | None, span: slice) -> Tensor:
        x = as_float(x)
        deviations = x - self._mean[span, None].to(x.dtype)
        if mask is not None:
            deviations = torch.where(mask[..., None], deviations, 0.0)
        return deviations @ (self._components[span] * self._gain[span, :, None]).mT.to(x.dtype)

    def _map_chunks[T](
        self, func: Callable[[Tensor, Tensor | None, slice], T], x: Tensor, mask: Tensor | None
    ) -> list[T]:
        """Call `func(matrices, mask, batch_slice)` on each chunk of `x`, on the model's device."""
        device, is_cpu = self.device_, self.device_.type == "cpu"
        chunk_size = get_chunk_size(x[0].numel(), device, reused=True)

        def run_slice(span: slice) -> T:
            return func(x[span].to(device), None if mask is None else mask[span].to(device), span)

        def run_chunk(start: int) -> list[T]:
            return list(retry_on_oom(run_slice, min(chunk_size, len(x) - start), start))

        starts = range(0, len(x), chunk_size)
        return [*chain(*parallel_map(run_chunk, starts, enabled=is_cpu and len(starts) > 1))]

    def _should_use_gpu(self, n_samples: int, n_features: int) -> bool:
        return n_samples * n_features >= 1 << 24

    def _get_output_names(self, input_features: object) -> list[str]:
        return [f"pca{index}" for index in range(self._variance.shape[1])]

    def _record_input_schema(self, source: Source) -> None:
        self._shape, self._names = [source.head.values.shape[2]], None

    def _validate_input(
        self, X: DataLike, mask: ArrayLike | None, n_cols: int
    ) -> tuple[Tensor, Tensor | None]:
        x, row_mask = _to_matrices(X, mask)
        if (len(x), x.shape[2]) != (len(self._mean), n_cols):
            raise FxError(f"expected shape ({len(self._mean)}, rows, {n_cols}), got {x.shape}")
        return x, row_mask

    def _fit_matrices(self, x: Tensor, mask: Tensor | None) -> None:
        _, n_samples, n_features = x.shape
        max_rank, k = min(n_samples, n_features), self.n_components
        if k > max_rank or max_rank > MAX_COLUMNS:
            raise FxError(
                f"cannot fit n_components={k} to matrices of {n_samples} by {n_features}: "
                f"it must not exceed their smaller side, which is limited to {MAX_COLUMNS:,}"
            )
        counts = torch.full((len(x),), n_samples) if mask is None else mask.sum(dim=1)
        if counts.min() < 2:
            raise FxError(f"matrix {int(counts.argmin())} has fewer than two rows")
        try:
            outputs = self._map_chunks(lambda chunk, mask, _: _fit_chunk(chunk, mask, k), x, mask)
        except FloatingPointError:
            _require_finite(x, mask)
            raise FxError("X holds values too large to square: rescale it") from None
        mean, variance, axes, total_var = (torch.cat(chunk) for chunk in zip(*outputs, strict=True))
        ratio = torch.where(variance > 0, variance / total_var[:, None], 0.0)
        inverse_std = torch.where(variance > 0, variance.rsqrt(), 0.0)
        gain = inverse_std if self.whiten else torch.ones_like(ratio)
        self._set_buffers(mean=mean, components=axes, variance=variance)
        self._set_buffers(variance_ratio=ratio, gain=gain)


def _fit_chunk(x: Tensor, mask: Tensor | None, k: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each matrix's mean, `k` leading eigenvalues and eigenvectors, and total variance."""
    n_samples, n_features = x.shape[1:]
    deviations = x.to(torch.float64, copy=True)
    # Subtracting one row first makes a constant column exactly zero.
    if mask is None:
        counts: Tensor | int = n_samples
        shift = deviations[:, :1].clone()
        offset = deviations.sub_(shift).mean(dim=1, keepdim=True)
        deviations.sub_(offset)
    else:
        counts, padding = mask.sum(dim=1)[:, None, None], ~mask[..., None]
        shift = deviations.take_along_dim(mask.byte().argmax(dim=1)[:, None, None], dim=1)
        offset = deviations.sub_(shift).masked_fill_(padding, 0).sum(dim=1, keepdim=True) / counts
        deviations.sub_(offset).masked_fill_(padding, 0)
    mean = (shift + offset)[:, 0]
    is_tall = n_features <= n_samples
    matrix = compute_gram(deviations if is_tall else deviations.mT) / (counts - 1)
    if is_tall:
        column_var = matrix.diagonal(dim1=1, dim2=2)
    else:
        column_var = (deviations.square().sum(dim=1, keepdim=True) / (counts - 1))[:, 0]
    if not math.isfinite(column_var.sum()):
        raise FloatingPointError("a variance is not finite")
    variance, axes = eigen.solve_eigh(matrix, k)
    if not is_tall:
        is_resolved = variance > eigen.EIGH_RTOL * variance[:, :1]
        axes = eigen.orthonormalize_batch(axes @ deviations, is_resolved)
    noise = eigen.estimate_noise(mean, column_var, get_epsilon(x.dtype))
    needs_svd = eigen.has_unresolved_column(variance, axes, column_var, noise)
    variance, axes = eigen.apply_rank_cutoff(variance, axes, noise)
    if needs_svd.any():
        factor = (deviations / (counts - 1) ** 0.5)[needs_svd]
        variance[needs_svd], axes[needs_svd] = eigen.run_svd_solver(factor, k, noise[needs_svd])
    return mean, variance, eigen.normalize_signs(axes), column_var.sum(dim=1)


def _to_matrices(X: DataLike, mask: ArrayLike | None) -> tuple[Tensor, Tensor | None]:
    x = to_tensor(as_indexable(X))
    if x.ndim != 3 or not x.numel():
        raise FxError(f"X should have shape (batch, rows, columns); got {tuple(x.shape)}")
    if mask is None:
        return x, None
    row_mask = to_tensor(as_indexable(mask)).to(x.device) != 0
    if row_mask.shape != x.shape[:2]:
        raise FxError(f"mask should have shape {tuple(x.shape[:2])}; got {tuple(row_mask.shape)}")
    return x, row_mask


def _require_finite(x: Tensor, mask: Tensor | None) -> None:
    x = x if mask is None else x.masked_fill(~mask[..., None], 0)
    index = int(x.isfinite().flatten(1).all(dim=1).byte().argmin())  # The first invalid matrix.
    Layout((x.shape[2],)).require_finite(Batch(x[index], source_name=f"X, matrix {index}"))
