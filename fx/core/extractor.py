"""The base class of all extractors: a torch module and a scikit-learn transformer."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from torch import Tensor, nn

from fx.core.parameters import Device, get_validators, hide_annotations, validate_parameter
from fx.core.schema import Schema, find_conflicts
from fx.core.serialization import save_steps
from fx.core.source import Source
from fx.core.state import FittedModule
from fx.exceptions import FxError
from fx.runtime.devices import CPU, resolve_device
from fx.runtime.files import PathLike


class Extractor(TransformerMixin, BaseEstimator, FittedModule):
    """The interface that `Model` requires of its steps.

    A subclass implements `fit`, `transform`, `forward`, `schema_` and `_get_output_names`.
    `MatrixExtractor` provides most of these for matrix input.
    """

    device: Device
    needs_labels: ClassVar[bool] = False
    reads_text: ClassVar[bool] = False
    reads_categories: ClassVar[bool] = False
    """Whether `fit` needs all of a category's values, including those too rare for an indicator."""

    not_exportable: ClassVar[str | None] = None
    """The reason why this class cannot be exported to ONNX, or None."""

    borrows_gpu_ = False
    """Whether a model that device="auto" left on the CPU may offload computation to a GPU."""

    @property
    def imputes_missing_values(self) -> bool:
        """Whether this step imputes NaN itself, so that a `TablePreparation` before it must not."""
        return False

    @property
    def schema_(self) -> Schema:
        """The input schema of the fitted model."""
        raise NotImplementedError

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the output features."""
        self.ensure_ready()
        return np.array(self._get_output_names(input_features), dtype=object)

    def transform_training_source(self, source: Source, next_step: "Extractor") -> Source:
        """Lazily transform this step's training data, on which `next_step` will be fitted."""
        return self.transform_source(source)

    def transform_source(self, source: Source) -> Source:
        """Return a source that lazily transforms each batch of `source`."""
        self._require_same_embedder(source)
        schema = source.schema.derive_output_schema(len(self.get_feature_names_out()))
        return source.map(
            lambda batch: batch.replace_values(self.transform(Source.from_batch(batch))), schema
        )

    def get_export_error(self) -> str | None:
        """Return the reason why this model cannot be exported to ONNX, or None."""
        return self.not_exportable

    def forward_selected_columns(self, x: Tensor) -> Tensor:
        """Run `forward` on input that has only the columns in `schema_` (usually all of them)."""
        return self(x)

    def save(self, path: PathLike) -> None:
        """Write the fitted model to one safetensors file, which `fx.load` reads."""
        save_steps([self], path)

    def move_to_device(self, device: Device) -> Self:
        """Move the model to `device`. "auto" selects the CPU and enables GPU offloading."""
        self.to(CPU if device == "auto" else resolve_device(device))
        self.borrows_gpu_ = device == "auto"
        return self

    def _require_same_embedder(self, X: Any) -> None:
        """Raise if `X` and the training data were embedded with different settings."""
        actual_settings = X.schema.provenance.embedder if isinstance(X, Source) else None
        expected_settings = actual_settings and self.schema_.provenance.embedder
        if expected_settings and (conflicts := find_conflicts(actual_settings, expected_settings)):
            raise FxError(
                f"{X.head.source_name} was embedded with other {conflicts} than the model's data"
            )

    def _get_output_names(self, input_features: Any) -> list[str]:
        raise NotImplementedError

    def check_parameters(self) -> None:
        """Raise FxError for the first invalid parameter, as `fit` does."""
        for name, validator in get_validators(type(self).__init__).items():
            validate_parameter(name, getattr(self, name), validator)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" in vars(cls):
            hide_annotations(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        # A module passed as a parameter is a template that `fit` copies, not a submodule.
        if isinstance(value, nn.Module) and not name.startswith("_"):
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.borrows_gpu_ = False  # An explicit move disables automatic offloading.
        return super()._apply(fn, recurse)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = self.needs_labels
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
