"""A pipeline of extractors with the schema of its input."""

import copy
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, clone
from sklearn.pipeline import Pipeline, make_pipeline
from torch import Tensor, nn

import fx
from fx.core.extractor import Extractor
from fx.core.layout import NotFiniteError
from fx.core.matrix_extractor import MatrixExtractor
from fx.core.moment_extractor import MomentExtractor
from fx.core.parameters import Device
from fx.core.schema import Schema
from fx.core.serialization import load_steps, save_steps
from fx.core.source import Source, as_source
from fx.core.state import restore_on_error
from fx.embedding.base import Embedder
from fx.embedding.registry import get_input_modality, load_input_embedders
from fx.exceptions import FxError
from fx.io.datasets import Dataset, Split, load_dataset
from fx.io.discovery import Location
from fx.io.options import ReadOptions
from fx.preprocessing.merging import merge_preparations, record_missing_stats, require_same_encoders
from fx.preprocessing.table_preparation import Preset, TablePreparation
from fx.reconstruction import ReconstructionMixin
from fx.runtime.files import PathLike
from fx.typing import DataLike

type ModelLike = PathLike | Extractor | Model | None


class Model(ReconstructionMixin, nn.Module):
    """A pipeline of extractors that is both a scikit-learn transformer and a torch module.

    It is a scikit-learn `Pipeline`, and `fx.load` returns one for a file of several steps. Its
    `fit` also passes each step its input schema, so that a selector after a `TablePreparation`
    keeps or drops all features of a column together.

    Attributes:
        schema_: The input schema: column names and types, and the provenance of embeddings.
        classes_: The labels, if the last step is a classifier.

    Examples:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True, as_frame=True)
        >>> model = fx.Model.of(fx.TablePreparation(), fx.PCA(2, standardize=True)).fit(X)
        >>> model.get_feature_names_out().tolist()
        ['pca0', 'pca1']
    """

    steps: list[tuple[str, Any]]
    training = True  # A class attribute, since scikit-learn's `__init__` may set only parameters.

    def __init__(
        self,
        steps: list[tuple[str, Any]],
        *,
        transform_input: Any = None,
        memory: Any = None,
        verbose: bool = False,
    ) -> None:
        nn.Module.__init__(self)
        del self.__dict__["training"]
        super().__init__(steps, transform_input=transform_input, memory=memory, verbose=verbose)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "steps":
            modules = {key: step for key, step in value if isinstance(step, nn.Module)}
            self.__dict__["_modules"] = modules

    @classmethod
    def of(cls, *steps: object) -> Self:
        """Create a model from `steps`, each named after its class."""
        return cls(make_pipeline(*steps).steps)

    @classmethod
    def fitted(
        cls, method: Extractor, source: Source, preset: Preset = "basic", /, **fit_params: Any
    ) -> Self:
        """Fit `method` as the CLI does: after a `TablePreparation` if `source` is a table."""
        source = source.drop_na_labels() if method.needs_labels else source
        preparation = TablePreparation(preset=preset, device="cpu")
        model = cls.of(*[preparation] * source.schema.is_table, method)
        prefix = f"{model.steps[-1][0]}__"
        return model.fit(source, **{prefix + name: value for name, value in fit_params.items()})

    @property
    def schema_(self) -> Schema:
        """The input schema: column names and types, and the provenance of embeddings."""
        return self[0].schema_

    def read(self, data: PathLike, *, split: Split = "all", **options: Any) -> Source:
        """Load `data` with the column roles and decimal separators stored in this model.

        Images, audio or texts are embedded if the model has an embedder or was fitted on
        embeddings. `options` are those of `fx.read`.
        """
        return self.load_input(data, ReadOptions(**options)).get_split(split)

    def load_input(self, data: PathLike | Location, options: ReadOptions) -> Dataset:
        """Load `data` for this model. Items are embedded lazily, by its embedder or its input's."""
        schema, first_step = self.schema_, self[0]
        dataset = load_dataset(data, options, schema, modality=get_input_modality(schema))
        if not dataset.schema.modality:
            return dataset
        device = "auto" if first_step.borrows_gpu_ else first_step.device_
        [embedder] = load_input_embedders(first_step, device) or [first_step]
        return embedder.transform_dataset(dataset)[1]

    def fit(self, X: DataLike, y: ArrayLike | None = None, **params: Any) -> Self:
        """Fit each step on the previous step's output. `sample_weight` is passed to all steps.

        If any step raises, all steps keep their previous state.
        """
        estimators = [v for v in Pipeline.get_params(self).values() if isinstance(v, BaseEstimator)]
        prefix = f"{self.steps[-1][0]}__"
        is_embedded = isinstance(X, Source) and len(self) > 1 and X.schema.provenance.embedder
        is_native = all(isinstance(s, Extractor if is_embedded else MatrixExtractor) for s in self)
        is_native &= all(name == "sample_weight" or name.startswith(prefix) for name in params)
        with restore_on_error(*estimators):
            if not is_native:
                return super().fit(X, y, **params)
            weights = params.pop("sample_weight", None)
            source = as_source(X, y) if weights is None else as_source(X, y).materialize()
            last_params = {name.removeprefix(prefix): value for name, value in params.items()}
            self._fit_steps(source.apply_weights(weights), last_params)
            return self.require_selected_columns()

    def _fit_steps(self, source: Source, last_params: dict[str, object]) -> None:
        preparation, method = self[0], self[-1]
        is_updatable = len(self) == 2 and isinstance(preparation, TablePreparation)
        is_updatable &= isinstance(method, MomentExtractor) and not last_params
        is_updatable &= not method.imputes_missing_values
        if is_updatable and preparation.is_identity(source):
            with suppress(NotFiniteError):  # Without missing values, one pass fits both steps.
                moments = method.fit(source).moments_
                first_row = replace(source.head.take_rows(slice(1)), weights=None)
                preparation.fit(Source.from_batch(first_row, source.schema))
                return preparation.store_statistics(moments.mean, moments.low, moments.high, None)
        raw_source = features = source.materialize() if len(self) > 1 else source
        for step, next_step in pairwise(self):
            if isinstance(step, MatrixExtractor):  # An embedder has made these rows already.
                step.fit(features)
            if isinstance(step, TablePreparation) and next_step.imputes_missing_values:
                step.keep_missing_values()
            features = step.transform_training_source(features, next_step)
            # A file's indicators stay streamed, unless a selector will read them many times.
            if not features.schema.is_inferred or next_step.reads_categories:
                features = features.materialize()
        for name, value in last_params.items():  # such as an autoencoder's clean targets
            if isinstance(value, Source):
                last_params[name] = self[:-1].transform_source(value)
        method.fit(features, **last_params)
        if is_updatable and preparation.has_missing_values_ and method.moments_.within is not None:
            # One more pass, so that an update can impute the mean of all rows.
            record_missing_stats(preparation, raw_source, method.moments_.classes)

    def fit_transform(self, X: DataLike, y: ArrayLike | None = None, **params: Any) -> Any:
        """Fit the model and transform `X`."""
        return self.fit(X, y, **params).transform(X)

    def transform(self, X: DataLike, **params: Any) -> Any:
        """Return the features of `X`, which may also be the result of `read`."""
        if isinstance(X, Source) and isinstance(self[0], Embedder):
            return self.transform_source(X).collect().values  # All embeddings may exceed memory.
        return super().transform(X, **params)

    def __iter__(self) -> Iterator[Any]:
        return (step for _, step in self.steps)

    def transform_source(self, source: Source) -> Source:
        """Return a source that lazily transforms the batches of `source`."""
        for step in self:
            source = step.transform_source(source)
        return source

    def forward(self, x: Tensor) -> Tensor:
        for step in self:
            x = step(x)
        return x

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        """Return the names of the output features."""
        names: Any = input_features
        for step in self:
            input_names = None if hasattr(step, "feature_names_in_") else names
            names = step.get_feature_names_out(input_names)
        return names

    def get_selected_columns(self) -> list[str] | None:
        """Return the selected input columns, or None if the model is not purely a selector."""
        preparation, *selectors = self
        if not selectors or not isinstance(preparation, TablePreparation):
            return None
        groups = preparation.groups_
        for step in selectors:
            if not hasattr(step, "get_support"):  # A merger has it only if it does not average.
                return None
            groups = [groups[index] for index in step.get_support(indices=True)]
        return list(dict.fromkeys(groups))

    def require_selected_columns(self) -> Self:
        """Make the columns that a selection model drops optional in its input."""
        if (columns := self.get_selected_columns()) is not None:
            self[0].set_required_columns(columns)
        return self

    def require_all_columns(self) -> Self:
        """Require all input columns again, since more rows may change the selection."""
        if self.get_selected_columns() is not None:
            self[0].set_required_columns(None)
        return self

    def merged_with(self, *others: "Model") -> "Model":
        """Return a new model, as if fitted on the rows of this model and of `others`."""
        for model in (self, *others):
            if not isinstance(model[-1], MomentExtractor):
                raise FxError(
                    f"a {type(model[-1]).__name__} cannot be updated: fit it again. "
                    "Only PCA, LDA, SEPCOR, correlation merging and VIF store moments"
                )
            if len(model) > 1 + isinstance(model[0], TablePreparation):
                raise FxError("a chain of methods cannot be updated: fit it again")
            if len(model) != len(self):
                raise FxError("only models of one kind with the same columns can be merged")
        if len(self) == 1 or not others:
            return self._replace_last_step(self[-1].merged_with(*(other[-1] for other in others)))
        preparations = [model[0] for model in (self, *others)]
        require_same_encoders(preparations)
        if any(model[-1].imputes_missing_values for model in (self, *others)):
            method = self[-1].merged_with(*(other[-1] for other in others)).refit(missing="em")
            (model := self._replace_last_step(method))[0].keep_missing_values()
            return model
        moments = self[-1].get_mergeable_moments(*(other[-1] for other in others))
        preparation, merged_moments = merge_preparations([*zip(preparations, moments, strict=True)])
        method = self[-1].refit_from_moments(merged_moments)
        return Model.of(preparation, method).require_selected_columns()

    def with_rows(self, source: Source) -> "Model":
        """Return a new model, as if also fitted on `source`, which needs all input columns."""
        model = self.merged_with().require_all_columns()
        source = (source.drop_na_labels() if model[-1].needs_labels else source).apply_weights()
        if len(model) == 1 or model[-1].imputes_missing_values:
            model[-1].partial_fit(model[:-1].transform_source(source))
            return model
        source, (preparation, method) = source.materialize(), model
        method = clone(method).set_params(device=method.device_)
        method.partial_fit(preparation.transform_source(source))
        record_missing_stats(preparation, source, method.moments_.classes)
        return self.merged_with(Model.of(preparation, method))

    def refit(self, **parameters: object) -> "Model":
        """Return a new model with `parameters` set on the last step, without reading the data."""
        return self._replace_last_step(self.merged_with()[-1].refit(**parameters))

    def save(self, path: PathLike) -> None:
        """Write the fitted model to one safetensors file, which `fx.load` reads."""
        save(self, path)

    def _replace_last_step(self, method: Extractor) -> "Model":
        return Model.of(*map(copy.deepcopy, self[:-1]), method).require_selected_columns()


