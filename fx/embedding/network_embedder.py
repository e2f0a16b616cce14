"""Base class of embedders with a pretrained network: weight loading and precision selection."""

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from sklearn.base import clone
from torch import Tensor, nn

from fx.core.parameters import to_builtin
from fx.core.schema import Provenance
from fx.core.state import Fitted
from fx.embedding.base import Embedder
from fx.embedding.frozen import FrozenNetwork
from fx.exceptions import FxError
from fx.io.errors import DecodeError
from fx.io.metadata import lookup_weights_path
from fx.runtime.arrays import concatenate_rows
from fx.runtime.compat import get_tensor_version
from fx.runtime.devices import CPU, has_fast_bfloat16, use_full_precision
from fx.runtime.memory import retry_on_oom
from fx.runtime.parallel import ForkSafeLock, parallel_map
from fx.typing import DataLike, JsonDict

MIN_PROBE_COSINE = 0.9997
"""Minimum cosine to float32 on the probe samples, for a worst case above 0.999 on real data."""

type _CacheEntry = tuple[object, Any]  # the weights' versions, and the cached value
_network_cache = WeakKeyDictionary[nn.Module, dict[Hashable, _CacheEntry]]()
_cache_lock = ForkSafeLock()


@dataclass(frozen=True)
class _Checkpoint:
    """State loaded from a model file or state dict, which the parameters cannot reproduce."""

    parameters: dict[str, object]
    state: JsonDict
    buffers: dict[str, Tensor | None]
    network: nn.Module


