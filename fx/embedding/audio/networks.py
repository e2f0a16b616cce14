"""Speech encoders, which map a zero-padded batch of waveforms to frames of hidden states.

Their layers are transformers' own. A clip's frames do not depend on the rest of its batch.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fx.embedding.audio import cepstrum
from fx.embedding.frozen import FrozenModule
from fx.embedding.transformers_models import create_auto_config, load_transformer
from fx.runtime.optional_dependencies import import_optional
from fx.runtime.transfers import upload_tensor
from fx.typing import JsonDict

_WAV2VEC2_SEGMENT_FRAMES = 1500  # 30 s, as for Whisper. Attention is quadratic in the length.
_WHISPER_MAX_HZ = 8000
_VARIANCE_EPSILON = 1e-7  # as in transformers' Wav2Vec2FeatureExtractor


class SpeechNetwork(FrozenModule):
    """An encoder of segments, which start every `segment_step` samples of a recording.

    A frame needs `frame_length` samples, and starts `frame_step` after the previous one.
    """

    frame_length = 1
    frame_step: int
    segment_step: int

    @property
    def segment_length(self) -> int:
        """Segments overlap by as much as frames do, so that no frame is lost between them."""
        return self.segment_step + max(0, self.frame_length - self.frame_step)

    def count_frames(self, sample_count: int) -> int:
        """Return the number of frames of a segment, without those of any padding."""
        return 1 + max(0, sample_count - self.frame_length) // self.frame_step

    def count_padded_frames(self, sample_count: int) -> int:
        """Return the number of frames that the network computes for a segment on its own."""
        return self.count_frames(sample_count)

    @property
    def can_mask_padding(self) -> bool:
        """Whether segments may share a batch although their `count_padded_frames` differs."""
        return False

    def forward(self, x: Tensor, lengths: Sequence[int] | None = None) -> Tensor:
        """Return (segments, frames, features) for rows of `x` with `lengths` valid samples."""
        raise NotImplementedError


class WhisperNetwork(SpeechNetwork):
    """Whisper's encoder, on a window of the segment and at least `padding_seconds` of silence."""

    def __init__(self, encoder: Any, preprocessing: JsonDict, padding_seconds: int) -> None:
        rate, n_fft = preprocessing["sampling_rate"], preprocessing["n_fft"]
        filters = cepstrum.build_mel_filters(rate, n_fft, encoder.num_mel_bins, 0, _WHISPER_MAX_HZ)
        encoder.register_buffer("mel_filters", filters, persistent=False)
        encoder.register_buffer("hann_window", torch.hann_window(n_fft), persistent=False)
        super().__init__(encoder)
        self.sample_rate, self.padding_seconds = rate, padding_seconds
        self.hop_length = preprocessing["hop_length"]
        self.frame_step = self.hop_length * encoder.conv2.stride[0]
        self.segment_step = self.frame_step * encoder.max_source_positions

    def count_padded_frames(self, sample_count: int) -> int:
        """Round the window up to whole seconds, so that clips of similar length share a batch."""
        seconds = math.ceil(sample_count / self.sample_rate) + self.padding_seconds
        return self.count_frames(min(seconds * self.sample_rate, self.segment_step))

    def forward(self, x: Tensor, lengths: Sequence[int] | None = None) -> Tensor:
        encoder, sample_count = self.module, x.shape[1]
        window_length = self.count_padded_frames(sample_count) * self.frame_step
        x = self._compute_log_mel(F.pad(x, (0, window_length - sample_count)))
        # The encoder's own `forward` accepts only the full window.
        with self._get_autocast(x.device):
            x = F.gelu(encoder.conv2(F.gelu(encoder.conv1(x)))).mT.contiguous()
            x = x + encoder.embed_positions.weight[: x.shape[1]]
            for layer in encoder.layers:
                x = layer(x, None)
            return encoder.layer_norm(x[:, : self.count_frames(sample_count)]).float()

    def _compute_log_mel(self, x: Tensor) -> Tensor:
        """Return the features of transformers' WhisperFeatureExtractor, with gradients."""
        window, filters = self.module.hann_window, self.module.mel_filters
        x = F.pad(x, [len(window) // 2] * 2, mode="reflect")
        frames = x.unfold(1, len(window), self.hop_length)[:, :-1]
        levels = cepstrum.compute_log_mel(frames, window, filters)
        floor = levels.amax(dim=(1, 2), keepdim=True) - cepstrum.DYNAMIC_RANGE
        return (levels.maximum(floor) / 40 + 1).mT


class Wav2Vec2Network(SpeechNetwork):
    """A model of the wav2vec2 family: convolutions on the waveform, and then a transformer."""

    def __init__(self, model: Any, preprocessing: JsonDict) -> None:
        _remove_weight_norm(model.encoder.pos_conv_embed)
        for layer in model.feature_extractor.conv_layers:  # Channels last, for `_convolve`.
            layer.conv.weight.data = layer.conv.weight.mT.contiguous().mT
        super().__init__(model)
        self.should_normalize = preprocessing["do_normalize"]
        self.frame_step = 1
        for kernel, stride in zip(model.config.conv_kernel, model.config.conv_stride, strict=True):
            self.frame_length += (kernel - 1) * self.frame_step
            self.frame_step *= stride
        self.segment_step = _WAV2VEC2_SEGMENT_FRAMES * self.frame_step

    @property
    def can_mask_padding(self) -> bool:
        """A stack of positional convolutions, or a batch norm before one, reads the padding."""
        config = self.module.config
        has_batch_norm = getattr(config, "conv_pos_batch_norm", False)
        return config.model_type != "data2vec-audio" and not has_batch_norm

    def forward(self, x: Tensor, lengths: Sequence[int] | None = None) -> Tensor:
        mask = None
        if lengths is None:
            features = self._extract_features(x)
        else:  # Each clip on its own, since the normalizations over time take no mask.
            clips = [self._extract_features(x[i, None, :n])[0] for i, n in enumerate(lengths)]
            features = pad_sequence(clips, batch_first=True)
            if len(set(frame_counts := [*map(len, clips)])) > 1:
                mask = create_frame_mask(frame_counts, x.device)
        with self._get_autocast(x.device):
            projection = self.module.feature_projection(features.float())
            features = projection[0] if isinstance(projection, tuple) else projection
            return self.module.encoder(features.float(), attention_mask=mask)[0].float()

    def _extract_features(self, x: Tensor) -> Tensor:
        """Run the convolutions on unpadded waveforms, and return (clips, frames, channels)."""
        x = F.pad(x, (0, max(0, self.frame_length - x.shape[1])))
        if self.should_normalize:
            x = F.layer_norm(x, x.shape[1:], eps=_VARIANCE_EPSILON)
        x = x[..., None]
        with self._get_autocast(x.device):
            for layer in self.module.feature_extractor.conv_layers:
                x = _convolve(x, layer.conv)
                if (norm := getattr(layer, "layer_norm", None)) is not None:
                    x = norm(x.mT).mT.contiguous() if isinstance(norm, nn.GroupNorm) else norm(x)
                x = layer.activation(x)
        return x


def _remove_weight_norm(parent: Any) -> None:
    """Replace any `parent.conv` by a plain layer. With a weight norm, it cannot be pickled."""
    if (conv := getattr(parent, "conv", None)) is not None:
        sizes = conv.in_channels, conv.out_channels, conv.kernel_size
        parent.conv = nn.utils.skip_init(
            nn.Conv1d, *sizes, padding=conv.padding, groups=conv.groups
        )
        parent.conv.load_state_dict({"weight": conv.weight, "bias": conv.bias})


def _convolve(x: Tensor, conv: nn.Conv1d) -> Tensor:
    """Apply `conv` to (clips, time, channels) as a product, which needs no plan for each length."""
    patches = x.unfold(1, conv.kernel_size[0], conv.stride[0]).mT.flatten(2)
    return F.linear(patches, conv.weight.mT.flatten(1), conv.bias)


def create_frame_mask(frame_counts: Sequence[int], device: torch.device) -> Tensor:
    """Return a mask of shape (segments, frames) that is false for padding."""
    mask = torch.arange(max(frame_counts)) < torch.tensor(frame_counts)[:, None]
    return upload_tensor(mask, device)


def get_layer_count(settings: JsonDict) -> int:
    config = create_auto_config(settings)
    return config.encoder_layers if config.model_type == "whisper" else config.num_hidden_layers


def create_network(
    settings: JsonDict,
    preprocessing: JsonDict,
    layer: int,
    padding_seconds: int | None,
    directory: Path | None = None,
) -> SpeechNetwork:
    """Create the first `layer` layers of a model, with the weights in `directory` if given."""
    transformers = import_optional("transformers", "audio")
    is_last_layer = layer == get_layer_count(settings)
    if settings["model_type"] == "whisper":
        assert padding_seconds is not None
        config = create_auto_config(settings | {"encoder_layers": layer})
        encoder_class = transformers.models.whisper.modeling_whisper.WhisperEncoder
        key_mapping = {r"^(model\.)?encoder\.": ""}
        encoder = load_transformer(encoder_class, config, directory, key_mapping=key_mapping)
        if not is_last_layer:
            encoder.layer_norm = nn.Identity()
        return WhisperNetwork(encoder, preprocessing, padding_seconds)
    # Masking serves only in training, and many checkpoints lack its embedding.
    unused_parts = {"mask_time_prob": 0.0, "mask_feature_prob": 0.0, "add_adapter": False}
    config = create_auto_config(settings | unused_parts | {"num_hidden_layers": layer})
    model = load_transformer(transformers.AutoModel, config, directory)
    if getattr(config, "do_stable_layer_norm", False) and not is_last_layer:
        model.encoder.layer_norm = nn.Identity()  # In these models it follows the last layer.
    return Wav2Vec2Network(model, preprocessing)
