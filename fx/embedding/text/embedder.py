"""Text embedding with a sentence-transformers model."""

import copy
import hashlib
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from pydantic import Field
from sklearn.base import clone
from torch import Tensor, nn

from fx.core.parameters import Device
from fx.core.source import Source
from fx.core.state import Fitted
from fx.embedding.base import ResultStream, require_row_order
from fx.embedding.network_embedder import NetworkEmbedder
from fx.embedding.text.batching import PassageBatches, pad_tokens
from fx.embedding.text.config import SentenceModelConfig, read_model_config
from fx.embedding.text.download import find_sentence_model
from fx.embedding.text.network import SentenceNetwork, create_transformer
from fx.embedding.text.passages import MAX_CHARACTERS_PER_TOKEN, Passage, PassageSplitter
from fx.embedding.text.tokenizer import StoredTokenizer, load_tokenizer
from fx.exceptions import FxError
from fx.formatting import format_list, replace_surrogates
from fx.io.item_results import ItemResult
from fx.runtime.devices import CPU
from fx.runtime.optional_dependencies import import_optional
from fx.runtime.parallel import parallel_map
from fx.runtime.transfers import AsyncDownload, prefetch_items, upload_tensor
from fx.typing import DataLike, JsonDict

DEFAULT_WEIGHTS = "sentence-transformers/all-MiniLM-L6-v2"

_CPU_TOKENS, _GPU_TOKENS = 512, 32_768  # per batch; CPU activations then fit in cache
_WINDOW_CHARACTERS = 1 << 19  # also the maximum work that an interrupted job loses
_UNKNOWN_NOTICE = (
    "have mostly tokens that the model does not know, which all embed alike; a multilingual model "
    "such as paraphrase-multilingual-MiniLM-L12-v2 knows more"
)
_TRUNCATED_OUTPUT_WARNING = (
    "the output truncates long texts, and so do its new rows: add --overwrite to embed whole "
    "texts, or --long-texts truncate to silence this"
)
_PROBE_TEXTS = (
    "ok",
    "Call 0800 123 456 NOW to claim your £250 prize!!",
    "The committee met on Tuesday, and put off the vote until the auditors had reported.",
    "Der Zug fährt um acht. 火车八点出发。",
)


class _Window(NamedTuple):
    """The unique texts of a window of the input."""

    passages: PassageBatches
    notices: list[tuple[str, ...]]
    inverse_indices: list[int]  # index of each input text among the unique texts


