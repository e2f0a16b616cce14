"""The ONNX inputs of embedders: images, waveforms or token IDs, with examples to verify them."""

import warnings
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fx.embedding.text.network import PADDING_ID
from fx.runtime.optional_dependencies import import_optional
from fx.typing import JsonDict

type Example = Any  # a batch of items

_EXAMPLE_TEXTS = (
    ["a red fox", "two brown hens", "ok"],
    ["The committee met on Tuesday, and put off the vote. " * 60],
    ["Call 0800 123 456 NOW!!", "a", "Der Zug fährt um acht.", "a yellow flower"],
)


class ItemInputs:
    """How a graph passes items to `embedder`. `axes` names the dynamic axes of each input."""

    tokenizer: Any = None
    note = ""

    def __init__(self, embedder: Any, axes: dict[str, dict[int, str]]) -> None:
        self.embedder, self.axes = embedder, axes
        self.metadata: JsonDict = {}

    def make_examples(self) -> list[Example]:
        """Return batches of several shapes: the first for tracing, the others for verification."""
        raise NotImplementedError

    def to_tensors(self, example: Example) -> tuple[Tensor, ...]:
        return (example,)

    def embed_tensors(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """Compute the features in the graph."""
        return self.embedder(x)

    def compute_reference(self, example: Example) -> np.ndarray:
        """Compute the features as fx does for its users."""
        return np.asarray(self.embedder.transform(example))


class ImageInputs(ItemInputs):
    """uint8 RGB images of any size, channels last."""

    def __init__(self, embedder: Any) -> None:
        super().__init__(embedder, {"images": {0: "batch", 1: "height", 2: "width"}})

    def make_examples(self) -> list[Example]:
        generator = torch.Generator().manual_seed(0)
        shapes = [(3, 260, 330), (1, 401, 250), (2, 90, 131)]
        noise = ((torch.rand(n, 3, 12, 12, generator=generator), size) for n, *size in shapes)
        images = (F.interpolate(x, size, mode="bilinear") for x, size in noise)
        return [(255 * x).byte().permute(0, 2, 3, 1).contiguous() for x in images]

    def embed_tensors(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return self.embedder(x.permute(0, 3, 1, 2))

    def compute_reference(self, example: Example) -> np.ndarray:
        return super().compute_reference(example.permute(0, 3, 1, 2) / 255)


class WaveformInputs(ItemInputs):
    """Mono clips of one length, at the embedder's sample rate."""

    def __init__(self, embedder: Any) -> None:
        super().__init__(embedder, {"waveforms": {0: "batch", 1: "samples"}})
        self.metadata["sample_rate"] = self.sample_rate = embedder.settings_["sample_rate"]
        self.note = f", at {self.sample_rate} Hz"

    def make_examples(self) -> list[Example]:
        generator = torch.Generator().manual_seed(0)
        seconds = max(0.5, 12 * self.embedder.settings_["hop"] / self.sample_rate)
        shapes = [(3, seconds), (1, 2.7 * seconds), (2, seconds / 9)]
        noise = (torch.randn(n, int(s * self.sample_rate), generator=generator) for n, s in shapes)
        return [x * torch.linspace(0.01, 0.3, x.shape[1]) for x in noise]


class TokenInputs(ItemInputs):
    """The token IDs that `tokenizer` gives, for the text tower of an `ImageTextEmbedder`."""

    def __init__(self, embedder: Any) -> None:
        self.tokenizer = tokenizer = embedder.create_tokenizer()
        axes = {0: "batch"} if tokenizer.padding else {0: "batch", 1: "tokens"}
        super().__init__(embedder, {"input_ids": axes})
        if not tokenizer.padding:  # The network ignores the padding, so any valid ID serves.
            tokenizer.enable_padding(pad_id=0, pad_token=tokenizer.id_to_token(0))
        self.note = f", of texts cut to {tokenizer.truncation['max_length']} tokens"

    def make_examples(self) -> list[Example]:
        return list(_EXAMPLE_TEXTS)

    def to_tensors(self, example: Example) -> tuple[Tensor, ...]:
        encodings = self.tokenizer.encode_batch(example)
        columns = [e.ids for e in encodings], [e.attention_mask for e in encodings]
        return tuple(map(torch.tensor, columns[: len(self.axes)]))

    def embed_tensors(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return self.embedder.forward_tokens(x)

    def compute_reference(self, example: Example) -> np.ndarray:
        return self.embedder.transform_texts(example)


class SentenceInputs(TokenInputs):
    """Token IDs and their attention mask, for a `TextEmbedder`. The tokenizer adds its prompt."""

    def __init__(self, embedder: Any) -> None:
        super().__init__(embedder)
        self.axes["attention_mask"] = self.axes["input_ids"]
        if prompt := embedder.settings_["prompt"]:
            normalizers = import_optional("tokenizers", "text").normalizers
            steps = [normalizers.Prepend(prompt), self.tokenizer.normalizer]
            self.tokenizer.normalizer = normalizers.Sequence([s for s in steps if s is not None])
        if embedder.settings_.get("long_texts") == "mean":
            warnings.warn(
                f"the exported tokenizer cuts texts to {embedder.max_length_} tokens, whereas "
                "this model averages the passages of longer texts",
                stacklevel=2,
            )

    def embed_tensors(self, x: Tensor, mask: Tensor | None) -> Tensor:
        assert mask is not None
        return self.embedder(x.where(mask != 0, PADDING_ID))

    def compute_reference(self, example: Example) -> np.ndarray:
        """Truncate, as the exported tokenizer does."""
        return self.embedder(self.embedder.tokenize(example)).numpy()


INPUTS_BY_MODALITY = {"images": ImageInputs, "sounds": WaveformInputs, "texts": SentenceInputs}
