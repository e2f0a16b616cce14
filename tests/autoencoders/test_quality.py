import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.model_selection import train_test_split

import fx


def compute_test_errors(model, rows, scale=1.0, is_image=False):
    """Return the test errors of `model` and of scikit-learn's PCA, computed independently of fx."""
    train_rows, test_rows = train_test_split(np.asarray(rows), random_state=0)
    reconstruction = model.fit(train_rows).inverse_transform(model.transform(test_rows))
    flat_train, flat_test = (
        split_rows.reshape(len(split_rows), -1) / scale for split_rows in (train_rows, test_rows)
    )
    pca = PCA(model.n_components, svd_solver="full").fit(flat_train)
    pca_reconstruction = pca.inverse_transform(pca.transform(flat_test))
    pca_reconstruction = pca_reconstruction.clip(0, 1) if is_image else pca_reconstruction
    model_error = (
        np.square(reconstruction.reshape(len(test_rows), -1) / scale - flat_test).sum(axis=1).mean()
    )
    return model_error, np.square(pca_reconstruction - flat_test).sum(axis=1).mean()


@pytest.mark.parametrize(
    ("model_class", "max_epochs", "device"),
    [
        (fx.DenseAutoencoder, None, "cpu"),
        (fx.ConvAutoencoder, 20, "cpu"),
        pytest.param(fx.DenseAutoencoder, 20, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_defaults_beat_pca_on_digits(model_class, max_epochs, device, digits):
    model = model_class(8, max_epochs=max_epochs, random_state=0, device=device)
    model_error, pca_error = compute_test_errors(model, digits[0] / 16, is_image=True)
    assert model_error < 0.7 * pca_error


def test_defaults_beat_pca_on_wine(data_directory):
    wine = pd.read_csv(data_directory / "tables/winequality-red.csv", sep=";")
    model_error, pca_error = compute_test_errors(
        fx.DenseAutoencoder(3, max_epochs=20, random_state=0), wine, wine.std().to_numpy()
    )
    assert model_error < 0.8 * pca_error


def test_training_on_few_images_improves_on_pca_initialization(data_directory):
    images = fx.read(data_directory / "photos", image_size=8).collect().values / 255
    model = fx.DenseAutoencoder(2, max_epochs=30, random_state=0)
    model_error, pca_error = compute_test_errors(model, images, is_image=True)
    assert model_error < 1.05 * pca_error
    assert model.validation_error_ < 0.999 * model.pca_validation_error_


@pytest.mark.parametrize("noise", [0, 0.3])
def test_untrained_network_matches_pca_error(noise, digits):
    x = (digits[0] * 15).astype(np.uint8)
    model = fx.DenseAutoencoder(30, learning_rate=1e-12, max_epochs=1, noise=noise).fit(x)
    assert model.validation_error_ == pytest.approx(model.pca_validation_error_, rel=1e-4)
    model_error, pca_error = (
        model.reconstruction_error(x, baseline=use_baseline) for use_baseline in (False, True)
    )
    np.testing.assert_allclose(model_error, pca_error, rtol=1e-3)
    model_error, pca_error = compute_test_errors(
        model.set_params(validation_fraction=0), x / 255, is_image=True
    )
    assert model_error == pytest.approx(pca_error, rel=1e-3)


def test_noise_option_improves_denoising(digits, rng):
    x = digits[0] / 16
    noisy_rows = x[1500:] + 0.3 * rng.normal(size=x[1500:].shape)

    def compute_denoising_error(noise):
        model = fx.DenseAutoencoder(24, hidden=[128], max_epochs=20, noise=noise, random_state=0)
        return np.square(
            model.fit(x[:1500]).inverse_transform(model.transform(noisy_rows)) - x[1500:]
        ).sum()

    assert compute_denoising_error(0.3) < 0.8 * compute_denoising_error(0)


@pytest.mark.parametrize("shape", [(29, 29), (25, 40), (3, 9, 14), (9, 14, 3), (5, 1, 2)])
def test_reconstruction_preserves_image_shape(shape, rng):
    images = rng.integers(256, size=(101, *shape), dtype=np.uint8)
    model = fx.ConvAutoencoder(4, channels=[4, 4], max_epochs=1, batch_size=10).fit(images)
    codes = model.transform(images)
    reconstruction = model.inverse_transform(codes)
    assert codes.shape == (101, 4)
    assert reconstruction.shape == images.shape
    assert 0.4 < reconstruction.mean() < 0.6
    expected = np.square(reconstruction - images / 255).reshape(101, -1).sum(axis=1)
    np.testing.assert_allclose(model.reconstruction_error(images), expected, rtol=1e-3)


def fit_small_model(x):
    return fx.DenseAutoencoder(4, hidden=[8], max_epochs=1, random_state=0).fit(x)


@pytest.mark.parametrize("use_floats", [False, True])
def test_uint8_and_unit_float_pixels_are_equivalent(use_floats, digits):
    pixels = (digits[0] * 15).astype(np.uint8)
    model = fit_small_model(pixels / 255 if use_floats else pixels)
    codes = model.transform(pixels)
    np.testing.assert_allclose(model.transform(pixels / 255), codes, atol=1e-4)
    reconstruction = model.inverse_transform(codes)
    assert reconstruction.mean() == pytest.approx(pixels.mean() / 255, rel=0.1)
    np.testing.assert_allclose(
        model.decode(model(torch.tensor(pixels / 255))).detach(), reconstruction, atol=1e-4
    )
    assert np.corrcoef(model.transform(reconstruction).ravel(), codes.ravel())[0, 1] > 0.95
    for method in (model.transform, model.reconstruction_error, lambda x: model(torch.tensor(x))):
        with pytest.raises(ValueError, match="floats in 0 to 1, but X reaches 240"):
            method(pixels.astype(float))


def test_transform_is_independent_of_other_rows(digits, rng):
    model = fit_small_model((digits[0] * 15).astype(np.uint8))
    rows = digits[0][:20] / 16 * np.geomspace(0.001, 3.9, 20)[:, None]
    per_row_codes = np.concatenate([model.transform(row[None]) for row in rows])
    np.testing.assert_allclose(model.transform(rows), per_row_codes, atol=1e-4)


@pytest.mark.parametrize("fit_dtype", ["u1", "f4"])
def test_binary_features_are_dtype_independent(fit_dtype, digits):
    indicators = digits[0] > 8
    model = fit_small_model(indicators.astype(fit_dtype))
    for dtype in ("u1", "f4", "i8"):
        np.testing.assert_allclose(
            model.transform(indicators.astype(dtype)), model.transform(indicators), atol=1e-4
        )
    assert model.inverse_transform(model.transform(indicators)).max() == 1
    with pytest.raises(ValueError, match="in 0 to 1, but X reaches 255"):
        model.transform(indicators.astype("u1") * 255)


def test_outlier_does_not_trigger_pixel_range_check(rng):
    x = rng.random((200, 6))
    model, x[0, 2] = fit_small_model(x), 37.5
    assert model.reconstruction_error(x).argmax() == 0


def test_n_components_default_and_size_limits(iris, digits):
    for x, n_components in ((iris[0], 2), (digits[0], 32)):
        assert (
            fx.DenseAutoencoder(hidden=[4], max_epochs=1).fit_transform(x).shape[1] == n_components
        )
    with pytest.warns(UserWarning, match="compresses nothing"):
        fx.DenseAutoencoder(5, hidden=[4], max_epochs=1).fit(iris[0])
    with pytest.raises(ValueError, match=r"n_components should be .*16384"):
        fx.DenseAutoencoder(10_000_000).fit(iris[0])
    with pytest.raises(ValueError, match="the limit is 1,000,000,000"):
        fx.DenseAutoencoder(2, hidden=[100_000] * 2).fit(iris[0])


def test_validation_error_is_invariant_to_column_scale(iris):
    original_rows, rescaled_rows = iris[0], iris[0] * [1e-9, 1, 1e3, 1] + [0, 0, 0, 1e9]
    models = [
        fx.DenseAutoencoder(2, max_epochs=3, random_state=0).fit(x)
        for x in (original_rows, rescaled_rows)
    ]
    assert models[1].validation_error_ == pytest.approx(models[0].validation_error_, rel=0.01)
