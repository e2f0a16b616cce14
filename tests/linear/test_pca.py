import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch

import fx
from fx.exceptions import FxError

SOLVERS = ["covariance", "gram", "iterative"]


def compute_reference_pca(x, k=None):
    """Return the first `k` variances and components from a float64 SVD of centered `x`."""
    x = np.asarray(x, np.float64)
    _, singular_values, components = np.linalg.svd(x - x.mean(axis=0), full_matrices=False)
    return (singular_values**2 / (len(x) - 1))[:k], components[:k]


def test_variances_match_published_values(iris, rng):
    noise = rng.normal(size=(50, 2))
    whitened_noise = np.linalg.qr(noise - noise.mean(axis=0))[0] * 7
    x = whitened_noise @ np.linalg.cholesky([[2.0, 0.8], [0.8, 0.6]]).T
    assert fx.PCA().fit(x).explained_variance_.round(3).tolist() == [2.363, 0.237]
    variance_ratios = fx.PCA().fit(iris[0]).explained_variance_ratio_
    assert variance_ratios.round(4).tolist() == [0.9246, 0.0531, 0.0171, 0.0052]


def test_mnist_reconstruction_error_matches_hinton_and_salakhutdinov(data_directory):
    train_set, test_set = (
        fx.read(data_directory / "mnist", split=split) for split in ("train", "test")
    )
    error = fx.PCA(30).fit(train_set).reconstruction_error(test_set).mean() / 255**2
    assert error == pytest.approx(13.87, abs=0.005)


@pytest.mark.parametrize("shape", [(700, 450), (60, 900)])
@pytest.mark.parametrize("solver", SOLVERS)
def test_solvers_match_reference_including_signs(solver, shape, rng):
    x = (rng.normal(size=shape) / np.arange(1, shape[1] + 1) + 50).astype("f4")
    variances, components = compute_reference_pca(x, 6)
    signs = np.sign(components[range(6), np.abs(components).argmax(axis=1)])
    for ordered_x in (x, x[::-1]):
        for precision, tolerance in (("float64", 1e-7), ("auto", 1e-5)):
            pca = fx.PCA(6, solver=solver, precision=precision).fit(ordered_x)
            np.testing.assert_allclose(pca.explained_variance_, variances, rtol=tolerance)
            np.testing.assert_allclose(pca.components_, components * signs[:, None], atol=1e-5)


def test_float32_variances_are_accurate_with_large_offset(rng):
    x = (rng.normal(size=(1000, 3)) * [3, 2, 1] + 1e4).astype("f4")
    assert fx.PCA().fit(x).explained_variance_.round(2).tolist() == [8.84, 3.73, 1.04]


@pytest.mark.parametrize("solver", SOLVERS)
def test_float32_spectra_variances_match_reference(solver, data_directory):
    x = pd.read_csv(data_directory / "tables/nir_milk_powder.csv").iloc[:, 2:].to_numpy("f4")
    actual = fx.PCA(50, solver=solver).fit(x).explained_variance_
    np.testing.assert_allclose(actual, compute_reference_pca(x, 50)[0], rtol=1e-4)


@pytest.mark.parametrize("offset", [0, 1e6])
def test_large_float32_gram_matrix_is_accurate(offset, rng):
    signal = rng.normal(size=(300, 40)) * 0.7 ** np.arange(40) @ rng.normal(size=(40, 24_000))
    x = (signal + offset).astype("f4")
    variances, components = compute_reference_pca(x, 30)
    for n_components in (
        (8, 12) if offset else (8, 30)
    ):  # within and beyond the resolution of float32
        model = fx.PCA(n_components).fit(x)
        nonzero_mask = model.explained_variance_ > 0
        assert nonzero_mask[:8].all()
        np.testing.assert_allclose(
            model.explained_variance_[nonzero_mask],
            variances[:n_components][nonzero_mask],
            rtol=1e-5,
        )
        np.testing.assert_allclose(
            np.abs(model.components_ @ components.T).diagonal()[:8], 1, atol=1e-6
        )


@pytest.mark.parametrize("scale", [1.0, 1e25, 1e-25])
def test_float32_matmul_is_used_only_when_accurate_enough(scale, rng):
    rotation = np.linalg.qr(rng.normal(size=(300, 300)))[0]
    x = ((rng.normal(size=(24_000, 300)) * 0.9 ** np.arange(300) @ rotation + 3) * scale).astype(
        "f4"
    )
    expected = np.linalg.eigvalsh(np.cov(x.T, dtype="f8"))[::-1]
    pca_20, pca_100 = fx.PCA(20).fit(x), fx.PCA(100).fit(x)
    assert pca_20.moments_.in_float32 == (scale == 1)
    assert not pca_100.moments_.in_float32
    np.testing.assert_allclose(pca_20.explained_variance_, expected[:20], rtol=1e-4)
    np.testing.assert_allclose(pca_100.explained_variance_, expected[:100], rtol=1e-4)
    if scale == 1:
        with pytest.raises(ValueError, match="precision='float64'"):
            pca_20.refit(n_components=100)
        with pytest.raises(ValueError, match="precision='float64'"):
            pca_20.set_params(n_components=100).partial_fit(x[:5]).transform(x)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_autocast_and_matmul_precision_do_not_affect_result(device, rng):
    x = rng.normal(size=(24_000, 300)).astype("f4")
    expected = fx.PCA(5, device=device).fit_transform(x)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device):
            np.testing.assert_array_equal(fx.PCA(5, device=device).fit_transform(x), expected)
            assert torch.is_autocast_enabled(device)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("solver", SOLVERS)
