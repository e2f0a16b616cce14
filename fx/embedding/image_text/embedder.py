"""Embedding of images and texts in one space, with CLIP, SigLIP or SigLIP 2."""

import os
import warnings
from collections.abc import Sequence
from typing import Any, Literal, cast

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fx.core.parameters import Count, Device
from fx.core.state import Fitted
from fx.embedding.base import require_row_order
from fx.embedding.image.base import PixelRangeChoice
from fx.embedding.image.network_embedder import ImageNetworkEmbedder
from fx.embedding.image.pretrained import PretrainedFiles, create_pretrained_model
from fx.embedding.image.weights import IMAGE_TEXT_TYPES, IMAGE_TEXT_WEIGHTS, load_image_config
from fx.embedding.image_text.labels import DEFAULT_TEMPLATE, list_labels, make_prompts
from fx.embedding.image_text.tokenization import TOKENIZER_FILES, create_tokenizer, read_tokenizer
from fx.embedding.image_text.towers import Towers
from fx.embedding.text.batching import batch_by_length, pad_tokens
from fx.exceptions import FxError
from fx.formatting import replace_surrogates
from fx.io.item_results import format_notices
from fx.runtime.arrays import to_tensor
from fx.runtime.devices import CPU
from fx.runtime.optional_dependencies import import_optional
from fx.runtime.parallel import get_worker_count
from fx.runtime.transfers import upload_tensor
from fx.typing import DataLike, JsonDict

_CPU_TOKENS, _GPU_TOKENS = 800, 32_768  # per batch
_CPU_PATCHES = 1600  # per batch
_PADDING_ID = 0  # CLIP's attention is causal, so tokens after the EOS have no effect.
_WINDOW_SIZE = 8192  # texts that are tokenized and sorted together
_MAX_CHARACTERS_PER_TOKEN = 100  # Longer texts are truncated before tokenization.
_PROBE_TEXTS = ("a yellow flower", "a photo of two people who ride bicycles along a canal.", "ok")


