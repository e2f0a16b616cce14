"""One training run: from its options to a saved model and a report on the test rows."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from glob import has_magic
from pathlib import Path

import numpy as np
import yaml

from fx.autoencoders.base import BaseAutoencoder
from fx.autoencoders.estimators import Autoencoder, ConvAutoencoder, DenseAutoencoder
from fx.autoencoders.settings import DEFAULTS
from fx.autoencoders.training.callbacks import CHECKPOINT_FILES, FitStartCallback
from fx.autoencoders.training.tensorboard import MAX_PROJECTOR_ROWS
from fx.core.parameters import to_builtin
from fx.core.serialization import read_latent_dimension
from fx.core.source import Source
from fx.exceptions import FxError
from fx.formatting import format_tensorboard_hint
from fx.io.datasets import Dataset, load_dataset
from fx.io.discovery import is_dataset_name
from fx.io.options import ReadOptions
from fx.io.outputs import Inputs
from fx.io.paths import escape_file_name
from fx.io.virtual_paths import is_url, strip_credentials
from fx.model import Model, load_model
from fx.reports.training import Evaluation
from fx.runs.directory import CONFIG_FILE, MODEL_FILE, RunDirectory, lock_run
from fx.runs.user_code import load_loss, load_module, resolve_reference
from fx.runtime.distributed import run_on_rank_zero
from fx.runtime.files import write_text
from fx.typing import JsonDict

logger = logging.getLogger("fx")

MODEL_CLASSES: dict[str, Callable[..., BaseAutoencoder]] = {
    "dense": DenseAutoencoder,
    "conv": ConvAutoencoder,
    "own": Autoencoder,
}
CODE_OPTIONS = ("encoder", "decoder", "loss")
_UNSAVED_OPTIONS = ("log_dir", "resume", "warm_start", "sample_weight")  # omitted from configs

# These describe a run, not its network, so --init resets them to their defaults.
_PER_RUN_OPTIONS = ("max_epochs", "batch_size", "precision", "resume", "devices", "device")


@dataclass(frozen=True)
class TrainingJob:
    """The options of one run. `references` names the user's encoder, decoder and loss."""

    data: str
    model_type: str
    parameters: JsonDict
    read_options: ReadOptions
    test_fraction: float
    init: Path | None
    clean: str | None
    references: dict[str, str]

    @property
    def data_name(self) -> str:
        path = Path(strip_credentials(self.data) if is_url(self.data) else self.data).resolve()
        base_path = next(prefix for prefix in (path, *path.parents) if not has_magic(prefix.name))
        return escape_file_name(base_path.stem) or "data"

    @property
    def name(self) -> str:
        """The default directory name in runs/."""
        return f"{self.data_name}-{self.model_type}"

    @cached_property
    def inputs(self) -> Inputs:
        return Inputs(self.data)

    def format_config(self, overrides: JsonDict) -> str:
        """Return the YAML options that reproduce this job from any working directory."""
        paths = {"data": self.data, "init": self.init, "clean": self.clean}
        config: JsonDict = {name: path for name, path in paths.items() if path}
        config |= {
            k: Path(v).resolve() for k, v in config.items() if not (is_dataset_name(v) or is_url(v))
        }
        config |= {k: strip_credentials(v) for k, v in config.items() if is_url(v)}
        config |= {"model": self.model_type, "test_fraction": self.test_fraction}
        config |= {name: resolve_reference(value) for name, value in self.references.items()}
        config |= self.parameters | asdict(self.read_options) | overrides
        config = {name: value for name, value in config.items() if name not in _UNSAVED_OPTIONS}
        return yaml.safe_dump(to_builtin(config), sort_keys=False)

    def run_training(self, code_size: int | None, out: Path | None, overwrite: bool) -> Evaluation:
        resume = self.parameters.get("resume", False)
        with lock_run(out, self.name, self.inputs, overwrite=overwrite, resume=resume) as run:
            if self.clean is not None:
                Inputs(self.clean).check_log_directory(run.path, ["events"], "--out")
            model = self._create_model(code_size, run.log_dir)
            dataset = self._load_dataset(self.data, model)
            dataset.log_schema()
            X_train, X_test = self._split_dataset(dataset)
            clean_train, clean_test = self._split_targets(model, X_train, X_test)
            logger.info(f"Training in {run.path}")
            callback = FitStartCallback(partial(self._save_config, model[-1], code_size, run))
            model = self._fit_model(model, X_train, clean_train, callback)
            dataset.log_summary(model)
            return run_on_rank_zero(lambda: _finish_run(model, X_train, X_test, clean_test, run))

    def _save_config(self, model: BaseAutoencoder, n_dims: int | None, run: RunDirectory) -> None:
        hparams = {name: v for name, v in model.recipe_.items() if name not in CODE_OPTIONS}
        hparams |= {"n_components": n_dims} if self.references else {}
        with run.stage_files(CONFIG_FILE, *CHECKPOINT_FILES):  # The first checkpoint follows.
            write_text(run.log_dir / CONFIG_FILE, self.format_config(hparams))

    def _create_model(self, code_size: int | None, log_dir: Path) -> Model:
        """Return a pipeline whose last step is the autoencoder to train."""
        params: JsonDict = {"random_state": 0, **self.parameters, "log_dir": str(log_dir)}
        params |= {"n_components": code_size} if code_size and not self.references else {}
        latent_dim = code_size
        if self.init and self.references:
            latent_dim = code_size or read_latent_dimension(self.init)
        networks = {
            name: load_module(reference, latent_dim, params["random_state"] or 0, bool(code_size))
            for name, reference in self.references.items()
            if name != "loss"
        }
        params |= {"loss": load_loss(self.references["loss"])} if "loss" in self.references else {}
        model_class = MODEL_CLASSES[self.model_type]
        if self.init is None:
            return Model.of(model_class(**params | networks))
        model = load_model(self.init, params.get("device", "auto"), **networks)
        if type(model[-1]) is not model_class:
            name = type(model[-1]).__name__
            raise FxError(f"{self.init} ends in a {name}, not --model {self.model_type}")
        defaults = {name: DEFAULTS[name] for name in _PER_RUN_OPTIONS}
        model[-1].set_params(**defaults | params | networks, warm_start=True)
        return model

    def _load_dataset(self, location: str, model: Model) -> Dataset:
        return (model.load_input if self.init else load_dataset)(location, self.read_options)

    def _split_dataset(self, dataset: Dataset) -> tuple[Source, Source]:
        if dataset.test is not None:
            return dataset.train, dataset.test
        source = _load_into_memory(dataset.train) if self.clean else dataset.train.materialize()
        return source.split_rows(self.test_fraction, seed=0)

    def _split_targets(self, model: Model, *inputs: Source) -> tuple[Source | None, Source | None]:
        if self.clean is None:
            return None, None
        splits = self._split_dataset(self._load_dataset(self.clean, model))
        if any(_get_row_keys(a) != _get_row_keys(b) for a, b in zip(splits, inputs, strict=True)):
            raise FxError(
                f"{self.clean} should have the rows of {self.data}, in the same order and, "
                "if they are files, under the same names"
            )
        return splits

    def _fit_model(
        self, model: Model, X_train: Source, clean: Source | None, callback: FitStartCallback
    ) -> Model:
        kwargs = {"name": self.data_name, "callbacks": [callback]}
        if self.init is None:
            return Model.fitted(model[-1], X_train, clean=clean, **kwargs)
        preprocess = model[:-1].transform_source
        model[-1].fit(preprocess(X_train), clean=clean and preprocess(clean), **kwargs)
        model[-1].set_params(warm_start=False)
        return model


