"""Base classes that set up an autoencoder for its data and train it."""

import copy
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import fields
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, ClassVar, Self

import torch
from numpy.typing import ArrayLike
from torch import nn

from fx.autoencoders import settings
from fx.autoencoders.fitted import FittedAutoencoder
from fx.autoencoders.layers import EncoderDecoder
from fx.autoencoders.losses import Objective
from fx.autoencoders.networks import BaselinePCA, Network, Variant, calibrate_network, fit_baseline
from fx.autoencoders.pixels import PixelScale, is_binary
from fx.autoencoders.settings import CodeSize, Settings, choose_scale
from fx.autoencoders.training.batches import BatchIterable, is_loader
from fx.autoencoders.training.data import DataSplit, TrainingData
from fx.autoencoders.training.hparams import RunDescription
from fx.core.accumulation import accumulate_moments
from fx.core.layout import Layout
from fx.core.parameters import draw_seed, is_code_reference, serialize_parameters, to_builtin
from fx.core.schema import infer_data_range
from fx.core.source import Source
from fx.core.state import Fitted, pack_state
from fx.exceptions import FxError
from fx.formatting import format_differing_keys
from fx.io.images import infer_image_layout
from fx.linalg.moments import Moments
from fx.runtime.devices import fork_global_rng, resolve_device
from fx.runtime.distributed import get_rank, get_world_size, run_on_rank_zero
from fx.runtime.files import strip_directory
from fx.typing import DataLike, JsonDict

if TYPE_CHECKING:  # Lightning takes seconds to import, and only training needs it.
    from lightning.pytorch import Callback

    from fx.autoencoders.training.module import AutoencoderModule

MAX_WEIGHTS = 1_000_000_000  # Training needs about 24 bytes per weight.