def test_null_components_whiten_to_zero(solver, dtype, rng):
    x = (rng.normal(size=(200, 2)) @ rng.normal(size=(2, 10)) + 100).astype(dtype)
    features = (
        fx.PCA(whiten=True, solver=solver).fit(x).transform(x + 1e-4 * rng.normal(size=x.shape))
    )
    np.testing.assert_allclose(features[:, :2].std(axis=0, ddof=1), 1, rtol=1e-3)
    assert not features[:, 2:].any()


@pytest.mark.parametrize("standardize", [False, True])
def test_constant_column_does_not_mask_small_variance(standardize, rng):
    x = np.c_[np.full(1000, 14.62), 1e-12 * rng.normal(size=1000)]
    pca = fx.PCA(standardize=standardize).fit(x)
    np.testing.assert_allclose(pca.explained_variance_ratio_, [1, 0])
    np.testing.assert_allclose(pca.components_[0], [0, 1])


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("standardize", [False, True])
def test_inverse_transform_and_reconstruction_error_are_consistent(whiten, standardize, iris):
    x, options = iris[0], {"whiten": whiten, "standardize": standardize}
    full_pca, truncated_pca = fx.PCA(**options).fit(x), fx.PCA(2, **options).fit(x)
    np.testing.assert_allclose(full_pca.inverse_transform(full_pca.transform(x)), x)
    residuals = (
        truncated_pca.inverse_transform(truncated_pca.transform(x)) - x
    ) / truncated_pca.scale_
    np.testing.assert_allclose(truncated_pca.reconstruction_error(x), (residuals**2).sum(axis=1))


@pytest.mark.parametrize("solver", SOLVERS)
def test_fractional_n_components_selects_by_explained_variance(solver, digits):
    cumulative_ratios = np.cumsum(
        compute_reference_pca(digits[0][:300])[0] / digits[0][:300].var(axis=0, ddof=1).sum()
    )
    for variance_fraction in (0.9, 0.99):
        pca = fx.PCA(variance_fraction, solver=solver).fit(digits[0][:300])
        assert pca.n_components_ == np.searchsorted(cumulative_ratios, variance_fraction) + 1


def test_standardized_loadings_equal_correlations(iris):
    frame = pd.DataFrame(iris[0], columns=list("abcd"))
    pca = fx.PCA(2, standardize=True).fit(frame)
    expected = np.corrcoef(frame["c"], pca.transform(frame)[:, 1])[0, 1]
    assert pca.loadings_.loc["c", "pca1"] == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(900, 400), (300, 900)])
@pytest.mark.parametrize("standardize", [False, True])
def test_sparse_input_matches_dense(shape, standardize, rng):
    x = sp.random_array(shape, density=0.02, rng=rng, format="csr")
    sparse_pca, dense_pca = (
        fx.PCA(5, standardize=standardize).fit(matrix) for matrix in (x, x.toarray())
    )
    np.testing.assert_allclose(
        sparse_pca.explained_variance_, dense_pca.explained_variance_, rtol=1e-8
    )
    np.testing.assert_allclose(sparse_pca.transform(x), dense_pca.transform(x.toarray()), atol=1e-3)
    errors = sparse_pca.reconstruction_error(x.toarray())
    np.testing.assert_allclose(sparse_pca.reconstruction_error(x), errors, rtol=1e-8)


def test_sparse_input_is_not_densified(rng):
    x = sp.random_array((200_000, 200_000), density=2e-6, rng=rng, format="csr")
    x.data[:3] = 90, 60, 30
    tracemalloc.start()
    features = fx.PCA(3).fit_transform(x)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2e8
    assert features.max() > 89


def test_wide_data_is_fitted_without_covariance_matrix(rng):
    x = rng.standard_normal((20, 200_000), np.float32)
    pca = fx.PCA(5).fit(x)
    np.testing.assert_allclose(pca.explained_variance_, compute_reference_pca(x, 5)[0], rtol=1e-8)
    with pytest.raises(ValueError, match="cannot take more data"):
        pca.partial_fit(x)
    for model in (fx.PCA(5, solver="covariance"), fx.VIFSelector(), fx.CorrelationMerger()):
        with pytest.raises(ValueError, match="limited to 16,384 columns"):
            model.fit(x)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("rank_by", ["j_measure", "variability"])
