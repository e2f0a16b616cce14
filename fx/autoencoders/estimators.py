"""Dense, convolutional and user-defined autoencoders."""

import copy
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial

import torch
from torch import Tensor, nn

from fx.autoencoders import layers
from fx.autoencoders.base import BaseAutoencoder, BuiltinAutoencoder
from fx.autoencoders.layers import EncoderDecoder
from fx.autoencoders.networks import CustomNetwork, Network, Variant, split_posterior
from fx.autoencoders.pixels import PixelScale
from fx.autoencoders.settings import CodeSize, Widths
from fx.core.parameters import NonNegative, Positive, hide_annotations
from fx.exceptions import FxError
from fx.typing import JsonDict


@hide_annotations
@dataclass(eq=False, repr=False)
class DenseAutoencoder(BuiltinAutoencoder):
    """A fully connected autoencoder for any numeric matrix, or for images.

    Args:
        n_components: The code size; by default 32, or half the column count for up to 32 columns.
        hidden: The widths of the encoder's layers; the decoder mirrors them.
        max_epochs: Passes over the training rows; by default 10, and up to 100 for few rows.
        batch_size: Rows per step over all processes; by default up to 256 per process.
        learning_rate: The peak learning rate.
        weight_decay: The decoupled weight decay, as a fraction of the learning rate.
        optimizer: adamw, or muon, whose steps are slower but reduce the loss more.
        noise: The standard deviation of input noise for denoising, in the error's units.
        masking: The fraction of input values that are masked at random, for denoising.
        sparsity: The weight of an L1 penalty on the code, which is then non-negative.
        variational: Learn a distribution of codes, from which `sample` draws new rows.
        kl_weight: The weight of a variational code's KL divergence from its prior.
        augment: The strength of random affine warps of images. 1 rotates by up to 29 degrees.
        contrastive: The weight of a loss that gives two warps of an image similar codes, which
            classify far better and reconstruct worse. 1 is a good initial value.
        temperature: The contrastive temperature. Lower values emphasize the hardest negatives.
        image_shape: The shape of the image in each flat row; by default a grayscale square.
        scale: shared keeps the columns' relative sizes, as for pixels; columns standardizes each.
        validation_fraction: The fraction of rows, up to 10,000, held out to select the weights.
        patience: Stop after this many epochs without a better validation loss.
        precision: auto is mixed for large layers, on a GPU or a CPU that has bfloat16.
        memory_limit: Data up to this many GiB is kept in memory; more is streamed each epoch.
        log_dir: A directory for checkpoints and TensorBoard events. By default nothing is written.
        resume: Continue the run in log_dir from its last checkpoint, optionally for more epochs.
        warm_start: Let `fit` start from the fitted weights and scaling, on the same or other data.
        devices: How many processes Lightning starts on this machine, one for each GPU.
        device: Where to train: auto, cpu or cuda.
        random_state: The seed of the split, the initial weights, the shuffling and the noise.

    Attributes:
        validation_error_, pca_validation_error_: The validation error, and that of PCA with the
            same n_components.
        best_epoch_: The epoch whose weights were kept; 0 is the start.
        history_: The errors at each validation, as a data frame.
        recipe_: The parameters, with all automatic values resolved.
        encoder_, decoder_: The trained modules.
        takes_pixels_: Whether the model takes uint8 as 0 to 255, and floats as 0 to 1.

    Examples:
        >>> images = fx.read("digits").collect().values[:300]
        >>> model = fx.DenseAutoencoder(8, max_epochs=2).fit(images)
        >>> codes = model.transform(images)
        >>> codes.shape, model.inverse_transform(codes).shape
        ((300, 8), (300, 8, 8))
    """

    n_components: CodeSize | None = None
    _: KW_ONLY
    hidden: Widths = (512, 256)
    learning_rate: Positive = 6e-3

    def _plan_layers(self) -> JsonDict:
        return {"hidden": [int(width) for width in self.hidden]}

    def _make_layers(self, code_size: int, output_size: int, variant: Variant) -> EncoderDecoder:
        layer_sizes = [self._layout.n_features, *self._architecture["hidden"]]
        make_mlp = partial(layers.make_mlp, zero_init=not variant.contrastive)
        return make_mlp([*layer_sizes, output_size]), make_mlp([code_size, *reversed(layer_sizes)])

    def _get_max_width(self) -> int:
        return max([self._layout.n_features, *self._architecture["hidden"]])