def save(model: Extractor | Pipeline, path: PathLike) -> None:
    """Write a fitted extractor, or a `Model` or scikit-learn `Pipeline` of them, to one file."""
    save_steps([step for _, step in model.steps] if isinstance(model, Pipeline) else [model], path)


def load(
    path: PathLike, device: Device = "cpu", *, with_embedder: bool = False, **modules: object
) -> Any:
    """Load a model file onto `device`: one step as its extractor, several as a `Model`.

    With "auto" it stays on the CPU and offloads heavy work to a GPU, as it does after `fit`.
    The file contains no code, so pass any custom `modules` again, by parameter name.
    Their weights come from the file. If the model was fitted on the output of `fx embed`,
    `with_embedder` prepends that embedder, so that the model accepts images, audio or texts.
    """
    model = load_model(path, device, **modules)
    if with_embedder:
        model = Model.of(*load_input_embedders(model[0], device), *model)
    return model[0] if len(model) == 1 else model


def load_model(path: PathLike, device: Device, **modules: object) -> Model:
    """Load a model file as a `Model`, even if it has only one step."""

    def find_class(name: str) -> type:
        step_class = getattr(fx, name, None)
        if not isinstance(step_class, type) or not issubclass(step_class, Extractor):
            raise FxError(
                f"{path} holds a {name}, which this fx does not have. If that is a custom "
                "subclass, save its state_dict instead; otherwise upgrade fx"
            )
        return step_class

    steps = load_steps(path, find_class, **modules)
    return Model.of(*(step.move_to_device(device) for step in steps))


def resolve_model(model: ModelLike, device: Device) -> Model | None:
    """Return `model`, which is a file or a fitted model, as a `Model`."""
    if isinstance(model, str | os.PathLike):
        return load_model(model, device)
    return Model.of(model) if isinstance(model, Extractor) else model
