"""Common estimator contract, parametrized over all matrix extractors."""

import copy
import logging
import pickle
import random
import signal
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from threadpoolctl import threadpool_info, threadpool_limits
from tracing import assert_traceable

import fx
from fx.core.parameters import to_builtin
from fx.core.state import FittedModule

TRAINING_OPTIONS = {"max_epochs": 2, "random_state": 0}
MODELS = [
    fx.PCA(2),
    fx.PCA(),
    fx.PCA(2, whiten=True, standardize=True),
    fx.PCA(2, missing="em"),
    fx.LDA(),
    fx.LSA(2),
    fx.SEPCOR(),
    fx.CorrelationMerger(),
    fx.CorrelationMerger(merge="weighted"),
    fx.VIFSelector(),
    fx.InformationGainSelector(2),
    fx.ChainSelector(2),
    fx.TablePreparation(),
    fx.DenseAutoencoder(2, hidden=[8], **TRAINING_OPTIONS),
    fx.ConvAutoencoder(2, channels=[4], **TRAINING_OPTIONS),
    fx.KMeans(3),
    fx.TableScaler(),
    fx.Neighbors(3),
    fx.TSNE(perplexity=2, max_iter=30, random_state=0),
    fx.UMAP(n_neighbors=5, max_iter=30, random_state=0),
]
NEIGHBOR_ESTIMATORS = (fx.Neighbors, fx.TSNE, fx.UMAP)
MODEL_IDS = [f"{index}-{type(model).__name__}" for index, model in enumerate(MODELS)]
COLUMNS = ["d", "b", "c", "a"]