def _load_into_memory(source: Source) -> Source:
    """Load and renumber the rows from 0, so that sources of equal length get the same split."""
    batch = source.collect()
    values = np.array(batch.values) if isinstance(batch.values, np.memmap) else batch.values
    return Source.from_batch(replace(batch, values=values, numbers=None), source.declared_schema)


def _get_row_keys(source: Source) -> list[Path] | int:
    """Return the file names, or else the row count, which noisy and clean data must share."""
    batch = source.collect()
    return [Path(path).with_suffix("") for path in batch.ids.get("path", ())] or len(batch)


def _finish_run(
    model: Model, X_train: Source, X_test: Source, clean: Source | None, run: RunDirectory
) -> Evaluation:
    autoencoder = model[-1].set_params(log_dir=str(run.path))
    with run.stage_files(MODEL_FILE):
        model.save(run.log_dir / MODEL_FILE)
    evaluation = Evaluation.from_model(model, X_train, X_test, clean)
    errors = {"test": evaluation.error, "test_pca": evaluation.pca_error}
    errors["validation"] = autoencoder.validation_error_
    epochs = (int(max(autoencoder.history_.get("epoch", [0]))), autoencoder.best_epoch_)
    autoencoder.describe_run().log_hparams(run.log_dir, *epochs, **errors)
    run.commit_files()
    logger.info(evaluation.format_summary())
    row_limit = f"{MAX_PROJECTOR_ROWS:,}"
    logger.info(f"TensorBoard's projector shows the codes of up to {row_limit} validation rows")
    logger.info(f"Saved {run.path / MODEL_FILE}\n{format_tensorboard_hint(run.path)}")
    return evaluation
