"""Image preprocessing that matches the training of pretrained weights."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import SymInt, Tensor

from fx.core.parameters import to_builtin
from fx.exceptions import FxError
from fx.io.image_decoding import PixelRange, decode_image
from fx.io.resizing import crop_square_rgbx, pad_to_square, view_rgbx
from fx.typing import JsonDict

_WHITE = (255, 255, 255)


@dataclass(frozen=True)
class Preprocessing:
    """A short-side resize and center crop or, if `padded`, a letterbox on white.

    `squashed` scales both sides to `short_side` before the crop, and `bordered` scales the long
    side to it. `fill` is the color of the area that the scaled image does not cover.
    `floors_offset` marks transformers' crop, whose offset is rounded down and not half to even.
    """

    side: int = 224
    short_side: int = 256
    interpolation: str = "bilinear"
    mean: Sequence[float] = (0.485, 0.456, 0.406)
    std: Sequence[float] = (0.229, 0.224, 0.225)
    padded: bool = False
    squashed: bool = False
    bordered: bool = False
    fill: Sequence[int] | None = None
    floors_offset: bool = False

    @classmethod
    def from_timm_config(cls, config: JsonDict, side: int | None = None) -> Self:
        """Create from a timm `pretrained_cfg`, at its native size or at `side`."""
        side, mode = side or config["input_size"][-1], config.get("crop_mode") or "center"
        if mode not in ("center", "squash", "border"):
            raise FxError(f"the model's configuration has an unknown crop_mode, {mode!r}")
        short_side = int(side / config.get("crop_pct", 0.875))
        fill = [round(255 * value) if mode == "border" else 0 for value in config["mean"]]
        return cls(
            side,
            short_side,
            config.get("interpolation", "bicubic"),
            config["mean"],
            config["std"],
            squashed=mode == "squash",
            bordered=mode == "border",
            fill=fill if mode == "border" or short_side < side else None,
        )

    def to_dict(self) -> JsonDict:
        """Return the recorded settings. Unused options are omitted, so that old outputs match."""
        extra_keys = ("squashed", "bordered", "fill", "floors_offset")
        return {k: v for k, v in to_builtin(asdict(self)).items() if k not in extra_keys or v}

    def load_pixels(
        self, item: object, pixel_range: PixelRange = None, notices: set[str] | None = None
    ) -> np.ndarray:
        """Decode and resize `item` to uint8 RGBX of shape (side, side, 4)."""
        # CLIP is sensitive to JPEG's reduced decoding: it needs more pixels for a cosine of 0.999.
        min_size = 2 * self.short_side if self.floors_offset else self.short_side
        image = decode_image(item, min_size, pixel_range, notices)
        if not (self.padded or self.fill):
            if self.floors_offset and "full_size" in image.info:
                return view_rgbx(self._crop_reduced_image(image))
            sides = (self.side, self.short_side)
            options = {"ignore_aspect": self.squashed, "floor_offset": self.floors_offset}
            return crop_square_rgbx(image, *sides, self.interpolation, **options)
        size, resample = self._scale_size(image.size), Image.Resampling[self.interpolation.upper()]
        return view_rgbx(pad_to_square(image, size, self.side, resample, self.fill or _WHITE))

    def resize_batch(self, x: Tensor) -> Tensor:
        """Resize `x` differentiably: floats in [0, 1] of shape (rows, 1 or 3, height, width)."""
        size = self._scale_size(x.shape[2:])
        offsets = [self._compute_offset(length) for length in size]
        x = F.interpolate(x, size, mode=self.interpolation, antialias=True).clamp(0, 1)
        margins = [m for i in (1, 0) for m in (offsets[i], self.side - size[i] - offsets[i])]
        if self.fill:
            fill = x.new_tensor(self.fill)[:, None, None] / 255
            return F.pad(x - fill, margins) + fill
        return F.pad(x, margins, value=1.0).expand(-1, 3, -1, -1)  # a negative margin crops

    def _crop_reduced_image(self, image: Image.Image) -> Image.Image:
        """Crop a JPEG that was decoded at reduced scale where its full image would be cropped."""
        full_size = image.info["full_size"]
        reduction, size = round(full_size[0] / image.width), self._scale_size(full_size)
        left, top, right, bottom = (
            (edge - self._compute_offset(length)) * full_length / (length * reduction)
            for edge in (0, self.side)
            for length, full_length in zip(size, full_size, strict=True)
        )
        resample = Image.Resampling[self.interpolation.upper()]
        return image.resize((self.side, self.side), resample, (left, top, right, bottom))

    def _compute_offset(self, length: int) -> int:
        """Return where a scaled side of `length` starts in the output. A negative offset crops."""
        margin = self.side - length
        if self.padded:
            return margin // 2
        if self.fill:
            return torch.sym_max(0, margin) // 2 - _round_ratio(torch.sym_max(0, -margin), 2)
        return -(-margin // 2 if self.floors_offset else _round_ratio(-margin, 2))

    def _scale_size(self, sides: Sequence[int]) -> list[Any]:
        """Return the scaled `sides`. Uses integer arithmetic, since export makes them symbolic."""
        if self.padded or self.bordered:
            length, long_side = self.side if self.padded else self.short_side, torch.sym_max(*sides)
            return [torch.sym_max(1, _round_ratio(side * length, long_side)) for side in sides]
        if self.squashed:
            return [self.short_side] * 2
        return [side * self.short_side // torch.sym_min(*sides) for side in sides]

    def make_normalizer(
        self, device: torch.device, data_range: float = 1.0
    ) -> Callable[[Tensor], Tensor]:
        """Return a function from RGB or RGBX images in 0 to `data_range` to the network's input.

        It holds its constants on `device`, so a CUDA graph can record it.
        """
        constants = torch.tensor([self.mean, self.std], device="cpu").float() * data_range
        mean, std = constants.to(device, non_blocking=True)[:, :, None, None]
        row_mean, row_std = constants.repeat(1, self.side)

        def normalize_images(x: Tensor) -> Tensor:
            if not x.is_cpu or x.shape[1] != 4:
                return (x[:, :3] - mean).div_(std)
            # CPU operators do not vectorize over 3 of 4 interleaved channels. This is 8x faster.
            rgb = x.new_empty(len(x), self.side, self.side, 3)
            for channel in range(3):
                rgb[..., channel] = x[:, channel]
            rows = rgb.flatten(2).float().sub_(row_mean).div_(row_std)
            return rows.view(rgb.shape).permute(0, 3, 1, 2)

        return normalize_images


def _round_ratio(dividend: int | SymInt, divisor: int | SymInt) -> Any:
    """Return `round(dividend / divisor)`, rounding half to even."""
    quotient = (2 * dividend + divisor) // (2 * divisor)
    remainder = (2 * dividend + divisor) % (2 * divisor)
    return quotient - quotient % 2 * (1 - torch.sym_min(remainder, 1))