@pytest.fixture(scope="module", params=MODELS, ids=MODEL_IDS)
def fitted_model(request, iris):
    frame = pd.DataFrame(iris[0], columns=COLUMNS)
    return clone(request.param).set_params(device="cpu").fit(frame, iris[1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model", MODELS, ids=MODEL_IDS)
def test_estimator_passes_sklearn_checks(model):
    if isinstance(model, fx.ConvAutoencoder):
        pytest.skip("requires images; check_estimator generates arbitrary feature counts")
    check_estimator(clone(model).set_params(device="cpu"), on_skip=None)


def test_output_type_and_dtype_match_input(fitted_model, iris):
    x = iris[0]
    expected = fitted_model.transform(x)
    assert isinstance(expected, np.ndarray)
    assert expected.dtype == np.float64
    assert expected.shape == (150, len(fitted_model.get_feature_names_out()))
    assert torch.equal(fitted_model.transform(torch.tensor(x)), torch.tensor(expected))
    assert torch.allclose(fitted_model(torch.tensor(x)), torch.tensor(expected), atol=1e-5)
    assert fitted_model.transform(x.astype("f4")).dtype == np.float32
    assert fitted_model.transform(x[:0]).shape == (0, expected.shape[1])
    output_frame = copy.deepcopy(fitted_model).set_output(transform="pandas").transform(x)
    assert list(output_frame.columns) == list(fitted_model.get_feature_names_out())


def test_columns_are_matched_by_name(fitted_model, iris):
    frame = pd.DataFrame(iris[0], columns=COLUMNS)
    reordered_frame = frame[sorted(COLUMNS)].assign(extra="text")
    np.testing.assert_allclose(
        fitted_model.transform(reordered_frame), fitted_model.transform(frame), atol=1e-5
    )
    with pytest.raises(ValueError, match="no column 'c'"):
        fitted_model.transform(frame.drop(columns="c"))


@pytest.mark.parametrize("model", MODELS, ids=MODEL_IDS)
def test_array_layouts_are_accepted_and_not_modified(model, iris, tmp_path):
    x, y = iris[0].astype("f2").astype("f4"), iris[1]
    np.save(tmp_path / "x.npy", x)
    expected = clone(model).fit(x, y).transform(x)
    reversed_view, memmap = x[::-1].copy()[::-1], np.load(tmp_path / "x.npy", mmap_mode="r")
    for array in (x.copy(), reversed_view, x.astype(">f4"), np.asfortranarray(x), memmap):
        np.testing.assert_allclose(clone(model).fit(array, y).transform(array), expected, atol=2e-4)
        np.testing.assert_array_equal(array, x)
    x_float16 = x.astype("f2")
    np.testing.assert_allclose(
        clone(model).fit(x_float16, y).transform(x_float16), expected, atol=2e-4
    )


def test_serialization_preserves_transform(fitted_model, iris, tmp_path):
    fitted_model.save(tmp_path / "model")
    restored_model = clone(fitted_model)
    torch.nn.Sequential(restored_model).load_state_dict(
        torch.nn.Sequential(fitted_model).state_dict()
    )
    model_copies = (
        fx.load(tmp_path / "model"),
        pickle.loads(pickle.dumps(fitted_model)),
        restored_model,
    )
    for model_copy in model_copies:
        np.testing.assert_allclose(
            model_copy.transform(iris[0]), fitted_model.transform(iris[0]), atol=1e-12
        )
        assert list(model_copy.feature_names_in_) == COLUMNS
    assert to_builtin(model_copies[0].get_params()) == to_builtin(fitted_model.get_params())


def test_forward_passes_gradcheck(fitted_model, iris):
    x = torch.tensor(iris[0][:3], requires_grad=True)
    if isinstance(fitted_model, NEIGHBOR_ESTIMATORS):
        assert not fitted_model(x).requires_grad
    else:
        assert torch.autograd.gradcheck(
            fitted_model, x, eps=1e-2, atol=1e-2, check_undefined_grad=False
        )


def test_model_is_traceable_or_export_raises(fitted_model, iris, working_directory):
    if isinstance(fitted_model, NEIGHBOR_ESTIMATORS):
        with pytest.raises(ValueError, match=f"{type(fitted_model).__name__} cannot be exported: "):
            fx.export(fitted_model, "model.onnx")
    else:
        assert_traceable(fitted_model, torch.tensor(iris[0], dtype=torch.float32))


def test_partially_fitted_and_batched_pca_are_traceable(iris):
    x = torch.tensor(iris[0])
    assert_traceable(fx.Model.of(fx.PCA(3).partial_fit(x), fx.LSA(2).fit(x[:, :3])), x)
    assert_traceable(fx.BatchedPCA(2).fit(x.view(3, 50, 4)), x.view(3, 50, 4), axis=1)


@pytest.mark.simulated
def test_forward_on_gpu_does_not_synchronize(fitted_model, count_kernels, iris):
    model, x = copy.deepcopy(fitted_model).cuda(), torch.tensor(iris[0]).cuda()
    with count_kernels() as counters:
        assert model(x).is_cuda
    # A neighbor search synchronizes to check its rounding error.
    assert not counters.synchronizations or isinstance(fitted_model, NEIGHBOR_ESTIMATORS)


@pytest.mark.parametrize("model", MODELS, ids=MODEL_IDS)
def test_fit_restores_global_settings(model, iris, working_directory, request):
    clone(model).fit(*iris)  # Warm up: imports add warning filters and thread pools.

    def get_settings():
        rng_states = (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist())
        precision_flags = (torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision())
        runtime_settings = (
            torch.is_grad_enabled(),
            torch.get_num_threads(),
            signal.getsignal(signal.SIGINT),
        )
        return (
            rng_states,
            precision_flags,
            runtime_settings,
            random.getstate(),
            logging.getLogger().level,
        )

    with threadpool_limits(3):  # With 1 thread, a leaked limit of 1 would be undetectable.
        torch.set_num_threads(3)
        request.addfinalizer(lambda: torch.set_num_threads(1))
        settings_before = get_settings(), threadpool_info(), list(warnings.filters)
        clone(model).fit(*iris).transform(iris[0])
        settings_after = (
            get_settings(),
            threadpool_info()[: len(settings_before[1])],
            list(warnings.filters),
        )
    assert settings_after == settings_before
    assert not list(working_directory.iterdir())


def test_failed_fit_preserves_state(fitted_model, iris):
    x, model = iris[0].copy(), copy.deepcopy(fitted_model)
    x[7, 2] = x[90, 0] = np.inf
    with pytest.raises(ValueError, match=r"row 7, column '?x?2'? is infinite"):
        model.fit(x, iris[1])
    np.testing.assert_array_equal(model.transform(iris[0]), fitted_model.transform(iris[0]))


def test_interrupted_fit_preserves_state(fitted_model, iris, monkeypatch):
    model, set_buffers = copy.deepcopy(fitted_model), FittedModule._set_buffers
    call_log, last_call_number = [], None

    def set_buffers_or_interrupt(module, **tensors):
        set_buffers(module, **tensors)
        call_log.append(None)
        if len(call_log) == last_call_number:
            raise KeyboardInterrupt

    monkeypatch.setattr(FittedModule, "_set_buffers", set_buffers_or_interrupt)
    x = iris[0][:, ::-1] * 3 + 7
    clone(model).fit(x, iris[1])
    call_log, last_call_number = [], len(call_log)
    with pytest.raises(KeyboardInterrupt):
        model.fit(x, iris[1])
    torch.testing.assert_close(model.state_dict(), fitted_model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("leading_steps", [[], [StandardScaler()]], ids=["fx", "mixed"])
def test_failed_step_preserves_earlier_steps(leading_steps, fitted_model, iris):
    model = fx.Model.of(*leading_steps, clone(fitted_model), fx.LDA()).fit(*iris)
    expected = model.transform(iris[0])
    with pytest.raises(ValueError, match=r"two classes|found 0 feature"):
        model.fit(iris[0] * 3 + 7, ["a"] * 150)
    np.testing.assert_array_equal(model.transform(iris[0]), expected)


@pytest.mark.parametrize("model", MODELS, ids=MODEL_IDS)
def test_unfitted_model_and_invalid_device_raise(model, iris):
    with pytest.raises(NotFittedError):
        clone(model).transform(iris[0])
    with pytest.raises(ValueError, match="'cuda:99' is absent"):
        clone(model).set_params(device="cuda:99").fit(*iris)
    with pytest.raises(ValueError, match="device should be"):
        clone(model).set_params(device=3.5).fit(*iris)


def test_grid_search_selects_n_components(iris):
    pipeline = make_pipeline(fx.PCA(), LogisticRegression())
    grid_search = GridSearchCV(pipeline, {"pca__n_components": np.array([1, 3])}, cv=3).fit(*iris)
    assert grid_search.best_params_ == {"pca__n_components": 3}


@pytest.mark.gpu
def test_model_moved_to_gpu_matches_cpu(fitted_model, iris):
    gpu_model = copy.deepcopy(fitted_model).to("cuda")
    gpu_features = gpu_model.transform(torch.tensor(iris[0]).cuda())
    assert gpu_features.is_cuda
    np.testing.assert_allclose(gpu_features.cpu(), fitted_model.transform(iris[0]), atol=1e-3)
    method_inputs = dict.fromkeys(("predict", "predict_proba", "reconstruction_error"), iris[0])
    for method_name, x in (
        method_inputs | {"inverse_transform": gpu_features.cpu().numpy()}
    ).items():
        if hasattr(fitted_model, method_name):
            np.testing.assert_allclose(
                getattr(gpu_model, method_name)(x), getattr(fitted_model, method_name)(x), atol=1e-2
            )


@pytest.mark.gpu
@pytest.mark.parametrize("model", MODELS[:-2], ids=MODEL_IDS[:-2])
def test_gpu_fit_matches_cpu_fit(model, iris, tmp_path):
    cpu_model, gpu_model = (
        clone(model).set_params(device=device).fit(*iris) for device in ("cpu", "cuda")
    )
    gpu_model.save(tmp_path / "model")
    tolerance = 0.1 if "max_epochs" in model.get_params() else 1e-8
    actual = fx.load(tmp_path / "model").transform(iris[0])
    np.testing.assert_allclose(actual, cpu_model.transform(iris[0]), atol=tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cpu", "cuda", "auto"])
@pytest.mark.parametrize("model", MODELS, ids=MODEL_IDS)
def test_fit_is_deterministic_with_cuda_as_default_device(model, device, iris, tmp_path):
    model = clone(model).set_params(device=device)
    expected = model.fit(*iris).transform(iris[0])
    with torch.device("cuda"):
        model.fit(*iris).save(tmp_path / "model")
        actual, loaded_features = (
            estimator.transform(iris[0])
            for estimator in (model, fx.load(tmp_path / "model", device))
        )
        feature_names = model.get_feature_names_out()
    uses_sparse_matmul = isinstance(model, fx.LSA)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9 if uses_sparse_matmul else 0)
    np.testing.assert_allclose(loaded_features, expected, atol=1e-5)
    assert len(feature_names) == actual.shape[1]


@pytest.mark.simulated
@pytest.mark.parametrize("model", MODELS, ids=MODEL_IDS)
def test_gpu_reductions_are_deterministic(model, count_kernels, iris):
    with count_kernels() as counters:
        clone(model).set_params(device="cuda").fit(*iris).transform(iris[0])
    assert counters.calls
    assert counters.nondeterministic_operators <= ({"mm"} if isinstance(model, fx.LSA) else set())
