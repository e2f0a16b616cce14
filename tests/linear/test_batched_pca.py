import numpy as np
import pytest
import torch

import fx


@pytest.mark.parametrize("shape", [(300, 200, 16), (5, 8, 40)])
@pytest.mark.parametrize("use_mask", [False, True])
def test_each_matrix_matches_separate_pca(shape, use_mask, rng):
    x = (rng.normal(size=shape) + 1e3).astype("f4")
    mask = rng.random(shape[:2]) < 0.8 if use_mask else np.ones(shape[:2], bool)
    mask[:, 1:6], x[~mask & (np.arange(shape[1]) > 5)] = True, np.nan
    model = fx.BatchedPCA(3, whiten=True)
    features = model.fit_transform(x, mask=mask if use_mask else None)
    for index in (0, 2, -1):
        pca = fx.PCA(3, whiten=True).fit(x[index, mask[index]])
        np.testing.assert_allclose(model.explained_variance_[index], pca.explained_variance_)
        np.testing.assert_allclose(
            model.explained_variance_ratio_[index], pca.explained_variance_ratio_
        )
        np.testing.assert_allclose(
            features[index, mask[index]], pca.transform(x[index, mask[index]]), atol=1e-3
        )
    assert not features[~mask].any()


def test_loaded_model_inverts_and_passes_gradcheck(rng, working_directory):
    x = rng.normal(size=(4, 9, 3))
    fx.BatchedPCA(3, whiten=True).fit(x).save("model")
    model = fx.load("model")
    np.testing.assert_allclose(model.inverse_transform(model.transform(x)), x)
    assert torch.autograd.gradcheck(model, torch.tensor(x, requires_grad=True))


def test_errors_name_matrix_index(rng):
    x = rng.normal(size=(4, 9, 3))
    with pytest.raises(ValueError, match="matrix 0 has fewer than two rows"):
        fx.BatchedPCA(1).fit(x, mask=np.tri(4, 9))
    x[2, 5, 1] = np.nan
    with pytest.raises(ValueError, match="matrix 2, row 5, column 1"):
        fx.BatchedPCA(1).fit(x)


@pytest.mark.gpu
@pytest.mark.parametrize("column_count", [32, 33])
def test_gpu_matches_cpu(column_count, rng):
    x = rng.normal(size=(200, 50, column_count))
    expected, actual = (
        fx.BatchedPCA(4, device=device).fit_transform(x) for device in ("cpu", "cuda")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-8)


def test_chunked_transform_matches_projection_and_rejects_infinity(rng):
    x, mask = rng.normal(size=(700, 100, 20)), rng.random((700, 100)) < 0.9
    x[~mask] = np.nan
    model = fx.BatchedPCA(2).fit(x, mask=mask)
    expected = np.nan_to_num(x - model.mean_[:, None]) @ model.components_.mT
    np.testing.assert_allclose(model.transform(x, mask=mask), expected, atol=1e-12)
    mask[600, 3], x[600, 3] = True, [0] * 19 + [np.inf]
    with pytest.raises(ValueError, match="matrix 600, row 3, column 19"):
        model.transform(x, mask=mask)
