"""The parameters of all autoencoders, and their defaults. `DenseAutoencoder` documents them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field

from fx.core.parameters import Count, Device, Fraction, NonNegative, Positive, Seed
from fx.linalg.moments import Moments
from fx.runtime.devices import has_fast_bfloat16
from fx.typing import JsonDict

CodeSize = Annotated[int, Field(ge=1, le=16_384)]
Widths = Annotated[Sequence[Count], Field(min_length=1)]

_MIN_STEPS_PER_EPOCH = 20  # unless a batch would have fewer than 32 rows
_MIN_TOTAL_STEPS = 1200  # unless that needs more than 100 epochs


@dataclass(eq=False, repr=False, kw_only=True)
class Settings:
    max_epochs: Count | None = None
    batch_size: Count | None = None
    learning_rate: Positive = 3e-3
    weight_decay: NonNegative = 0.2
    optimizer: Literal["adamw", "muon"] = "adamw"
    noise: NonNegative = 0.0
    masking: Fraction = 0.0
    sparsity: NonNegative = 0.0
    variational: bool = False
    kl_weight: NonNegative = 1.0
    augment: Annotated[float, Field(ge=0, le=2)] = 0.0
    contrastive: NonNegative = 0.0
    temperature: Positive = 0.3
    image_shape: Annotated[Sequence[Count], Field(min_length=2, max_length=3)] | None = None
    scale: Literal["auto", "shared", "columns"] = "auto"
    validation_fraction: Fraction = 0.1
    patience: Count | None = None
    precision: Literal["auto", "mixed", "float32"] = "auto"
    memory_limit: Positive = 2.0
    log_dir: str | None = None
    resume: bool = False
    warm_start: bool = False
    devices: Count = 1
    device: Device = "auto"
    random_state: Seed = None


DEFAULTS: JsonDict = {name: getattr(Settings, name) for name in Settings.__annotations__}


def choose_code_size(n_features: int) -> int:
    return 32 if n_features > 32 else max(n_features // 2, 1)


def choose_batch_size(row_count: int, process_count: int) -> int:
    """Return the global batch size, so that each process gets a full batch."""
    local_batch_size = 2 ** round(math.log2(row_count / process_count / _MIN_STEPS_PER_EPOCH))
    return process_count * min(max(local_batch_size, 32), 256)


def choose_epoch_count(steps_per_epoch: int) -> int:
    return min(max(round(_MIN_TOTAL_STEPS / steps_per_epoch), 10), 100)


def choose_precision(device: torch.device, batch_size: int, input_size: int, max_width: int) -> str:
    """Return mixed only for large layers, where it saves more than the casts cost.

    On a GPU, casts double the kernel launches of a step, which dominate for a small network.
    """
    if device.type == "cuda":
        return "mixed" if batch_size * max_width >= 1 << 21 else "float32"
    is_large = batch_size * input_size >= 1 << 15
    return "mixed" if is_large and has_fast_bfloat16(device) else "float32"


def choose_scale(moments: Moments, is_pixel_data: bool, is_centered: bool) -> str:
    """Resolve scale="auto" to "shared" or "columns"."""
    low, high = float(moments.low.min()), float(moments.high.max())
    # Columns share a scale if the median column range covers half of the overall range.
    is_same_range = 2 * float((moments.high - moments.low).median()) >= high - low
    is_same_range |= not is_centered and low >= 0 and high <= 1  # for a sigmoid output
    return "shared" if is_pixel_data or is_same_range else "columns"