class TextEmbedder(NetworkEmbedder):
    """A frozen sentence-transformers model. It needs the extra `text`, and no `fit`.

    Pooling, normalization, maximum length and prompts come from the model's configuration.
    `transform` takes a list or a column of texts.

    Args:
        weights: A model's name on the Hugging Face hub, or its directory.
        revision: The commit, branch or tag of a model on the hub.
        prompt: Text to put before each text, such as "query: " for E5.
        prompt_name: One of the model's own prompts; by default the one that it names, if any.
        max_length: The most tokens that the network reads at once; by default the model's limit.
        long_texts: For a text beyond `max_length`, mean averages the features of its passages,
            weighted by their token counts; truncate reads only the first tokens, and warns.
        precision: auto is float16 on a GPU and bfloat16 on a CPU that has it, if the features
            stay the same; or float32.
        device: Where to run: cpu or cuda. auto keeps the module on the CPU, and embeds on a GPU.

    Attributes:
        max_length_: The most tokens that the network reads at once.
        settings_: The settings that determine the features.
        precision_: The compute dtype of `transform`.

    Examples:
        >>> len(fx.TextEmbedder().transform(["a red fox", "a brown hen"]))
        2
    """

    modality = "texts"

    weights: str
    long_texts: str
    _network: SentenceNetwork
    _tokenizer_json: Tensor
    _tokenizer_cache: tuple[str, StoredTokenizer] | None = None  # with its hash
    _tokenizer_sha256 = Fitted[str]()
    _config = Fitted[JsonDict]()
    _prompt = Fitted[str]()
    _pooling = Fitted[list[str]]()
    _unpooled_tokens = Fitted[int]()
    _steps = Fitted[list[JsonDict | None]](key="after_pooling")
    # Only "mean" is stored, so that truncation has the settings that older files record.
    _long_texts = Fitted[str](default="truncate")
    max_length_ = Fitted[int]("The most tokens that the network reads at once.")

    def __init__(
        self,
        weights: str = DEFAULT_WEIGHTS,
        *,
        revision: str | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
        max_length: Annotated[int, Field(ge=4)] | None = None,
        long_texts: Literal["mean", "truncate"] = "mean",
        precision: Literal["auto", "float32"] = "auto",
        device: Device = "auto",
    ) -> None:
        super().__init__()
        self.weights = weights
        self.revision = revision
        self.prompt = prompt
        self.prompt_name = prompt_name
        self.max_length = max_length
        self.long_texts = long_texts
        self.precision = precision
        self.device = device

    def split_passages(self, texts: DataLike) -> list[list[tuple[int, int]]]:
        """Return the (start, end) offsets of each text's passages, whatever `long_texts` is.

        `text[start:end]` fits in `max_length_` with the prompt. A text that fits is one passage.
        The passages of a longer one do not overlap, and omit only the whitespace between them.
        """
        self.ensure_ready()
        splitter = self._create_splitter()
        return [
            [(passage.start, passage.end) for passage in passages]
            for window in _split_into_windows(self._validate_items(texts))
            for passages in splitter.split_texts(window)
        ]

    def tokenize(self, texts: DataLike) -> Tensor:
        """Return token IDs for `forward`, of shape (texts, tokens), truncated or padded with -1."""
        self.ensure_ready()
        return self._tokenize_batch(self._validate_items(texts)).to(self.device_)

    def create_tokenizer(self) -> Any:
        """Return a new `tokenizers.Tokenizer` that truncates at `max_length_`, without a prompt."""
        self.ensure_ready()
        return copy.deepcopy(self._tokenizer.truncating)

    def forward(self, x: Tensor | Sequence[str]) -> Tensor:
        """Embed texts as `transform` does, or the output of `tokenize`, in float32."""
        self.ensure_ready()
        if isinstance(x, Tensor):
            return self._network(x)
        window = self._tokenize_window(_GPU_TOKENS, self._validate_items(x))
        batches = window.passages.batches
        features = torch.cat([self._network(batch.to(self.device_)) for batch in batches])
        return self._average_passages(window, features)[window.inverse_indices]

    def adapt_to_dataset(self, items: Iterable[object], settings: JsonDict | None = None) -> Self:
        """Keep truncating for embeddings that were made so, and warn if `items` join them."""
        is_truncated = settings and "max_length" in settings and "long_texts" not in settings
        if not is_truncated or self.long_texts == "truncate" or self._checkpoint is not None:
            return self
        if next(iter(items), None) is not None:
            warnings.warn(_TRUNCATED_OUTPUT_WARNING, stacklevel=2)
        return clone(self).set_params(long_texts="truncate")

    def set_extra_state(self, state: Tensor) -> None:
        super().set_extra_state(state)
        if self._state:  # Older model files lack the parameter.
            self.long_texts = self._long_texts

    def embed_items(
        self, items: Iterable[str], job_size: int, precision: str | None = None
    ) -> ResultStream:
        self.ensure_ready()
        dtype = getattr(torch, precision or self.precision_)
        # On a GPU, tokenization of the next window, inference and output of the previous window
        # overlap. On the CPU, each stage already uses all cores.
        is_gpu = self._get_compute_device() != CPU
        tokenize = partial(self._tokenize_window, _GPU_TOKENS if is_gpu else _CPU_TOKENS)
        windows = parallel_map(tokenize, _split_into_windows(items), enabled=is_gpu, worker_count=1)
        transfers = ((window, self._submit_batches(window, dtype)) for window in windows)
        for window, download in prefetch_items(transfers) if is_gpu else transfers:
            features = download.wait()
            if dtype == torch.float16 and not features.isfinite().all():
                features = self._submit_batches(window, torch.float32).wait()
            vectors = self._average_passages(window, features).numpy()
            results = [*map(ItemResult, vectors, window.notices)]
            yield from map(results.__getitem__, window.inverse_indices)

    def _tokenize_window(self, max_tokens: int, texts: list[str]) -> _Window:
        indices = {text: index for index, text in enumerate(dict.fromkeys(texts))}
        splitter = self._create_splitter()
        if self._long_texts == "mean":
            passages = splitter.split_texts(list(indices))
        else:
            passages = [[passage] for passage in splitter.truncate_texts(list(indices))]
        empty_length = splitter.empty_length
        notices = [self._find_notices(parts, empty_length) for parts in passages]
        batches = PassageBatches(passages, empty_length, max_tokens)
        return _Window(batches, notices, [indices[text] for text in texts])

    def _find_notices(self, passages: list[Passage], empty_length: int) -> tuple[str, ...]:
        unknown_id = self._tokenizer.unknown_id
        unknown_count = sum(passage.token_ids.count(unknown_id) for passage in passages)
        token_count = sum(len(passage.token_ids) - empty_length for passage in passages)
        notices = (_UNKNOWN_NOTICE,) if 2 * unknown_count > token_count else ()
        if any(passage.is_truncated for passage in passages):
            return (f"were cut to {self.max_length_} tokens", *notices)
        return notices

    def _average_passages(self, window: _Window, features: Tensor) -> Tensor:
        is_normalized = self._steps[-1:] == [None]
        return window.passages.average_passages(features, should_normalize=is_normalized)

    def _submit_batches(self, window: _Window, dtype: torch.dtype) -> AsyncDownload:
        """Run the network on the batches of `window`, without synchronizing with the GPU."""
        device, network = self._get_compute_device(), self._get_inference_network(dtype)
        batches = window.passages.batches
        features = self._run_batches(lambda x: network(upload_tensor(x, device)), batches)
        return AsyncDownload(features)

    def _tokenize_batch(self, texts: Sequence[str]) -> Tensor:
        return pad_tokens([encoding.ids for encoding in self._encode_texts(texts)])

    def _encode_texts(self, texts: Sequence[str]) -> list[Any]:
        max_characters = MAX_CHARACTERS_PER_TOKEN * self._state["max_length"]
        inputs = [self._prompt + text[:max_characters] for text in texts]
        return self._tokenizer.truncating.encode_batch_fast(inputs)

    def _create_splitter(self) -> PassageSplitter:
        return PassageSplitter(self._encode_texts, self._tokenizer, self.max_length_)

    @property
    def _tokenizer(self) -> StoredTokenizer:
        if self._tokenizer_cache is None or self._tokenizer_cache[0] != self._tokenizer_sha256:
            json_bytes = self._tokenizer_json.cpu().numpy().tobytes()
            self._tokenizer_cache = self._tokenizer_sha256, StoredTokenizer(json_bytes)
        return self._tokenizer_cache[1]

    def _validate_items(self, X: Any) -> list[str]:
        if isinstance(X, str | bytes | os.PathLike):
            raise FxError("X should be a list of texts, not one text or a path")
        column = X.collect().values if isinstance(X, Source) else require_row_order(X)
        if getattr(column, "ndim", 1) == 2:
            if column.shape[1] != 1:
                raise FxError(f"X has {column.shape[1]} columns: give the one with the texts")
            column = np.asarray(column)[:, 0]
        texts = column.to_pylist() if hasattr(column, "to_pylist") else list(column)
        for row, text in enumerate(texts):
            if not isinstance(text, str) and pd.isna(text) is not True:
                raise FxError(f"X, row {row} is not a text: {text!r:.40}")
        return [replace_surrogates(text) if isinstance(text, str) else "" for text in texts]

    def _load_state(self, X: object) -> None:
        import_optional("transformers", "text")
        name = os.fspath(self.weights)
        root, self._commit = find_sentence_model(name, self.revision)
        model = read_model_config(root, name, is_strict=not self._is_unversioned)
        self._weights_sha256 = model.compute_weights_sha256()
        self._config, self._pooling, self._steps = model.config, model.pooling_modes, model.steps
        self._prompt = self._resolve_prompt(model.prompts)
        if self.long_texts == "mean":
            self._long_texts = "mean"
        self._load_tokenizer(model)
        self._unpooled_tokens = 0
        if self._prompt and not model.pools_prompt:
            [encoding] = self._encode_texts([""])
            self._unpooled_tokens = len(encoding.ids) - encoding.special_tokens_mask[-1]
        self._build_modules(model)
        self._network.load_dense_weights(model)
        with torch.no_grad():
            self._n_features = self._network(self._tokenize_batch(["a"])).shape[1]

    def _resolve_prompt(self, settings: JsonDict) -> str:
        if self.prompt is not None:
            if self.prompt_name is not None:
                raise FxError("give prompt or prompt_name, not both")
            return self.prompt
        prompts, name = settings.get("prompts") or {}, self.prompt_name
        name = name or settings.get("default_prompt_name")
        if name is not None and name not in prompts:
            raise FxError(
                f"{self.weights} has no prompt named {name!r}; it has "
                f"{format_list(list(prompts)) or 'none'}. Give the text itself as prompt"
            )
        return prompts.get(name) or ""

    def _load_tokenizer(self, model: SentenceModelConfig) -> None:
        tokenizer = load_tokenizer(model, self.weights, self.max_length)
        self.max_length_ = length = tokenizer.truncation["max_length"]
        json_bytes = bytearray(tokenizer.to_str(), "utf-8")
        self._set_buffers(tokenizer_json=torch.frombuffer(json_bytes, dtype=torch.uint8))
        # Hash the behavior, since the serialized form varies between library versions.
        tokens = [encoding.ids for encoding in tokenizer.encode_batch_fast(list(_PROBE_TEXTS))]
        vocabulary = sorted(tokenizer.get_vocab().items())
        signature = repr((vocabulary, tokens, length)).encode()
        self._tokenizer_sha256 = hashlib.sha256(signature).hexdigest()

    def _build_modules(self, model: SentenceModelConfig | None = None) -> None:
        encoder = create_transformer(self._config, model)
        self._network = SentenceNetwork(encoder, self._pooling, self._unpooled_tokens, self._steps)

    def _embed_probe_samples(self, network: nn.Module) -> Tensor:
        return network(self._tokenize_batch(_PROBE_TEXTS).to(self._get_compute_device()))


def _split_into_windows(texts: Iterable[str]) -> Iterator[list[str]]:
    window, character_count = [], 0
    for text in texts:
        window.append(text)
        if (character_count := character_count + len(text) + 10) >= _WINDOW_CHARACTERS:
            yield window
            window, character_count = [], 0
    if window:
        yield window