@hide_annotations
@dataclass(eq=False, repr=False)
class ConvAutoencoder(BuiltinAutoencoder):
    """A convolutional autoencoder for images of any one size and number of channels.

    `X` has shape (rows, height, width), (rows, channels, height, width) or (rows, height, width,
    channels), or is flat with `image_shape`. The other parameters are `DenseAutoencoder`'s.

    Args:
        channels: The channel count after each 2x downsampling; by default down to about 4 pixels.

    Attributes:
        validation_error_, pca_validation_error_, best_epoch_, history_, recipe_, encoder_,
        decoder_, takes_pixels_: As in `DenseAutoencoder`.

    Examples:
        >>> images = fx.read("digits").collect().values[:300]
        >>> fx.ConvAutoencoder(8, max_epochs=2).fit_transform(images).shape
        (300, 8)
    """

    n_components: CodeSize | None = None
    _: KW_ONLY
    channels: Widths | None = None

    def _plan_layers(self) -> JsonDict:
        shape, channels_last = self._get_image_layout("or use DenseAutoencoder")
        level_count = max(2, round(math.log2(max(shape[1:]) / 4.5)))
        channels = self.channels or [min(32 << level, 128) for level in range(level_count)]
        return {"channels": [*map(int, channels)], "image": shape, "channels_last": channels_last}

    def _make_layers(self, code_size: int, output_size: int, variant: Variant) -> EncoderDecoder:
        spec = self._architecture
        args = (tuple(spec["image"]), spec["channels_last"], spec["channels"], code_size)
        if variant.contrastive:
            return layers.make_contrastive_layers(*args)
        return layers.make_conv_layers(*args, output_size)

    def _get_max_width(self) -> int:
        area = math.prod(self._architecture["image"][1:])
        levels = enumerate(self._architecture["channels"], start=1)
        return max(self._layout.n_features, *(n * area // 4**level for level, n in levels))


@hide_annotations
@dataclass(eq=False, repr=False)
class Autoencoder(BaseAutoencoder):
    """An autoencoder of your own modules, with fx's training, checkpoints, logs and saving.

    `fit` trains copies, `encoder_` and `decoder_`. They work in the error's units: pixels in 0 to
    1, columns with different ranges standardized, other data unchanged. To load a saved model,
    pass the modules again: `fx.load(path, encoder=..., decoder=...)`. The other parameters are
    `DenseAutoencoder`'s.

    Args:
        encoder: Maps a batch of rows, in their original shape or `image_shape`, to codes. If
            variational, it returns their mean and log-variance, as a pair or as two halves.
        decoder: Maps codes to rows, in any shape with the same number of elements.
        loss: A function of the reconstruction and its target; by default the squared error.

    Attributes:
        validation_error_, pca_validation_error_, best_epoch_, history_, recipe_, encoder_,
        decoder_, takes_pixels_: As in `DenseAutoencoder`.

    Examples:
        >>> from torch import nn
        >>> images = fx.read("digits").collect().values[:300]
        >>> encoder = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.Tanh())
        >>> fx.Autoencoder(encoder, nn.Linear(8, 64), max_epochs=2).fit_transform(images).shape
        (300, 8)
    """

    encoder: nn.Module
    decoder: nn.Module
    _: KW_ONLY
    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    weight_decay: NonNegative = 0.01

    is_builtin_network = False

    def _plan_layers(self) -> JsonDict:
        """Run the modules on two rows to infer their input shape and the code shape."""
        shape = tuple(map(int, self.image_shape or self._layout.shape))
        if math.prod(shape) != self._layout.n_features:
            raise FxError(f"rows of shape {self._layout.shape} are not images of shape {shape}")
        messages = []
        # A convolution needs the channel axis, which grayscale images often lack.
        for row_shape in (shape, (1, *shape)) if len(shape) == 2 else (shape,):
            try:
                return {"row": [*row_shape], "code": [*self._probe_modules(row_shape)[1]]}
            except FxError:
                raise
            except (RuntimeError, ValueError) as error:
                messages.append(f"{error!s:.200}")
        raise FxError(
            f"the encoder and decoder fail on rows of shape {shape} ({messages[0]}). If they take "
            "another shape, reshape X or set image_shape"
        )

    def _probe_modules(self, row_shape: tuple[int, ...]) -> tuple[EncoderDecoder, torch.Size]:
        """Run copies of the modules once, as lazy ones need. Return them and the code shape."""
        encoder, decoder = copy.deepcopy(nn.ModuleList([self.encoder, self.decoder])).cpu().float()
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.random_state or 0)
            codes = encoder.eval()(torch.zeros(2, *row_shape))
            codes = split_posterior(codes)[0] if self._get_variant().variational else codes
            if not isinstance(codes, Tensor) or codes.ndim < 2:
                raise FxError("the encoder must return a tensor with one code per row")
            output = decoder.eval()(codes)
        if output.shape[0] != 2 or output[0].numel() != self._layout.n_features:
            raise FxError(
                f"the decoder gives rows of shape {tuple(output.shape[1:])}, and the encoder "
                f"takes {row_shape}"
            )
        return (encoder, decoder), codes.shape[1:]

    def _get_code_size(self) -> int:
        return math.prod(self._architecture["code"])

    def _make_network(self, code_size: int, pixels: PixelScale | None, variant: Variant) -> Network:
        shape, code_shape = tuple(self._architecture["row"]), self._architecture["code"]
        try:
            modules, _ = self._probe_modules(shape)
        except RuntimeError as error:
            raise FxError(f"the modules fail on rows of shape {shape}: {error!s:.200}") from None
        return CustomNetwork(modules, shape, code_shape, pixels, variant)

    def _get_max_width(self) -> int:
        return 16 * self._layout.n_features  # an estimate: the output of a first convolution