def test_rank_by_orders_components_by_class_separation(rank_by, solver, rng):
    y = rng.choice(3, 300, p=[0.6, 0.3, 0.1])
    x = rng.normal(size=(300, 3)) * [9, 5, 0.1] + np.outer(y, [0, 0, 1])
    scores = fx.PCA().fit_transform(x)
    class_means = np.array([scores[y == label].mean(axis=0) for label in range(3)])
    expected = np.bincount(y) @ class_means**2 / (scores**2).sum(axis=0)
    if rank_by == "variability":
        expected = class_means.var(axis=0) / np.mean(
            [scores[y == label].var(axis=0) for label in range(3)], axis=0
        )
    pca = fx.PCA(2, rank_by=rank_by, solver=solver).fit(x, y)
    np.testing.assert_allclose(pca.scores_, np.sort(expected)[:0:-1], rtol=1e-6)
    assert pca.components_[0, 2] > 0.99


def test_invalid_n_components_error_states_limit(iris):
    with pytest.raises(ValueError, match="at most 4"):
        fx.PCA(5).fit(iris[0])
    with pytest.raises(ValueError, match="n_components should be"):
        fx.PCA(1.5).fit(iris[0])


def test_half_does_not_round_fitted_statistics(iris):
    pca = fx.PCA().fit(iris[0] + 1e4)
    np.testing.assert_array_equal(pca.mean_, pca.half().mean_)


@pytest.mark.gpu
@pytest.mark.parametrize("solver", [*SOLVERS, "sparse"])
def test_gpu_solvers_match_cpu(solver, rng):
    x = sp.random_array((900, 700), density=0.05, rng=rng, format="csr")
    x, solver = (x, "auto") if solver == "sparse" else (x.toarray(), solver)
    expected, actual = (
        fx.PCA(5, solver=solver, device=device).fit_transform(x) for device in ("cpu", "cuda")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_frames_with_integer_column_names_and_mixed_dtypes_are_supported(iris, rng):
    frame = pd.DataFrame(iris[0])
    pca = fx.PCA().fit(frame)
    for reordered_frame in (frame[[2, 0, 3, 1]], frame.iloc[:, ::-1]):
        np.testing.assert_allclose(pca.transform(reordered_frame), pca.transform(frame))
    first_column, second_column = (rng.normal(size=(2, 300)) + 1000).astype("f4")
    mixed_frame = pd.DataFrame(
        {
            "a": first_column,
            "b": second_column,
            "c": first_column + second_column,
            "time": 2**40 + rng.integers(9, size=300),
        }
    )
    assert np.isinf(fx.vif(mixed_frame)).tolist() == [True, True, True, False]


def test_model_fitted_in_inference_mode_passes_gradcheck(iris):
    with torch.inference_mode():
        pca = fx.PCA(2).fit(iris[0])
    assert torch.autograd.gradcheck(pca, torch.tensor(iris[0][:2], requires_grad=True))


@pytest.mark.parametrize("solver", ["covariance", "gram", "batched"])
@pytest.mark.parametrize("shape", [(300, 5), (500, 300), (30, 60)])
def test_small_variances_are_resolved_next_to_large_ones(solver, shape, rng):
    scales = rng.permutation(np.r_[2e8, 3e7, 55, np.geomspace(10, 0.01, shape[1] - 3)])
    x = rng.normal(size=shape) * scales + 3 * scales
    x = np.c_[x, x[:, scales > 1e7] @ [1, -1]]  # a linearly dependent column
    rank = min(shape[0] - 1, shape[1])
    expected = np.linalg.svd(x - x.mean(axis=0), compute_uv=False) ** 2 / (len(x) - 1)
    for n_components in (4, rank + 1):
        if solver == "batched":
            model = fx.BatchedPCA(n_components, whiten=True)
            features, variance = model.fit_transform(x[None])[0], model.explained_variance_[0]
        else:
            model = fx.PCA(n_components, whiten=True, solver=solver)
            features, variance = model.fit_transform(x), model.explained_variance_
        nonzero_mask = np.arange(n_components) < rank
        np.testing.assert_allclose(variance, expected[:n_components] * nonzero_mask, rtol=1e-4)
        np.testing.assert_allclose(np.cov(features.T), np.diag(nonzero_mask * 1.0), atol=1e-3)


def test_iterative_solver_rejects_extreme_column_scales(rng):
    x = rng.normal(size=(300, 4)) * [1, 2e8, 55, 3]
    with pytest.raises(ValueError, match="column 1 is over a million times larger"):
        fx.PCA(3, solver="iterative").fit(x)


@pytest.mark.parametrize(
    ("x", "message"), [([[1, 2], [3]], "equal lengths"), ([["1", "a"], ["2", "3"]], "hold numbers")]
)
def test_ragged_or_non_numeric_rows_raise_fx_error(x, message):
    with pytest.raises(FxError, match=message):
        fx.PCA(1).fit(x)