class NetworkEmbedder(Embedder):
    """An embedder that loads a pretrained network, and runs a copy optimized for inference."""

    weights: str | nn.Module
    revision: str | None
    precision: str

    _network: FrozenNetwork
    _commit = Fitted[str | None]()
    _weights_sha256 = Fitted[str]()
    _n_features = Fitted[int]()
    _checkpoint: _Checkpoint | None = None
    _is_unversioned = False
    """True when resuming an output without a recorded `revision`. Its settings came from a subset
    of the model's files and keys, and new rows must match the existing rows."""

    def fit(self, X: DataLike | None = None, y: object = None) -> Self:
        """Load the weights, unless they were restored from a model file or state dict."""
        return self._reload_state(self._load_or_restore_state)

    def set_params(self, **parameters: object) -> Self:
        if parameters.get("weights", self.weights) != self.weights:
            self._checkpoint = None
        return super().set_params(**parameters)

    def adapt_to_provenance(self, provenance: Provenance) -> Self:
        parameters = provenance.parameters
        if self._checkpoint is not None or self.revision is not None:
            return self
        embedder = clone(self)
        embedder._is_unversioned = "revision" not in parameters
        if parameters.get("weights") == self.weights:
            embedder.revision = parameters.get("revision")
        return embedder

    @property
    def precision_(self) -> str:
        """The compute dtype of `transform`: float32, bfloat16 or float16."""
        self.ensure_ready()
        device = self._get_compute_device()
        if self.precision == "float32" or not (device != CPU or has_fast_bfloat16(CPU)):
            return "float32"
        precision = "bfloat16" if device == CPU else "float16"
        return precision if self._is_dtype_accurate(getattr(torch, precision)) else "float32"

    def _load_or_restore_state(self) -> None:
        checkpoint, parameters = self._checkpoint, self._get_feature_parameters()
        if checkpoint is None or parameters["weights"] != checkpoint.parameters["weights"]:
            self._checkpoint = None
            self._load_weights()
        elif parameters == checkpoint.parameters:
            self._state |= checkpoint.state
            self._buffers |= checkpoint.buffers
            self._modules["_network"] = checkpoint.network
        else:
            self._reload_original_weights(checkpoint.state)

    def _load_weights(self) -> None:
        try:
            self._load_state(None)
        except FxError:
            raise
        except ValueError as error:  # timm and transformers raise it for an invalid model file.
            raise FxError(f"cannot load {self.weights!s:.200}: {error!s:.300}") from error
        if self._is_unversioned:
            del self._state["commit"]

    def _reload_original_weights(self, saved_state: JsonDict) -> None:
        """Apply new settings. A checkpoint has only the layers that its own settings use."""
        sha256, embedder = saved_state["weights_sha256"], clone(self)
        embedder._checkpoint = None
        if not callable(self.weights):
            path = lookup_weights_path(sha256)
            embedder.weights = path or self.weights
            embedder.revision = None if path else self.revision or saved_state.get("commit")
        self.share_state(embedder.fit())
        if not callable(self.weights) and self._weights_sha256 != sha256:
            raise FxError(f"{self.weights} has other weights than this embedder was saved with")

    def _get_feature_parameters(self) -> dict[str, object]:
        runtime_keys = ("device", "batch_size", "precision")
        return {
            k: to_builtin(v) for k, v in self.get_params(False).items() if k not in runtime_keys
        }

    def _capture_checkpoint(self) -> None:
        checkpoint_fields = dict(self._state), dict(self._buffers), self._network
        self._checkpoint = _Checkpoint(self._get_feature_parameters(), *checkpoint_fields)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: object) -> None:
        super()._load_from_state_dict(state, prefix, *args)
        if self._state and not self._load_state_dict_post_hooks:  # The network is loaded next.
            self.register_load_state_dict_post_hook(_capture_checkpoint_hook)

    def __sklearn_clone__(self) -> Self:
        embedder = super().__sklearn_clone__()
        if self._is_unversioned:
            embedder._is_unversioned = True
        if self._checkpoint is not None:
            has_same_weights = self.weights == self._checkpoint.parameters["weights"]
            memo = {id(self.weights): embedder.weights} if has_same_weights else {}
            embedder._checkpoint = copy.deepcopy(self._checkpoint, memo)
        return embedder

    def _is_dtype_accurate(self, dtype: torch.dtype) -> bool:
        """Return whether the features in `dtype` match float32. The result is cached."""
        device = self._get_compute_device()

        def compare_precisions() -> bool:
            with use_full_precision(device):
                try:
                    expected = self._embed_probe_samples(self._get_inference_network(torch.float32))
                    actual = self._embed_probe_samples(self._get_inference_network(dtype))
                except (RuntimeError, DecodeError):  # an unsupported `dtype`, or Pillow's limit
                    return False
            return bool(torch.cosine_similarity(expected, actual).min() >= MIN_PROBE_COSINE)

        return _get_cached_value(self._network, ("probe", dtype, device), compare_precisions)

    def _embed_probe_samples(self, network: nn.Module) -> Tensor:
        """Return the features that `network` computes for a few fixed samples."""
        raise NotImplementedError

    def _run_batches(self, forward: Callable[[Any], Tensor], batches: Sequence[Any]) -> Tensor:
        """Concatenate `forward` of each batch, or of slices of it if memory runs out.

        On the CPU, each core takes whole batches. On a GPU, nothing synchronizes.
        """
        device = self._get_compute_device()

        def run_batch(batch: Any) -> Tensor:
            with use_full_precision(device):
                parts = retry_on_oom(lambda rows: forward(batch[rows]), len(batch))
                return concatenate_rows(list(parts))

        is_parallel = device == CPU and len(batches) > 1
        with self._translate_oom_error():
            outputs = parallel_map(run_batch, batches, enabled=is_parallel, prefetch=len(batches))
            return torch.cat(list(outputs)) if batches else torch.empty(0, device=CPU)

    def _get_inference_network(self, dtype: torch.dtype) -> nn.Module:
        device = self._get_compute_device()
        copy_network = partial(self._network.copy_for_inference, dtype, device)
        return _get_cached_value(self._network, (dtype, device), copy_network)

    @property
    def _embedding_dim(self) -> int:
        return self._n_features


def _capture_checkpoint_hook(embedder: NetworkEmbedder, incompatible_keys: object) -> None:
    if embedder._state:
        embedder._capture_checkpoint()


def _get_cached_value[T](network: FrozenNetwork, key: Hashable, factory: Callable[[], T]) -> T:
    """Cache `factory()` until the weights move or change, outside the model so that it pickles."""
    tensor_versions = [(t.data_ptr(), get_tensor_version(t)) for t in network.iter_tensors()]
    with _cache_lock:
        cache_entries = _network_cache.setdefault(network, {})
        if key not in cache_entries or cache_entries[key][0] != tensor_versions:
            cache_entries[key] = (tensor_versions, factory())
        return cache_entries[key][1]
