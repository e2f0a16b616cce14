"""The base class of extractors with numeric input: fitting, validation and batching."""

import copy
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import wraps
from itertools import chain
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import ArrayLike
from sklearn.utils import Tags
from torch import Tensor

from fx.core.batch import Batch
from fx.core.extractor import Extractor
from fx.core.layout import Layout
from fx.core.schema import Schema
from fx.core.source import Source, as_source
from fx.core.state import Fitted, restore_on_error
from fx.exceptions import FxError
from fx.linalg.matmul import use_fast_linear
from fx.runtime.arrays import Matrix, concatenate_rows, concatenate_stream, match_input_type
from fx.runtime.devices import CPU, resolve_device, use_cpu_by_default, use_full_precision
from fx.runtime.memory import GPU_CHUNK_NUMEL, retry_on_oom, translate_oom_error
from fx.runtime.parallel import parallel_map
from fx.runtime.transfers import AsyncDownload, prefetch_items, upload_tensor
from fx.typing import DataLike, JsonDict

MIN_GPU_FLOPS = 1 << 33
"""Below this multiplication count, the CPU finishes before the transfer to a GPU would."""

_DEFAULT_ROW_COUNT = 1 << 20  # Assumed for a stream of unknown length.


def offload_to_gpu[R](method: Callable[..., R]) -> Callable[..., R]:
    """Decorate a compute-intensive method so that it may run on a GPU with device="auto".

    The method runs on a copy of the model, so other threads see no device change.
    """

    @wraps(method)
    def call_method(self: "MatrixExtractor", X: DataLike, *args: object, **kwargs: object) -> R:
        if self.borrows_gpu_:
            source = self._make_source(X)
            X = X if source.in_memory_batch is not None else source  # Reuse the started stream.
            if source.row_count != 0 and (device := self._select_device(source)) != self.device_:
                self = copy.deepcopy(self).to(device)
        return method(self, X, *args, **kwargs)

    return call_method


