"""SIFT keypoint detection, and pooling of the descriptors into one vector per image."""

import warnings
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from sklearn.base import clone
from torch import Tensor

from fx.core.parameters import Count, Device, Seed, draw_seed
from fx.core.serialization import compute_checksum
from fx.core.state import Fitted, expose_buffer
from fx.embedding.base import ResultStream
from fx.embedding.image.base import BaseImageEmbedder, PixelRangeChoice, validate_images
from fx.embedding.image.visual_words import compute_root_sift, encode_bag, encode_vlad, fit_codebook
from fx.exceptions import FxError
from fx.formatting import pluralize
from fx.io.errors import DecodeError
from fx.io.image_decoding import decode_image
from fx.io.item_results import ItemResult
from fx.runtime.devices import resolve_device, use_full_precision
from fx.runtime.optional_dependencies import import_optional
from fx.runtime.parallel import SharedSetting, get_worker_count, parallel_map
from fx.typing import DataLike

MAX_IMAGES = 2000
"""Maximum number of images to learn visual words from. Their descriptors are held in memory."""

_DESCRIPTORS_PER_WORD = 1000
_NO_KEYPOINTS_NOTICE = "have no keypoints, and so zeros as features"
_EMPTY_DESCRIPTORS = np.empty((0, 128), np.uint8)
_opencv_threads = SharedSetting()


@dataclass(frozen=True)
class Keypoints:
    """An image's keypoints, in the pixels of the upright image at its full size.

    Attributes:
        points: x and y, shape (keypoints, 2). The center of the top left pixel is (0, 0).
        sizes: The diameter of each keypoint's neighborhood.
        angles: The orientation in degrees, clockwise from the x axis.
        histograms: OpenCV's descriptors, uint8 of shape (keypoints, 128).
        remarks: Notices about the file, such as pages that were not read.
    """

    points: np.ndarray
    sizes: np.ndarray
    angles: np.ndarray
    histograms: np.ndarray
    remarks: set[str] = field(default_factory=set)

    @property
    def descriptors(self) -> np.ndarray:
        """The RootSIFT descriptors: unit vectors, to be compared by Euclidean distance."""
        return compute_root_sift(torch.from_numpy(self.histograms)).numpy()


