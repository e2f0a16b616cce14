"""Variational, sparse, denoising and contrastive autoencoders."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from sklearn.linear_model import LogisticRegression
from torch import distributions

import fx
from fx.autoencoders.losses import Objective, compute_elbo, sample_affine_grids, warp_images
from fx.autoencoders.training.optimizers import MuonAndAdamW

SMALL_OPTIONS = {"hidden": [64], "max_epochs": 8, "random_state": 0, "device": "cpu"}


@pytest.fixture(scope="module")
def images(digits):
    return (digits[0] / 16).reshape(-1, 8, 8).astype("f4")


@pytest.mark.parametrize("is_image", [True, False])
def test_elbo_matches_definition(is_image, images, rng):
    x = images if is_image else (images.reshape(-1, 64) @ rng.normal(size=(64, 9))).astype("f4")
    model = fx.DenseAutoencoder(3, variational=True, scale="shared", **SMALL_OPTIONS).fit(x)
    network, inputs = model._network.requires_grad_(False), torch.tensor(x[:50])
    mean, log_variance = network.compute_posterior(normalized_rows := network.normalize(inputs))
    posterior = distributions.Normal(mean, (log_variance / 2).exp())
    noise = torch.randn(mean.shape, generator=torch.Generator().manual_seed(1))
    expected = model.decode(mean + posterior.scale * noise)
    if is_image:
        likelihood = distributions.Bernoulli(expected, validate_args=False)
    else:
        noise_std = (network.noise_variance * network.error_unit).sqrt()
        likelihood = distributions.Normal(expected, noise_std)
    kl_divergence = distributions.kl_divergence(posterior, distributions.Normal(0, 1)).sum(dim=1)
    expected_elbo = likelihood.log_prob(inputs).flatten(1).sum(dim=1) - kl_divergence
    actual_elbo = compute_elbo(network, normalized_rows, torch.Generator().manual_seed(1))
    torch.testing.assert_close(actual_elbo, expected_elbo, rtol=1e-3, atol=1e-2)
    assert model.elbo(x).mean() == pytest.approx(-model.history_["validation_loss"].min(), rel=0.06)


def test_samples_match_data_and_kl_weight_shrinks_codes(images, working_directory):
    model = fx.DenseAutoencoder(4, variational=True, kl_weight=0.5, **SMALL_OPTIONS).fit(images)
    model.save("model")
    samples = model.sample(500, random_state=1)
    np.testing.assert_array_equal(fx.load("model").sample(500, random_state=1), samples)
    assert samples.shape == (500, 8, 8)
    assert np.abs(samples.mean(axis=0) - images.mean(axis=0)).max() < 0.15
    assert samples.std(axis=0).mean() > 0.4 * images.std(axis=0).mean()
    high_kl_model = fx.DenseAutoencoder(4, variational=True, kl_weight=20, **SMALL_OPTIONS).fit(
        images
    )
    assert high_kl_model.transform(images).std() < model.transform(images).std() / 3
    sample_figure, interpolation_figure = (
        fx.plot.samples(model, 9),
        fx.plot.interpolation(model, images[0], images[1], steps=3),
    )
    assert sample_figure.axes[0].images[0].get_array().shape[:2] == (26, 26)
    midpoint = model.inverse_transform(model.transform(images[:2]).mean(axis=0, keepdims=True))[0]
    plotted_pixels = interpolation_figure.axes[0].images[0].get_array()[:, 9:17]
    np.testing.assert_allclose(plotted_pixels.reshape(8, 8) / 255, midpoint, atol=0.01)
    with pytest.raises(ValueError, match="variational=True"):
        fx.DenseAutoencoder(2, **SMALL_OPTIONS | {"max_epochs": 1}).fit(images).sample()


def test_sparsity_produces_mostly_zero_codes(images):
    weak_penalty_model, strong_penalty_model = (
        fx.DenseAutoencoder(32, sparsity=sparsity, **SMALL_OPTIONS).fit(images)
        for sparsity in (1e-3, 0.5)
    )
    zero_fractions = [
        (model.transform(images) == 0).mean()
        for model in (weak_penalty_model, strong_penalty_model)
    ]
    assert zero_fractions[1] > max(0.7, zero_fractions[0] + 0.2)
    assert strong_penalty_model.transform(images).min() == 0
    assert strong_penalty_model.reconstruction_error(images).mean() < images.var(axis=0).sum() / 2


def test_masking_improves_reconstruction_of_masked_input(images, rng):
    masked_images = images * (rng.random(images.shape) > 0.4).astype("f4")
    baseline_model, masking_model = (
        fx.DenseAutoencoder(16, masking=mask_fraction, **SMALL_OPTIONS).fit(images)
        for mask_fraction in (0, 0.4)
    )
    errors = [
        model.reconstruction_error(masked_images, clean=images).mean()
        for model in (baseline_model, masking_model)
    ]
    assert errors[1] < 0.7 * errors[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_clean_targets_define_reconstruction_error(device, images, digits, working_directory):
    noisy_images, clean_images = (
        np.roll(images, 2, axis=2) + np.float32(0.3),
        (images * 255).astype("u1"),
    )
    model = fx.DenseAutoencoder(
        16, log_dir=working_directory, **SMALL_OPTIONS | {"device": device, "max_epochs": 4}
    )
    reconstruction = model.inverse_transform(
        model.fit(noisy_images, digits[1], clean=clean_images).transform(noisy_images)
    )
    errors = ((reconstruction - clean_images / 255) ** 2).sum(axis=(1, 2))
    np.testing.assert_allclose(
        model.reconstruction_error(noisy_images, clean=clean_images), errors, rtol=1e-3
    )
    assert errors.mean() < 2.5
    assert model.validation_error_ == pytest.approx(errors.mean(), rel=0.15)
    with pytest.raises(ValueError, match="clean has 5"):
        fx.DenseAutoencoder().fit(noisy_images, clean=clean_images[:5])


@pytest.mark.parametrize("is_channels_last", [False, True])
def test_rotation_of_non_square_image_matches_scipy(is_channels_last, rng, monkeypatch):
    monkeypatch.setattr("fx.autoencoders.losses._MAX_MAGNITUDES", (0.5, 0, 0, 0, 0, 0))
    image = rng.random((2, 9, 15)).astype("f4")
    affine_grids = sample_affine_grids(1, (9, 15), 1.0, torch.Generator().manual_seed(0))
    angle = 0.5 * (2 * torch.rand(6, generator=torch.Generator().manual_seed(0))[0].item() - 1)
    axis_order = (1, 2, 0) if is_channels_last else (0, 1, 2)
    warped_images = warp_images(
        torch.tensor(image.transpose(axis_order)).reshape(1, -1),
        affine_grids,
        is_channels_last,
        "bilinear",
    )
    expected = ndimage.rotate(image, np.degrees(angle), (1, 2), False, order=1, mode="nearest")
    np.testing.assert_allclose(warped_images[0], expected.transpose(axis_order).ravel(), atol=1e-4)


def test_augmentation_transforms_target_and_decays(images):
    network = fx.DenseAutoencoder(2, **SMALL_OPTIONS).lightning_module(images).network
    rows, objective = (
        network.normalize(torch.tensor(images[:9])),
        Objective(augment=1, image=(8, 8, False)),
    )
    displacements = []
    for augment_strength in (1, 0.02, None):
        augmented_input, target = objective._make_views(
            network, rows, rows, torch.Generator(), augment_strength
        )
        assert augmented_input.equal(target)
        displacements.append(float((augmented_input - rows).abs().mean()))
    assert displacements[0] > 10 * displacements[1] > displacements[2] == 0


def test_contrastive_codes_beat_pca_on_shifted_digits(digits, rng):
    padded_images = np.pad(digits[0].reshape(-1, 8, 8) / 16, ((0, 0), (2, 2), (2, 2))).astype("f4")
    x, y = (
        np.stack([np.roll(image, rng.integers(-1, 2, 2), (0, 1)) for image in padded_images]),
        digits[1],
    )
    options = {"channels": [16, 32], "max_epochs": 12, "batch_size": 128, "random_state": 0}
    model = fx.ConvAutoencoder(16, contrastive=1, device="cpu", **options).fit(x)
    model_score, pca_score = (
        LogisticRegression(max_iter=500)
        .fit(features[:1200], y[:1200])
        .score(features[1200:], y[1200:])
        for features in (model.transform(x), model.pca_features(x))
    )
    assert model_score > pca_score + 0.2
    assert model.best_epoch_ > 0
    np.testing.assert_allclose(
        model.train().transform(x[:1]), model.eval().transform(x)[:1], atol=1e-4
    )


def test_muon_step_matches_torch(rng):
    initial_weights, gradients = (
        torch.tensor(rng.normal(size=shape)).float() for shape in ((50, 40), (3, 50, 40))
    )
    fx_weights, torch_weights = (
        torch.nn.Parameter(initial_weights.clone()),
        torch.nn.Parameter(initial_weights.clone()),
    )
    fx_optimizer = MuonAndAdamW([fx_weights], [fx_weights], lr=0.1, weight_decay=0.1)
    torch_optimizer = torch.optim.Muon(
        [torch_weights], lr=0.2, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"
    )
    for gradient in gradients:
        fx_weights.grad, torch_weights.grad = gradient.clone(), gradient.clone()
        fx_optimizer.step(), torch_optimizer.step()
    assert (fx_weights - torch_weights).norm() < 0.05 * (
        torch_weights - initial_weights
    ).norm()  # torch uses bfloat16.


VARIANTS = [
    {"variational": True, "masking": 0.1},
    {"sparsity": 0.1, "augment": 0.5, "optimizer": "muon"},
    {"contrastive": 1.0},
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: next(iter(variant)))
def test_each_variant_resumes_exactly_and_round_trips(variant, device, images, working_directory):
    from lightning.pytorch.callbacks import LambdaCallback

    def interrupt_training(trainer, *_):
        if trainer.global_step == 25:
            raise InterruptedError

    options = variant | {"channels": [32], "max_epochs": 2, "batch_size": 8, "random_state": 0}
    x, model = (
        images[:180],
        fx.ConvAutoencoder(4, log_dir=working_directory, resume=True, device=device, **options),
    )
    with pytest.raises(InterruptedError):
        model.fit(x, callbacks=[LambdaCallback(on_train_batch_end=interrupt_training)])
    expected = fx.ConvAutoencoder(4, device=device, **options).fit_transform(x)
    np.testing.assert_array_equal(model.fit_transform(x), expected)
    model.save("model")
    module = fx.AutoencoderModule.load_from_checkpoint(working_directory / "checkpoints/best.ckpt")
    for actual_codes in (fx.load("model").transform(x), module(torch.tensor(x)).detach()):
        np.testing.assert_allclose(actual_codes, expected, atol=1e-4)