class MatrixExtractor(Extractor):
    """Base class whose subclasses implement `_fit`, `forward` and `_get_output_names`.

    Optional hooks: `_make_source`, `_record_input_schema`, `_validate_batch`, `_compute_features`
    and `_should_use_gpu`.
    """

    _accepts_weights: ClassVar[bool] = False
    _accepts_sparse: ClassVar[bool] = False
    _propagates_nan: ClassVar[bool] = False  # See `_transform_batches`.
    _oom_hint: ClassVar[str] = "use fewer columns or components"

    _shape = Fitted[list[int]]()
    _names = Fitted[list[str] | None]()
    _schema = Fitted[JsonDict](default={})

    def fit(self, X: DataLike, y: ArrayLike | None = None) -> Self:
        """Fit the model to `X` from scratch. On failure, the model is unchanged.

        `X` is an array, tensor or data frame, the result of `fx.read`, or an iterable of batches,
        such as a DataLoader, each either values or `(values, labels)`.
        """
        return self._run_fit(self._fit, X, y)

    def transform(self, X: DataLike) -> Any:
        """Return the features of `X`: a tensor on its device if it is a tensor, else an array."""
        return self._transform_batches(self._compute_features, X, check_output=self._propagates_nan)

    def fit_transform(self, X: DataLike, y: ArrayLike | None = None, **args: Any) -> Any:
        """Fit the model to `X` and return the features of `X`."""
        source = self._make_source(X, y)
        if not source.is_repeatable:
            raise FxError("fit_transform reads X twice, which a generator does not allow")
        return self.fit(source, **args).transform(X)

    @property
    def schema_(self) -> Schema:
        """The input schema of the fitted model."""
        kinds: Any = dict.fromkeys(self._names or (), "number")
        return replace(Schema.from_model_state(self._schema), shape=tuple(self._shape), kinds=kinds)

    @property
    def n_features_in_(self) -> int:
        """The number of input features."""
        return self._layout.n_features

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The input column names, if the model was fitted on a data frame."""
        if self._names is None:
            raise AttributeError("the model was fitted on columns without names")
        return np.array(self._names, dtype=object)

    # Subclass hooks.

    def generate_sample_rows(self, row_count: int, generator: torch.Generator) -> Tensor:
        """Generate `row_count` synthetic float64 rows, on the training data's scale if known."""
        return torch.rand(row_count, *self._shape, generator=generator, dtype=torch.float64)

    def _fit(self, source: Source) -> None:
        raise NotImplementedError

    def _make_source(self, X: DataLike, y: ArrayLike | None = None) -> Source:
        return as_source(X, y)

    def _record_input_schema(self, source: Source) -> None:
        layout = Layout.from_values(source.head.values)
        self._shape, self._names = list(layout.shape), layout.names

    def _validate_batch(
        self, batch: Batch, layout: Layout | None = None, *, check_finite: bool = True
    ) -> Batch:
        """Validate `batch` and move it to the model's device. Sparse values stay in SciPy."""
        layout = layout or self._layout
        batch = layout.to_matrix(batch, type(self).__name__)
        if not sp.issparse(batch.values):
            batch = batch.replace_values(upload_tensor(batch.values, self.device_))
        elif not self._accepts_sparse:
            raise FxError(f"{type(self).__name__} does not take sparse input: use X.toarray()")
        if check_finite:
            layout.require_finite(batch)
        return batch

    def _compute_features(self, x: Matrix) -> Tensor:
        return self.forward(x)

    def _should_use_gpu(self, n_samples: int, n_features: int) -> bool:
        """Return whether device="auto" selects a GPU for data of this size."""
        return n_samples * n_features * min(n_samples, n_features) >= MIN_GPU_FLOPS

    # Fitting.

    def _run_fit(
        self,
        fit: Callable[[Source], object],
        X: DataLike,
        y: ArrayLike | None,
        *,
        reset: bool = True,
        allow_tf32: bool = False,
    ) -> Self:
        """Call `fit` on the selected device. With device="auto", end on the input's device.

        A program therefore behaves the same with and without a GPU.
        """
        self.check_parameters()
        source = self._make_source(X, y)
        class_name = type(self).__name__
        if self.needs_labels and source.head.labels is None:
            raise FxError(f"{class_name} requires y to be passed, but the target y is None")
        if source.head.weights is not None and not self._accepts_weights:
            methods = "PCA, LDA, SEPCOR, correlation merging and VIF"
            raise FxError(f"{class_name} takes no weights: only {methods} do")
        if not reset:
            self._require_same_embedder(source)
        is_auto = self.device == "auto" if reset else self.borrows_gpu_
        input_device = _get_input_device(source)
        if is_auto:
            if source.row_count is None and self._select_fit_device(source) != input_device:
                source = source.materialize(2 * GPU_CHUNK_NUMEL)  # The stream may be small.
            device = self._select_fit_device(source)
        else:
            device = resolve_device(self.device) if reset else self.device_
        # Disable inference mode, whose tensors cannot be used in autograd.
        with restore_on_error(self), torch.inference_mode(False), use_cpu_by_default():
            if reset:
                self._reset_state()
                self._set_buffers(anchor=torch.empty(0, device=device))
                self._schema = source.schema.to_model_state()
                self._record_input_schema(source)
            elif device != self.device_:
                self.to(device)
            try:
                with use_full_precision(device, allow_tf32=allow_tf32), self._translate_oom_error():
                    fit(source)
            finally:
                if is_auto and self.device_ != input_device:
                    self.to(input_device)
            self.borrows_gpu_ = is_auto and self.device_ == CPU
        return self

    def _select_device(self, source: Source) -> torch.device:
        """Resolve device="auto": the GPU that holds `source`, or any GPU if `source` is large."""
        if (input_device := _get_input_device(source)) != CPU:
            return input_device
        values = source.head.values
        row_numel = math.prod(values.shape[1:])
        if sp.issparse(values):
            row_numel = -(-values.nnz // values.shape[0])
        is_large = self._should_use_gpu(source.row_count or _DEFAULT_ROW_COUNT, row_numel)
        return resolve_device("auto") if is_large else CPU

    def _select_fit_device(self, source: Source) -> torch.device:
        return self._select_device(source)

    def _translate_oom_error(self) -> AbstractContextManager[None]:
        return translate_oom_error(type(self).__name__, self._oom_hint)

    # Transforming.

    def _transform_batches(
        self,
        function: Callable[[Matrix], Tensor],
        X: DataLike,
        layout: Layout | None = None,
        *,
        check_output: bool = False,
    ) -> Any:
        """Apply `function` to each batch of `X`, and reject input that is not finite.

        `layout` defaults to the training layout. A linear map propagates NaN to its much narrower
        output, so with `check_output` only the output is checked, and the input is searched only
        to report the error.
        """
        self.ensure_ready()
        self._require_same_embedder(X)
        source, device = self._make_source(X), self.device_
        out_device = X.device if isinstance(X, Tensor) else CPU

        def start_batch(batch: Batch) -> tuple[Batch, Tensor | AsyncDownload]:
            with torch.no_grad():  # Grad mode is thread-local.
                batch = self._validate_batch(batch, layout, check_finite=not check_output)
                with use_fast_linear(device, len(batch)):
                    features = function(batch.values)
            return batch, AsyncDownload(features) if out_device == CPU != device else features

        def finish_batch(batch: Batch, output: Tensor | AsyncDownload) -> Tensor:
            features = output.wait() if isinstance(output, AsyncDownload) else output
            if check_output and not math.isfinite(features.sum()):
                (layout or self._layout).require_finite(batch)
            return features.to(out_device)

        def transform_batch(batch: Batch) -> Tensor:
            return finish_batch(*start_batch(batch))

        def start_gpu_batch(batch: Batch) -> Iterator[tuple[Batch, Tensor | AsyncDownload]]:
            return retry_on_oom(lambda span: start_batch(batch.take_rows(span)), len(batch))

        is_chunked = source.in_memory_batch is not None and len(source.partitions) != 1
        if device == CPU:
            chunks = parallel_map(transform_batch, source, enabled=is_chunked)
        else:
            outputs = prefetch_items(chain.from_iterable(map(start_gpu_batch, source)))
            chunks = (finish_batch(*output) for output in outputs)
        with use_full_precision(device), self._translate_oom_error(), closing(chunks):
            if is_chunked:
                return match_input_type(concatenate_stream(chunks, source.row_count or 0), X)
            if tensors := [*chunks]:
                return match_input_type(concatenate_rows(tensors), X)
            template = source.head if source.in_memory_batch is None else source.in_memory_batch
            return match_input_type(transform_batch(template.take_rows(slice(0))), X)

    @property
    def _layout(self) -> Layout:
        return Layout(tuple(self._shape), self._names)

    def _get_input_names(self, input_features: Collection[str] | None = None) -> list[str]:
        layout = self._layout
        if input_features is None:
            return layout.names or [f"x{index}" for index in range(layout.n_features)]
        if len(input_features) != layout.n_features:
            raise FxError(f"input_features should have length equal to {layout.n_features}")
        if layout.names not in (None, list(input_features)):
            raise FxError("input_features is not equal to feature_names_in_")
        return list(input_features)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self._accepts_sparse
        return tags


def _get_input_device(source: Source) -> torch.device:
    values = source.head.values
    return values.device if isinstance(values, Tensor) else CPU
