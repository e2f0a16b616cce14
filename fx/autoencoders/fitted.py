"""Inference with a trained autoencoder: encoding, decoding, errors and sampling."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from fx.autoencoders.losses import compute_elbo
from fx.autoencoders.networks import Network
from fx.core.batch import Batch
from fx.core.layout import Layout
from fx.core.matrix_extractor import MatrixExtractor, offload_to_gpu
from fx.core.parameters import draw_seed
from fx.core.schema import Schema
from fx.core.state import Fitted
from fx.exceptions import FxError
from fx.runtime.arrays import get_compute_dtype, match_input_type, to_tensor
from fx.runtime.devices import use_full_precision
from fx.runtime.memory import apply_in_chunks
from fx.typing import DataLike, JsonDict


class FittedAutoencoder(MatrixExtractor):
    """Inference methods. Subclasses train `_network` and implement `_get_max_width`."""

    _network: Network
    _data_range = Fitted[float | None]()
    _history = Fitted[list[dict[str, float]]]()

    validation_error_ = Fitted[float | None]("The validation error of the best weights.")
    pca_validation_error_ = Fitted[float]("The validation error of PCA.")
    best_epoch_ = Fitted[int | None]("The epoch whose weights were kept; 0 is the start.")
    recipe_ = Fitted[JsonDict]("The parameters, with all automatic values resolved.")

    @property
    def history_(self) -> pd.DataFrame:
        """The epoch, the errors and, if it differs from the error, the loss at each validation."""
        return pd.DataFrame(self._history)

    @property
    def encoder_(self) -> nn.Module:
        """The trained encoder. In built-in networks it is a residual added to PCA."""
        return self._get_network().encoder

    @property
    def decoder_(self) -> nn.Module:
        """The trained decoder. In built-in networks it is a residual added to PCA."""
        return self._get_network().decoder

    @property
    def schema_(self) -> Schema:
        """The input schema of the fitted model."""
        return replace(super().schema_, data_range=self._data_range)

    @property
    def takes_pixels_(self) -> bool:
        """Whether the model treats uint8 as 0 to 255, and floats, including outputs, as 0 to 1."""
        pixels = self._get_network().pixels
        return pixels is not None and pixels.is_convertible

    @property
    def device_(self) -> torch.device:
        """The device of the network, which is the only part that a custom Trainer moves."""
        return self._network.axes.device if self._modules else super().device_

    def forward(self, x: Tensor) -> Tensor:
        self._layout.align_columns(Batch(x), type(self).__name__)
        return self._encode_rows(x, self._network.encode)

    def decode(self, codes: Tensor) -> Tensor:
        """Apply `inverse_transform` to a tensor, with gradients."""
        shape, network = self._shape, self._network
        rows = network.denormalize(network.decode(codes.to(network.axes.dtype)))
        if network.pixels:
            rows = rows.clamp(0, network.pixels.data_range) / network.pixels.float_unit
        return rows.to(get_compute_dtype(codes.dtype)).unflatten(1, shape)

    @offload_to_gpu
    def transform(self, X: DataLike) -> Any:
        """Return the codes of `X`: a tensor on the same device for a tensor, else a NumPy array."""
        return super().transform(X)

    @offload_to_gpu
    def inverse_transform(self, X: DataLike) -> Any:
        """Reconstruct rows from the codes `X`, in the input shape. Pixels are in 0 to 1."""
        layout = Layout((len(self.get_feature_names_out()),))
        return self._transform_batches(partial(self._map_chunks, self.decode), X, layout)

    @offload_to_gpu
    def reconstruction_error(
        self, X: DataLike, *, baseline: bool = False, clean: DataLike | None = None
    ) -> Any:
        """Return each row's squared error, summed over columns; with `baseline`, that of PCA.

        Pixels are in 0 to 1, and both reconstructions are clamped to that range. Standardized
        columns are in standard deviations. If `clean` is given, the error is measured against those
        rows.
        """
        network = self._get_network()
        reconstruct = network.compute_pca_output if baseline else network
        if clean is None:
            return self._map_rows(lambda rows: network.compute_errors(rows, reconstruct(rows)), X)
        output = torch.as_tensor(self._map_rows(reconstruct, X))
        return match_input_type(self._compute_errors(clean, output).sum(dim=1), X)

    @offload_to_gpu
    def column_errors(self, X: DataLike, codes: DataLike | None = None) -> Any:
        """Return each column's contribution to `reconstruction_error`, shape (rows, columns).

        If `codes` is given, `X` is compared with their reconstruction.
        """
        network = self._get_network()
        if codes is None:
            return self._map_rows(lambda x: (network(x) - x).square() * network.error_unit, X)
        decode = partial(self._map_chunks, lambda z: network.decode(z.to(network.axes.dtype)))
        output = self._transform_batches(decode, codes, Layout((len(network.axes),)))
        return match_input_type(self._compute_errors(X, torch.as_tensor(output)), X)

    def pca_features(self, X: DataLike) -> Any:
        """Return the features of the baseline PCA, fitted on the same training rows."""
        return self._map_rows(self._get_network().compute_pca_codes, X)

    def sample(self, n: int = 1, *, random_state: int | None = None) -> np.ndarray:
        """Return the decoder's mean for `n` codes drawn from a variational model's prior."""
        self._require_variational("sample")
        generator = torch.Generator().manual_seed(draw_seed(random_state))
        codes = torch.randn(n, len(self._network.axes), generator=generator, device="cpu")
        return self.inverse_transform(codes.numpy())

    def elbo(self, X: DataLike, *, random_state: int | None = 0) -> Any:
        """Return each row's evidence lower bound in nats, from one sample. Higher is better."""
        self._require_variational("elbo")
        seed = draw_seed(random_state)

        def compute_batch_elbo(rows: Tensor) -> Tensor:
            batch_seed = hash((seed, float(rows.sum()))) % 2**63  # Batches run in any order.
            generator = torch.Generator(rows.device).manual_seed(batch_seed)
            return compute_elbo(self._network, rows, generator)

        return self._map_rows(compute_batch_elbo, X)

    def generate_sample_rows(self, row_count: int, generator: torch.Generator) -> Tensor:
        codes = torch.randn(row_count, len(self._network.axes), generator=generator)
        return self.decode(codes.double())

    def _get_network(self) -> Network:
        self.require_fitted()
        return self._network

    def _require_variational(self, method_name: str) -> None:
        if not self._get_network().variant.variational:
            raise FxError(f"{method_name} needs a model that was trained with variational=True")

    def _get_max_width(self) -> int:
        """Return the approximate size of the largest activation of one row."""
        raise NotImplementedError

    def _transform_batches(self, *args: Any, **kwargs: Any) -> Any:
        """Disable dropout and batch statistics, even inside a larger model in training mode."""
        network = self._get_network()
        layers = [m for m in network.modules() if m.training] if network.training else []
        for layer in layers:
            layer.training = False
        try:
            return super()._transform_batches(*args, **kwargs)
        finally:
            for layer in layers:
                layer.training = True

    def _map_rows(self, function: Callable[[Tensor], Tensor], X: DataLike) -> Any:
        """Apply `function` to the normalized rows of `X`."""

        def map_batch(x: Tensor) -> Tensor:
            rows = self._network.normalize(self._network.check_range(x))
            return self._map_chunks(function, rows)

        return self._transform_batches(map_batch, X)

    def _compute_errors(self, X: DataLike, output: Tensor) -> Tensor:
        rows = to_tensor(self._map_rows(lambda rows: rows, X))
        if len(rows) != len(output):
            raise FxError(f"got {len(output):,} reconstructions for {len(rows):,} target rows")
        with use_full_precision(rows.device):
            return (output.to(rows) - rows).square() * self._network.error_unit.to(rows.device)

    def _compute_features(self, x: Tensor) -> Tensor:
        return self._encode_rows(x, partial(self._map_chunks, self._network.encode))

    def _encode_rows(self, x: Tensor, encode: Callable[[Tensor], Tensor]) -> Tensor:
        x = self._network.check_range(x)
        codes = encode(self._network.normalize(x))
        return codes.double() if x.dtype == torch.float64 else codes

    def _map_chunks(self, function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        return apply_in_chunks(function, self._get_max_width(), rows)

    def _get_output_names(self, input_features: object) -> list[str]:
        return [f"code{index}" for index in range(len(self._network.axes))]

    def _should_use_gpu(self, row_count: int, column_count: int) -> bool:
        output_size = self._layout.n_features if self._modules else 0  # the cost of decoding
        return row_count * max(column_count, output_size) >= 1 << 20