class SIFT(BaseImageEmbedder):
    """SIFT descriptors, pooled over learned visual words. It needs the extra `sift`.

    OpenCV finds and describes the keypoints. The methods take what `ImageEmbedder` takes. An
    image without keypoints gives zeros, and a warning counts those. There is no gradient.

    Args:
        n_words: How many visual words to learn.
        pooling: vlad gives 128 features for each word; bag gives one.
        max_side: Shrink an image whose longer side has more pixels than this.
        max_keypoints: Keep about this many of an image's keypoints, the strongest.
        pixel_range: The black and white levels of images with over 8 bits: two numbers; collection
            for the range of all images; or image for the range of each image.
        random_state: The seed for the sample of descriptors and for k-means.
        device: Where to learn and count the words: cpu or cuda. auto is the CPU, as for OpenCV.

    Attributes:
        words_: The visual words, shape (words, 128).
        settings_: The settings that determine the features.
        precision_: The compute dtype of `transform`.

    Examples:
        >>> from sklearn.datasets import load_sample_images
        >>> paths = load_sample_images().filenames
        >>> fx.SIFT(8).fit_transform(paths).shape
        (2, 1024)
    """

    requires_fit = True
    not_exportable = "OpenCV finds its keypoints"

    _words: Tensor
    _words_sha256 = Fitted[str]()
    _pooling = Fitted[str]()
    _limits = Fitted[list[int]]()

    def __init__(
        self,
        n_words: Annotated[int, Field(ge=1, le=16_384)] = 64,
        *,
        pooling: Literal["vlad", "bag"] = "vlad",
        max_side: Annotated[int, Field(ge=16, le=8192)] = 1024,
        max_keypoints: Count = 4000,
        pixel_range: PixelRangeChoice = "collection",
        random_state: Seed = 0,
        device: Device = "auto",
    ) -> None:
        super().__init__()
        self.n_words = n_words
        self.pooling = pooling
        self.max_side = max_side
        self.max_keypoints = max_keypoints
        self.pixel_range = pixel_range
        self.random_state = random_state
        self.device = device

    words_ = expose_buffer("_words", "The visual words, shape (n_words, 128).")

    def fit(self, X: DataLike | None = None, y: object = None) -> Self:
        """Learn the visual words from the images in `X`, or from a sample of 2,000."""
        self._fit_vocabulary(self._validate_items(X))
        return self

    def fit_transform(self, X: DataLike, y: object = None) -> Any:
        """Fit and transform `X`, detecting each image's keypoints only once."""
        items = self._validate_items(X)
        cache = self._fit_vocabulary(items)

        def get_keypoints(row: int) -> Keypoints | DecodeError:
            return cache.pop(row, None) or self._detect_keypoints(items[row])

        results = self._embed_keypoints(get_keypoints, range(len(items)))
        return self._stack_rows(self._unwrap_results(results, len(items)), X)

    def fit_readable_items(self, items: Sequence[object]) -> Self:
        """Fit on `items`, and skip unreadable files with a warning."""
        self._fit_vocabulary(items, strict=False)
        return self

    def keypoints(self, X: DataLike) -> list[Keypoints]:
        """Return the keypoints and descriptors of each image. This needs no `fit`."""
        self.check_parameters()
        items, detector = self._validate_items(X), self
        if not self._state:
            detector = clone(self)
            detector._limits = self._requested_limits
            detector._store_pixel_range()
        detect = detector.adapt_to_dataset(items)._detect_keypoints
        results = _map_images(lambda item: _wrap_result(detect(item)), items)
        return list(self._unwrap_results(results, len(items)))

    def forward(self, x: Tensor) -> Tensor:
        """Return the features of `x`, of shape (rows, channels, height, width)."""
        return self.transform(x)

    def embed_items(
        self, items: Iterable[object], job_size: int, precision: str | None = None
    ) -> ResultStream:
        self.ensure_ready()
        yield from self._embed_keypoints(self._detect_keypoints, items)

    def _fit_vocabulary(self, items: Sequence[object], strict: bool = True) -> dict[int, Keypoints]:
        """Learn the visual words, and return the detected keypoints by row index."""
        cache: dict[int, Keypoints] = {}

        def fit_state() -> None:
            rng = np.random.default_rng(seed := draw_seed(self.random_state))
            rows = np.sort(rng.permutation(len(items))[:MAX_IMAGES]).tolist()
            self._limits, self._pooling = self._requested_limits, self.pooling
            self._store_pixel_range(items)
            for row, result in _map_images(lambda i: (i, self._detect_keypoints(items[i])), rows):
                if isinstance(result, Keypoints):
                    cache[row] = result
                elif strict:
                    raise result.attach_row(row)
                else:
                    warnings.warn(f"{result}; it is left out", stacklevel=1)
            x = np.concatenate([_EMPTY_DESCRIPTORS, *(k.histograms for k in cache.values())])
            if len(x) < self.n_words:
                raise FxError(
                    f"the images have {pluralize(len(x), 'keypoint')} in all, too few to "
                    f"learn n_words={self.n_words} from"
                )
            sample_size = min(_DESCRIPTORS_PER_WORD * self.n_words, 1_000_000)
            sample = torch.from_numpy(x[rng.permutation(len(x))[:sample_size]])
            device = resolve_device("cpu" if self.device == "auto" else self.device)
            with use_full_precision(device), self._translate_oom_error():
                words = fit_codebook(compute_root_sift(sample.to(device)), self.n_words, seed)
            self._set_buffers(words=words.cpu())
            self._words_sha256 = compute_checksum("", {"words": self._words})

        self._reload_state(fit_state)
        return cache

    def _detect_keypoints(self, item: object) -> Keypoints | DecodeError:
        max_side, max_keypoints = self._limits
        cv2 = import_optional("cv2", "sift")
        try:
            image = decode_image(item, max_side // 2, self._pixel_range, notices := set[str]())
        except DecodeError as error:
            return error
        full_size, image = np.array(image.info.get("full_size", image.size)), image.convert("L")
        if max(image.size) > max_side:
            size = np.maximum(1, (full_size * max_side / full_size.max()).round()).astype(int)
            image = image.resize(tuple(size.tolist()), Image.Resampling.LANCZOS)
        # OpenCV's defaults, plus precise upscaling: the default upscaling shifts all keypoints.
        detector = cv2.SIFT_create(max_keypoints, 3, 0.04, 10, 1.6, cv2.CV_8U, True)
        keypoints, histograms = detector.detectAndCompute(np.asarray(image), None)
        records = [(*k.pt, k.size, k.angle) for k in keypoints]
        geometry = np.array(records, np.float32).reshape(-1, 4)
        scale = (full_size / image.size).astype(np.float32)
        points, diameters = (geometry[:, :2] + 0.5) * scale - 0.5, geometry[:, 2] * scale.mean()
        histograms = _EMPTY_DESCRIPTORS if histograms is None else histograms
        return Keypoints(points, diameters, geometry[:, 3], histograms, notices)

    def _embed_keypoints[T](
        self, detect: Callable[[T], Keypoints | DecodeError], items: Iterable[T]
    ) -> ResultStream:
        for result in _map_images(detect, items):
            yield result if isinstance(result, DecodeError) else self._pool_descriptors(result)

    def _pool_descriptors(self, keypoints: Keypoints) -> ItemResult:
        with use_full_precision(self.device_):
            x = compute_root_sift(torch.from_numpy(keypoints.histograms).to(self.device_))
            vector = (encode_vlad if self._pooling == "vlad" else encode_bag)(x, self._words)
        notices = [*keypoints.remarks, *[_NO_KEYPOINTS_NOTICE] * (not len(x))]
        return ItemResult(vector.cpu().numpy(), notices)

    def _validate_items(self, X: DataLike | None) -> Sequence[object]:
        if X is None:
            raise FxError("SIFT learns its words from images: give them to fit")
        images = validate_images(X)
        if not isinstance(images, Tensor):
            return images
        pixels = images if images.dtype == torch.uint8 else (images * 255).round().clamp(0, 255)
        return list(pixels.to("cpu", torch.uint8).permute(0, 2, 3, 1).squeeze(3).numpy())

    @property
    def _requested_limits(self) -> list[int]:
        return [int(self.max_side), int(self.max_keypoints)]

    @property
    def _embedding_dim(self) -> int:
        return self._words.numel() if self._pooling == "vlad" else len(self._words)


def _wrap_result(result: Any) -> ItemResult | DecodeError:
    return result if isinstance(result, DecodeError) else ItemResult(result, result.remarks)


def _map_images[T, R](function: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """Map `function` with one image per core, which is much faster than OpenCV's threading."""
    cv2 = import_optional("cv2", "sift")

    def disable_threading(stack: ExitStack) -> None:
        if (thread_count := cv2.getNumThreads()) > 1:
            stack.callback(cv2.setNumThreads, thread_count)
            cv2.setNumThreads(1)

    with _opencv_threads.apply_override(disable_threading):
        yield from parallel_map(function, items, prefetch=2 * get_worker_count())