class BaseAutoencoder(Settings, FittedAutoencoder):
    """Subclasses implement `_plan_layers` (as JSON types), `_get_code_size` and `_make_network`."""

    is_builtin_network: ClassVar[bool] = True
    """Whether the network takes standardized rows and is initialized from their PCA."""

    _oom_hint = "lower batch_size, or the widths of the layers"

    _hparams = Fitted[JsonDict](key="recipe")
    _architecture = Fitted[JsonDict]()
    _max_value = Fitted[float]()
    _is_binary = Fitted[bool](default=False)
    _has_other_pca = Fitted[bool](default=False)
    _data_name = Fitted[str](default="data")

    def fit(
        self,
        X: DataLike,
        y: ArrayLike | None = None,
        *,
        clean: DataLike | None = None,
        callbacks: Sequence["Callback"] = (),
        name: str = "data",
    ) -> Self:
        """Train the network and keep the weights with the lowest validation loss.

        `X` may be a Dataset or DataLoader, which is read again in every epoch. `clean` holds the
        reconstruction targets if `X` is noisy. `y` only labels the points in TensorBoard, where
        `name` prefixes the tags. `callbacks` are passed to the Lightning Trainer.
        """
        data = TrainingData(X, clean, name)
        is_warm = bool(self.warm_start) and self.__sklearn_is_fitted__()
        train_fn = partial(self._train_network, data=data, callbacks=callbacks, is_warm=is_warm)
        self.check_parameters()
        with fork_global_rng(self.random_state) if self._runs_user_code(data) else nullcontext():
            # Keep the caller's TF32 setting, which callbacks expect.
            return self._run_fit(train_fn, X, y, reset=not is_warm, allow_tf32=True)

    def lightning_module(
        self, X: DataLike, *, clean: DataLike | None = None
    ) -> "AutoencoderModule":
        """Set up this model for `X` and return its LightningModule, for a custom Trainer.

        The module holds the data and shares its weights with this model, so after
        `trainer.fit(module)` this model is ready for `transform` and `save`. A fitted model keeps
        its weights and scaling, and training continues from them.
        """
        modules, is_warm = [], self.__sklearn_is_fitted__()
        data = TrainingData(X, clean)

        def prepare_module(source: Source) -> None:
            modules.append(self._make_module(*self._prepare_training(source, data, is_warm)))

        self._run_fit(prepare_module, X, None, reset=not is_warm)
        return modules[0]

    def describe_run(self) -> RunDescription:
        """Return the metadata that TensorBoard logging needs."""
        shape = self._hparams.get("image_shape") or self._shape
        if len(shape) == 1 and "image" in self._architecture:
            shape = self._architecture["image"]
        return RunDescription(
            self._hparams,
            self._data_name,
            tuple(shape),
            self._get_input_names() if len(shape) == 1 else [],
            self._data_range,
            self.pca_validation_error_,
        )

    @classmethod
    def build_module(cls, state: JsonDict, **code: object) -> "AutoencoderModule":
        """Build an untrained module without data from a checkpoint's `state`."""
        hparams = {k: v for k, v in state["recipe"].items() if k in {f.name for f in fields(cls)}}
        hparams |= code
        if code_keys := [name for name, value in hparams.items() if is_code_reference(value)]:
            raise FxError(f"a checkpoint holds no code: give your own {', '.join(code_keys)} too")
        model = cls(**hparams)
        model.set_extra_state(pack_state(state))
        model._build_modules()
        return model._make_module(None, None)

    def _plan_layers(self) -> JsonDict:
        raise NotImplementedError

    def _get_code_size(self) -> int:
        raise NotImplementedError

    def _make_network(self, code_size: int, pixels: PixelScale | None, variant: Variant) -> Network:
        raise NotImplementedError

    def _select_fit_device(self, source: Source) -> torch.device:
        if self._count_processes() == 1:
            return super()._select_fit_device(source)
        device = resolve_device("auto")  # Multiple processes imply multiple GPUs.
        is_lightning_launch = device.type == "cuda" and get_world_size() == 1
        return resolve_device(f"cuda:{get_rank()}") if is_lightning_launch else device

    def _count_processes(self) -> int:
        return max(self.devices, get_world_size(), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))

    def _get_variant(self, params: Mapping[str, object] | None = None) -> Variant:
        """Read the variant from `params`, else the fitted values, else the model's parameters."""
        params = params or self._state.get("recipe") or vars(self)
        param_names = ("variational", "sparsity", "contrastive")
        return Variant(*(bool(params.get(name)) for name in param_names))

    def _get_image_layout(self, hint: str) -> tuple[tuple[int, int, int], bool]:
        """Return (channels, height, width) of a row and whether it is channels-last."""
        shape = tuple(map(int, self.image_shape or self._layout.shape))
        input_size = self._layout.n_features
        layout = infer_image_layout(shape if len(shape) > 1 else (math.isqrt(input_size),) * 2)
        if layout is None or math.prod(layout[0]) != input_size:
            raise FxError(
                f"rows of shape {self._layout.shape} are not images of shape {shape}: "
                f"give image_shape, {hint}"
            )
        return layout

    def _build_modules(self) -> None:
        code_size, pixels = self._hparams["n_components"], None
        if self._data_range:
            is_image = len(self._shape) > 1 or "image" in self._architecture
            pixels = PixelScale.from_range(
                self._data_range, self._max_value, self._is_binary, is_image
            )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._hparams["random_state"])
            self._network = self._make_network(code_size, pixels, self._get_variant()).eval()
        if self._has_other_pca:
            self._network.other_pca = BaselinePCA(self._layout.n_features, code_size)

    def _runs_user_code(self, data: TrainingData) -> bool:
        """Return whether user code runs, which may draw from torch's global generators."""
        return is_loader(data.X) or not self.is_builtin_network

    def _prepare_training(
        self, source: Source, data: TrainingData, is_warm: bool, seed: int | None = None
    ) -> tuple[BatchIterable, DataSplit]:
        """Split the rows and fit the parts of the network that need no gradient descent."""
        if self.variational and (self.sparsity or self.contrastive):
            raise FxError("variational=True cannot be combined with sparsity or contrastive")
        if seed is None:
            seed = run_on_rank_zero(lambda: draw_seed(self.random_state))
        if is_warm:
            self._require_same_network()
            seed = self._hparams["random_state"]  # Keeps the validation split for the same data.
        else:
            self._architecture = self._plan_layers()
        layout, device = self._layout, self.device_
        code_size = self._hparams["n_components"] if is_warm else self._get_code_size()
        name, max_bytes = type(self).__name__, int(self.memory_limit * 2**30)
        split = data.split_rows(source, layout, name, self.validation_fraction, seed, max_bytes)
        if split.may_leak:
            warnings.warn(
                "X yields other rows in each pass, so none can be held out: validation_error_ is "
                "None, and the logged one may be too low. Use a Dataset with __getitem__, or "
                "measure reconstruction_error on rows of your own",
                stacklevel=2,
            )
        flat_layout = Layout((layout.n_features,))
        validate_batch = partial(self._validate_batch, layout=flat_layout, check_finite=False)
        moments = accumulate_moments(
            split.train, validate_batch, layout, device, use_labels=False, scatter_dtype=None
        )
        row_count, process_count = int(moments.count), self._count_processes()
        if row_count < 2:
            raise FxError("an autoencoder needs at least two rows; got 1 sample")
        batch_size = self.batch_size or settings.choose_batch_size(row_count, process_count)
        batches = split.make_batches(row_count, batch_size)

        params = {k: v for k, v in self._architecture.items() if hasattr(self, k)}
        params |= {"n_components": code_size, "random_state": seed, "batch_size": batch_size}
        params["max_epochs"] = self.max_epochs or settings.choose_epoch_count(len(batches))
        params["log_dir"] = self.log_dir and strip_directory(self.log_dir)
        if self.precision == "auto":
            dimensions = (batch_size // process_count, layout.n_features, self._get_max_width())
            params["precision"] = settings.choose_precision(device, *dimensions)
        params |= {"scale": self._hparams["scale"]} if is_warm else {}
        self._hparams = serialize_parameters(self.get_params(deep=False) | params)
        if is_warm:
            self._network.check_range(split.validation.values.reshape(-1, layout.n_features))
        else:
            self._initialize_network(moments, split)
        if is_warm or not self.is_builtin_network:
            self._has_other_pca = True
            fit_baseline(self._network, split.train)
        self._data_name = data.make_tag(source, row_count, self._hparams["scale"])
        self._history, self.best_epoch_, self.validation_error_ = [], None, None
        return batches, split

    def _initialize_network(self, moments: Moments, split: DataSplit) -> None:
        is_uint8 = split.validation.values.dtype == torch.uint8
        if self.scale == "auto":
            is_pixel_data = is_uint8 or len(self._layout.shape) > 1
            self._hparams["scale"] = choose_scale(moments, is_pixel_data, self.is_builtin_network)
        is_shared = self._hparams["scale"] == "shared"
        low, high = float(moments.low.min()), float(moments.high.max())
        self._data_range = infer_data_range(is_uint8, low, high) if is_shared else None
        self._is_binary, self._max_value = is_binary(moments), high
        device = self.device_  # Once there is a network, this is its device.
        self._build_modules()
        calibrate_network(self._network.to(device), moments, is_shared, split.train)

    def _require_same_network(self) -> None:
        def make_spec(architecture: JsonDict, code_size: int, variant: Variant) -> JsonDict:
            return to_builtin(architecture) | {"n_components": code_size} | vars(variant)

        code_size = self._hparams["n_components"]
        requested_size = getattr(self, "n_components", None) or code_size
        expected = make_spec(self._plan_layers(), requested_size, self._get_variant(vars(self)))
        actual = make_spec(self._architecture, code_size, self._get_variant())
        if changed_keys := format_differing_keys(expected, actual):
            raise FxError(f"this model has other {changed_keys}: clone it to train from scratch")

    def _make_module(
        self, batches: BatchIterable | None, split: DataSplit | None, *, use_groups: bool = False
    ) -> "AutoencoderModule":
        from fx.autoencoders.training.module import AutoencoderModule
        from fx.autoencoders.training.step_groups import GroupedStepsModule

        image_layout = None
        if self.augment or self.contrastive:
            shape, channels_last = self._get_image_layout("or set augment and contrastive to 0")
            image_layout = (*shape[1:], channels_last)
        loss_options = {f.name: to_builtin(getattr(self, f.name, None)) for f in fields(Objective)}
        loss_options |= {"image": image_layout, "loss": copy.deepcopy(loss_options["loss"])}
        module = (GroupedStepsModule if use_groups else AutoencoderModule)(
            self._network,
            batches,
            None if split is None else split.validation.values,
            objective=Objective(**loss_options),
            seed=self._hparams["random_state"],
            learning_rate=to_builtin(self.learning_rate),
            weight_decay=to_builtin(self.weight_decay),
            optimizer=to_builtin(self.optimizer),
        )
        if batches is not None and split is not None:
            self.pca_validation_error_ = module.compute_metrics(baseline=True)["validation_error"]
            if self.variational:  # Training decodes sampled codes, validation their means.
                batch_count = math.ceil(len(split.validation) * len(batches) / batches.row_count)
                module.training_sample = torch.cat([*islice(batches, batch_count)])
        module.model_spec = {"class": type(self).__name__, "state": to_builtin(self._state)}
        return module

    def _train_network(
        self, source: Source, data: TrainingData, callbacks: Sequence["Callback"], is_warm: bool
    ) -> None:
        from fx.autoencoders.training.callbacks import FitStartCallback
        from fx.autoencoders.training.run import TrainingRun, get_precision, require_gpus

        require_gpus(self.devices, self.device_)
        if self._count_processes() > 1 and self.random_state is None:
            raise FxError("all processes must use the same validation split: set random_state")
        run = TrainingRun(self.log_dir, self.resume)
        seed = run.saved_hparams.get("random_state") if self.random_state is None else None
        if is_warm:  # Train a copy, so that a failure leaves the model unchanged.
            self._network = copy.deepcopy(self._network)
            if self.is_builtin_network:  # User-defined layers may be intentionally frozen.
                self._network.requires_grad_()
        batches, split = self._prepare_training(source, data, is_warm, seed)
        self._data_name = run.saved_hparams.get("data_name", self._data_name)
        # Lightning's step is needed for gradient all-reduce and for float16 loss scaling.
        precision = get_precision(self.device_, self._hparams["precision"])
        is_plain_step = self._count_processes() == 1 and precision != "16-mixed"
        needs_batches = not all(isinstance(callback, FitStartCallback) for callback in callbacks)
        module = self._make_module(batches, split, use_groups=is_plain_step and not needs_batches)
        module.seeds_global_generators = self._runs_user_code(data)
        is_cuda = self.device_.type == "cuda"
        module.uses_cuda_graphs = is_plain_step and is_cuda and self.is_builtin_network
        best_state = run.train_module(module, batches, split, self.describe_run(), callbacks)
        self.validation_error_ = None if split.may_leak else best_state["error"]
        self.best_epoch_ = best_state["epoch"]
        self._history = best_state["history"]


class BuiltinAutoencoder(BaseAutoencoder):
    """Base of the autoencoders with a built-in network. Subclasses implement `_make_layers`."""

    n_components: CodeSize | None

    def _make_layers(self, code_size: int, output_size: int, variant: Variant) -> EncoderDecoder:
        raise NotImplementedError

    def _make_network(self, code_size: int, pixels: PixelScale | None, variant: Variant) -> Network:
        output_size = 2 * code_size if variant.variational else code_size
        layers = self._make_layers(code_size, output_size, variant)
        return Network(layers, self._layout.n_features, code_size, pixels, variant)

    def _get_code_size(self) -> int:
        """Return the code size. Raise if the network would exceed `MAX_WEIGHTS`."""
        input_size = self._layout.n_features
        code_size = int(self.n_components or settings.choose_code_size(input_size))
        with torch.device("meta"):
            layers = nn.ModuleList(self._make_layers(code_size, code_size, self._get_variant()))
        if (weight_count := sum(p.numel() for p in layers.parameters())) > MAX_WEIGHTS:
            raise FxError(
                f"the network has {weight_count:,} weights, and the limit is {MAX_WEIGHTS:,}: "
                "lower n_components, or the widths in hidden or channels"
            )
        if code_size > input_size and not self.sparsity:
            message = f"n_components={code_size} is more than the {input_size} columns of the data"
            warnings.warn(f"{message}, so the code compresses nothing", stacklevel=2)
        return code_size