class ImageTextEmbedder(ImageNetworkEmbedder):
    """A frozen CLIP, SigLIP or SigLIP 2 model. It needs the extra `text`, and no `fit`.

    `transform` takes images as `ImageEmbedder` does, and `transform_texts` embeds texts in the same
    space. No code from the hub is ever run.

    Args:
        weights: A transformers model's name on the Hugging Face hub, or its directory.
        revision: The commit, branch or tag of a model on the hub.
        normalize: Scale each embedding to unit L2 norm, so that dot products are cosines.
        resize: crop follows the model's own processor; pad fits the entire image on white.
        pixel_range: The black and white levels of images with over 8 bits: two numbers; collection
            for the range of all images; or image for the range of each image.
        precision: auto is float16 on a GPU and bfloat16 on a CPU that has it, if the features
            stay the same; or float32.
        batch_size: Images per batch on a GPU, 128 by default; halved if memory runs out.
        device: Where to run: cpu or cuda. auto keeps the module on the CPU, and embeds on a GPU.

    Attributes:
        settings_: The settings that determine the features.
        precision_: The compute dtype of `transform` and `transform_texts`.

    Examples:
        >>> from sklearn.datasets import load_sample_images
        >>> paths = load_sample_images().filenames
        >>> embedder = fx.ImageTextEmbedder()
        >>> (embedder.transform(paths) @ embedder.transform_texts(["a flower"]).T).shape
        (2, 1)
        >>> len(embedder.classify(paths, ["a temple", "a flower"]))
        2
    """

    layer = None
    pooling = None

    weights: str
    _network: Towers
    _tokenizer_json: Tensor
    _tokenizer_cache: tuple[Tensor | None, Any] = (None, None)  # the JSON, and its tokenizer
    _tokenizer_options = Fitted[JsonDict]()
    _config = Fitted[JsonDict]()

    def __init__(
        self,
        weights: str = IMAGE_TEXT_WEIGHTS,
        *,
        revision: str | None = None,
        normalize: bool = True,
        resize: Literal["crop", "pad"] = "crop",
        pixel_range: PixelRangeChoice = "collection",
        precision: Literal["auto", "float32"] = "auto",
        batch_size: Count | None = None,
        device: Device = "auto",
    ) -> None:
        super().__init__()
        self.weights = weights
        self.revision = revision
        self.normalize = normalize
        self.resize = resize
        self.pixel_range = pixel_range
        self.precision = precision
        self.batch_size = batch_size
        self.device = device

    def transform_texts(self, texts: DataLike) -> np.ndarray:
        """Return one row for each of a list or column of texts. Warn if any are truncated."""
        self.ensure_ready()
        positions: dict[str, int] = {}
        indices = [positions.setdefault(text, len(positions)) for text in _validate_texts(texts)]
        unique_texts = list(positions)
        features = np.empty((len(unique_texts), self._embedding_dim), np.float32)
        is_truncated = np.zeros(len(unique_texts), bool)
        dtype = getattr(torch, self.precision_)
        for start in range(0, len(unique_texts), _WINDOW_SIZE):
            window = slice(start, start + _WINDOW_SIZE)
            tokens, is_truncated[window] = self._encode_texts(unique_texts[window])
            features[window] = self._embed_token_lists(tokens, dtype)
            if dtype == torch.float16 and not np.isfinite(features[window]).all():
                features[window] = self._embed_token_lists(tokens, torch.float32)
        notice = f"were cut to {self._network.max_length} tokens"
        notices = {f"row {row}": [notice] for row in np.flatnonzero(is_truncated[indices])}
        for line in format_notices(notices, len(indices), "texts"):
            warnings.warn(line, stacklevel=2)
        return features[indices]

    def classify(
        self, images: DataLike, labels: Sequence[str], *, template: str = DEFAULT_TEMPLATE
    ) -> np.ndarray:
        """Return the most probable of `labels` for each image. `template` describes a label."""
        make_prompts(labels := list_labels(labels), template)  # Validate before the slow step.
        scores = self.score_labels(self.transform(images), labels, template=template)
        return np.array(labels, object)[scores.to_numpy().argmax(axis=1)]

    def score_labels(
        self, embeddings: DataLike, labels: Sequence[str], *, template: str = DEFAULT_TEMPLATE
    ) -> pd.DataFrame:
        """Return each label's probability for the output of `transform`. Each row sums to 1."""
        self.ensure_ready()
        x, labels = to_tensor(embeddings).detach().to(CPU, torch.float32), list_labels(labels)
        if x.shape[1:] != (self._embedding_dim,):
            raise FxError(
                f"embeddings should have shape (images, {self._embedding_dim}), as transform "
                f"returns them; got {tuple(x.shape)}"
            )
        prompts = torch.from_numpy(self.transform_texts(make_prompts(labels, template)))
        scale = self._network.module.logit_scale.exp().cpu()
        logits = scale * (F.normalize(x) @ F.normalize(prompts).T)
        return pd.DataFrame(logits.softmax(dim=1).numpy(), columns=labels)

    def tokenize(self, texts: DataLike) -> Tensor:
        """Return padded token IDs for `forward_tokens`, of shape (texts, tokens)."""
        self.ensure_ready()
        tokens, _ = self._encode_texts(_validate_texts(texts))
        return pad_tokens(tokens, _PADDING_ID).to(self.device_)

    def forward_tokens(self, tokens: Tensor) -> Tensor:
        """Embed the output of `tokenize`, in one float32 batch."""
        self.ensure_ready()
        return self._pool_maps([self._network.embed_tokens(tokens)])

    def create_tokenizer(self) -> Any:
        """Return a new `tokenizers.Tokenizer` that normalizes and truncates as this model does."""
        self.ensure_ready()
        json_bytes, network = self._tokenizer_json.cpu().numpy().tobytes(), self._network
        # SigLIP attends to its padding and pools the last position, so the length is fixed.
        options, is_fixed = self._tokenizer_options, not network.is_clip
        return create_tokenizer(json_bytes, options, network.max_length, pads=is_fixed)

    def _encode_texts(self, texts: Sequence[str]) -> tuple[list[list[int]], list[bool]]:
        """Return the token IDs of each text, and whether it was truncated."""
        if self._tokenizer_cache[0] is not self._tokenizer_json:
            self._tokenizer_cache = self._tokenizer_json, self.create_tokenizer()
        limit = _MAX_CHARACTERS_PER_TOKEN * self._network.max_length
        encodings = self._tokenizer_cache[1].encode_batch_fast([text[:limit] for text in texts])
        pairs = zip(encodings, texts, strict=True)
        is_truncated = [bool(encoding.overflowing) or len(text) > limit for encoding, text in pairs]
        return [encoding.ids for encoding in encodings], is_truncated

    def _embed_token_lists(self, tokens: list[list[int]], dtype: torch.dtype) -> np.ndarray:
        """Embed `tokens` in batches of similar length, which minimizes padding."""
        device = self._get_compute_device()
        network = cast(Towers, self._get_inference_network(dtype))
        max_tokens = _GPU_TOKENS
        if device == CPU:  # Give every core a batch.
            max_tokens = min(_CPU_TOKENS, sum(map(len, tokens)) // get_worker_count() + 128)
        batches, rows = batch_by_length(tokens, max_tokens, _PADDING_ID)
        features = self._run_batches(
            lambda x: self._pool_maps([network.embed_tokens(upload_tensor(x, device))]), batches
        )
        return features.cpu()[rows].numpy()

    def _load_state(self, X: object) -> None:
        import_optional("transformers", "text")
        name = os.fspath(self.weights)
        _check_model_type(name, load_image_config(name, self.revision).get("model_type"))
        files = PretrainedFiles.from_name(name, self.revision, TOKENIZER_FILES)
        self._commit, self._config = files.commit, files.read_config()
        self._store_settings(files.compute_weights_sha256(), files.read_preprocessing())
        json_bytes, self._tokenizer_options = read_tokenizer(files)
        self._set_buffers(tokenizer_json=torch.frombuffer(bytearray(json_bytes), dtype=torch.uint8))
        model = create_pretrained_model(self._config, files)
        if (side := self._preprocessing.side) != (
            expected := model.config.vision_config.image_size
        ):
            raise FxError(f"{name} resizes images to {side} pixels, but has image_size={expected}")
        self._network = Towers(model)
        projection = model.text_projection if self._network.is_clip else model.text_model.head
        self._n_features = projection.out_features

    def _build_modules(self) -> None:
        self._network = Towers(create_pretrained_model(self._config))

    def _embed_probe_samples(self, network: nn.Module) -> Tensor:
        tokens = self.tokenize(_PROBE_TEXTS).to(self._get_compute_device())
        text_features = cast(Towers, network).embed_tokens(tokens)
        return torch.cat([super()._embed_probe_samples(network), text_features])

    @property
    def _cpu_batch_size(self) -> int:
        """Enough patches to amortize the packing of each weight matrix in a product."""
        return max(1, min(16, _CPU_PATCHES // self._network.patch_count))


def _check_model_type(name: str, model_type: str | None) -> None:
    if model_type == "siglip2":
        raise FxError(
            f"{name} is a NaFlex model, whose variable resolution fx does not apply: choose a "
            "SigLIP 2 of fixed resolution, such as google/siglip2-base-patch16-224"
        )
    if model_type not in IMAGE_TEXT_TYPES:
        raise FxError(
            f"{name} is not a CLIP or SigLIP model in transformers' format: its config.json has "
            f"model_type={model_type!r}. Try {IMAGE_TEXT_WEIGHTS}"
        )


def _validate_texts(texts: Any) -> list[str]:
    if isinstance(texts, str | bytes | os.PathLike) or getattr(texts, "ndim", 1) != 1:
        raise FxError("texts should be a list or a column of texts, not one text or a table")
    texts = texts.to_pylist() if hasattr(texts, "to_pylist") else list(require_row_order(texts))
    for row, text in enumerate(texts):
        if not isinstance(text, str):
            raise FxError(f"texts, row {row} is not a text: {text!r:.40}")
    return [*map(replace_surrogates, texts)]
