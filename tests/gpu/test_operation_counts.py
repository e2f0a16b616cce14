"""Kernel, synchronization and transfer counts on the simulated CUDA device."""

import threading
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from sklearn.base import clone

import fx
from fx.core import accumulation, matrix_extractor
from fx.embedding import indexed_job
from fx.embedding.image.preprocessing import Preprocessing
from fx.io.items import FileItems
from fx.linalg import matmul
from fx.neighbors.index import Index
from fx.runtime import parallel

pytestmark = pytest.mark.simulated


def make_correlated_data(rng, column_count):
    return (
        rng.normal(size=(500, 5)) @ rng.normal(size=(5, column_count))
        + rng.normal(size=(500, column_count)) / 9
    )


def test_class_sums_use_matmul(count_kernels, rng):
    with count_kernels() as counters:
        fx.LDA(device="cuda").fit(rng.normal(size=(3000, 8)), np.arange(3000) % 3)
    assert not any("embedding_bag" in name for name in counters.kernels)
    assert ("mm", ((torch.float64, (3, 3000)), (torch.float64, (3000, 8)))) in counters.calls


@pytest.mark.parametrize("model", [fx.PCA(3), fx.PCA(3, solver="iterative"), fx.LDA()], ids=str)
def test_float32_accumulation_length_is_bounded(model, count_kernels, rng):
    y = np.arange(135_000) % 2
    x = (rng.random((len(y), 128)) < 0.3 + 0.1 * y[:, None]).astype("f4")
    with count_kernels() as counters:
        actual = clone(model).set_params(device="cuda").fit(x, y).explained_variance_ratio_
    float64_model = clone(model).set_params(device="cpu", precision="float64").fit(x, y)
    np.testing.assert_allclose(actual, float64_model.explained_variance_ratio_, rtol=1e-5)
    assert 0 < counters.longest_float32_sum <= matmul.MAX_FLOAT32_ROWS
    # A sequential float32 sum is accurate over `FLOAT32_ROWS` rows, but not over all rows.
    squared_deviations = np.square(x - x.mean(axis=0))
    errors = np.abs(
        squared_deviations.cumsum(axis=0)[:, :8]
        / squared_deviations[:, :8].cumsum(axis=0, dtype="f8")
        - 1
    )
    assert errors[matmul.MAX_FLOAT32_ROWS].max() < 3e-5
    assert errors[-1].max() > 1e-4


@pytest.mark.parametrize("solver", ["iterative", "gram"])
def test_matrix_is_uploaded_once_if_it_fits_in_memory(solver, count_kernels, hardware, rng):
    x = rng.normal(size=(600, 12_000)) * np.geomspace(100, 1, 12_000) ** 4
    x[:, :3] *= [400, 200, 100]  # Well-separated eigenvalues converge in few iterations.
    model = fx.PCA(3, solver=solver, device="cuda")
    with count_kernels() as default_counters:
        expected = model.fit(x).components_
    hardware.free_bytes = x.nbytes
    with count_kernels() as low_memory_counters:
        np.testing.assert_allclose(model.fit(x).components_, expected, atol=1e-6)
    assert sum(default_counters.uploads) < 1.1 * x.nbytes
    assert sum(low_memory_counters.uploads) > 2.9 * x.nbytes


@pytest.mark.parametrize(
    "model",
    [fx.CorrelationMerger(merge="weighted"), fx.VIFSelector(), fx.SEPCOR(), fx.ChainSelector(5)],
    ids=str,
)
def test_selector_loops_run_on_host(model, count_kernels, rng):
    sync_counts = []
    for column_count in (30, 150):
        with count_kernels() as counters:
            selector = (
                clone(model)
                .set_params(device="cuda")
                .fit(make_correlated_data(rng, column_count), np.arange(500) % 2)
            )
        sync_counts.append(counters.synchronizations.total())
    assert (~selector.reasons_["kept"]).sum() > 60
    assert sync_counts[1] <= sync_counts[0] + 10


def test_batched_pca_splits_wide_batches_without_qr(count_kernels, rng):
    x = rng.normal(size=(40_000, 3, 5))
    with count_kernels() as counters:
        model = fx.BatchedPCA(3, device="cuda").fit(x)
    assert "linalg_qr" not in counters.kernels
    assert len(counters.calls) < 200
    components = model.components_  # Three centered rows have rank 2.
    np.testing.assert_allclose(
        components @ components.mT, np.broadcast_to(np.eye(3), (len(x), 3, 3)), atol=1e-9
    )
    np.testing.assert_allclose(components[-1, :2], fx.PCA(2).fit(x[-1]).components_, atol=1e-9)


def test_neighbor_search_uses_float32_matmul_within_cells(count_kernels, rng):
    centers = rng.normal(size=(40, 20)) * 3
    x = torch.tensor(centers[rng.integers(40, size=8000)] + rng.normal(size=(8000, 20))).float()
    kth_distance = (
        torch.cdist(x.double(), x.double()).square().topk(31, largest=False).values[:, -1:]
    )
    for build_index, max_fraction in ((Index, 1.1), (Index.from_clustering, 0.4)):
        with count_kernels() as counters:
            index = build_index(x.cuda())
            neighbors = index.search(x.cuda(), 31, index.calibrate_probe_count(31))
        assert (neighbors.sq_distances.cpu() <= kth_distance * 1.0001).float().mean() > 0.97
        operands = [operands for name, operands in counters.calls if name == "mm"]
        assert {dtype for (dtype, _), _ in operands} == {torch.float32}
        assert (
            sum(left_shape[0] * right_shape[1] for (_, left_shape), (_, right_shape) in operands)
            < max_fraction * len(x) ** 2
        )
        assert counters.synchronizations.total() < 30
        assert not counters.nondeterministic_operators


def test_tsne_reduces_input_in_batches(count_kernels, rng):
    x = rng.random((4000, 1000), np.float32)
    with count_kernels() as counters:
        fx.TSNE(max_iter=3, perplexity=3, device="cuda").fit(x)
    assert max(counters.uploads) < 0.6 * x.nbytes
    assert sum(counters.downloads) < x.nbytes / 10


def split_calls_by_step(step_boundaries, counters):
    """Return the kernel calls of each step, and the total synchronization count."""
    step_kernels = [tuple(counters.calls[i:j]) for (i, _), (j, _) in pairwise(step_boundaries)]
    return step_kernels, step_boundaries[-1][1] - step_boundaries[0][1]


@pytest.mark.parametrize("row_count", [2500, 500])
def test_tsne_steps_use_cuda_graphs_without_triton(row_count, count_kernels, rng):
    x, fit_counters = rng.normal(size=(row_count, 5)), []
    for step_count in (12, 30):
        with count_kernels() as counters:
            fx.TSNE(perplexity=5, max_iter=step_count, device="cuda").fit(x)
        fit_counters.append(counters)
    assert fit_counters[1].kernels["replay"] - fit_counters[0].kernels["replay"] == 18
    assert fit_counters[0].synchronizations == fit_counters[1].synchronizations


@pytest.mark.parametrize(("max_exact_rows", "kernel_count"), [(10, 9), (100, 4)])
def test_fused_tsne_step_launches_expected_kernel_count(
    max_exact_rows, kernel_count, count_kernels, triton_kernels, rng, monkeypatch
):
    monkeypatch.setattr("fx.manifold.tsne_optimizer.MAX_PAIRWISE_ROWS", max_exact_rows)
    with count_kernels() as counters:
        fx.TSNE(perplexity=2, max_iter=2, device="cuda").fit(rng.normal(size=(12, 3)))
    assert counters.graph_sizes == [kernel_count]


def test_fused_umap_step_launches_one_kernel(count_kernels, triton_kernels, rng):
    x, call_counts = rng.normal(size=(12, 3)), []
    for step_count in (1, 1, 4):  # The first fit also runs the kernel's self-check.
        with count_kernels() as counters:
            fx.UMAP(n_neighbors=4, max_iter=step_count, device="cuda").fit(x)
        call_counts.append(len(counters.calls))
    assert call_counts[2] - call_counts[1] == 3


@pytest.mark.parametrize(("offset", "second_pass_count"), [(0, 0), (1e4, 1)])
def test_binned_search_does_not_loop_over_cells(
    offset, second_pass_count, count_kernels, triton_kernels, rng
):
    x = rng.normal(size=(3000, 8)) + offset * rng.integers(3, size=(3000, 1))
    index = Index.from_clustering(torch.from_numpy(x).float().cuda())
    index.search(index.points[:1], 5, 20)  # Warm up: runs the kernels' self-check.
    with count_kernels() as counters:
        index.search(index.points[::30], 5, 20)
    assert counters.kernels["minimize_half_distances"] == 1
    assert counters.kernels["minimize_sq_distances"] == second_pass_count
    assert counters.kernels["topk"] == 1 + second_pass_count
    assert counters.synchronizations.total() == 1


@pytest.mark.parametrize("model", [fx.PCA(3), fx.LDA()], ids=str)
def test_uint8_input_is_uploaded_once_from_pinned_memory(model, count_kernels, rng):
    x, y = rng.integers(256, size=(20_000, 200), dtype=np.uint8), np.arange(20_000) % 3
    model = clone(model).set_params(device="cuda")
    for operation in (lambda: model.fit(x, y), lambda: model.transform(x)):
        with count_kernels() as counters:
            operation()
        assert x.nbytes <= sum(counters.uploads) < 1.1 * x.nbytes
        assert sum(counters.pageable_uploads) < 0.01 * x.nbytes
    assert not counters.synchronizations


def test_next_chunk_is_uploaded_before_synchronization(rng, monkeypatch):
    events, original_upload, isfinite = (
        [],
        matrix_extractor.upload_tensor,
        accumulation.math.isfinite,
    )
    monkeypatch.setattr("fx.runtime.memory.GPU_CHUNK_NUMEL", 16_000)
    monkeypatch.setattr(
        matrix_extractor,
        "upload_tensor",
        lambda *args: events.append("upload") or original_upload(*args),
    )
    math_spy = SimpleNamespace(isfinite=lambda value: events.append("wait") or isfinite(value))
    monkeypatch.setattr(accumulation, "math", math_spy)
    fx.PCA(2, device="cuda").fit(rng.normal(size=(4000, 16)))
    assert events == ["upload", *["upload", "wait"] * 3, "wait"]


def test_nan_in_later_chunk_is_reported_with_row_index(rng, monkeypatch):
    monkeypatch.setattr("fx.runtime.memory.GPU_CHUNK_NUMEL", 16_000)
    for row_index in (1500, 3999):
        x = rng.normal(size=(4000, 16))
        x[row_index, 2] = np.nan
        with pytest.raises(ValueError, match=f"row {row_index}, column 2 is NaN"):
            fx.PCA(2, device="cuda").fit(x)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_training_step_is_one_graph_replay(optimizer, count_kernels, rng):
    images, fit_counters = rng.integers(256, size=(350, 8, 8), dtype=np.uint8), []
    options = {"hidden": [32, 32], "augment": 0.5, "optimizer": optimizer, "max_epochs": 1}
    options["random_state"] = 0  # The best weights are copied only if the loss improves.
    for batch_size in (63, 21):  # 5 steps, then 15
        with count_kernels() as counters:
            fx.DenseAutoencoder(4, batch_size=batch_size, device="cuda", **options).fit(images)
        fit_counters.append(counters)
    assert fit_counters[1].kernels - fit_counters[0].kernels == {"replay": 10}
    assert fit_counters[1].synchronizations == fit_counters[0].synchronizations


@pytest.mark.parametrize("input_kind", ["resident", "streamed", "loader"])
def test_training_step_with_callback_does_not_synchronize(input_kind, count_kernels, rng):
    step_boundaries, x = [], rng.integers(256, size=(1111, 784), dtype=np.uint8)
    callback = LambdaCallback(
        on_train_batch_end=lambda *_: step_boundaries.append(
            (len(counters.calls), counters.synchronizations.total())
        )
    )
    model = fx.DenseAutoencoder(
        8, max_epochs=1, memory_limit=5e-4 if input_kind == "streamed" else 2, device="cuda"
    )
    with count_kernels() as counters:
        loader = torch.utils.data.DataLoader(x, 100)
        model.fit(loader if input_kind == "loader" else list(loader), callbacks=[callback])
    step_kernels, sync_count = split_calls_by_step(step_boundaries[2:], counters)
    assert len(step_kernels) > 8
    assert len(set(step_kernels)) == 1
    assert not sync_count
    assert len(step_kernels[0]) <= 16
    assert "replay" in dict(step_kernels[0])


@pytest.mark.parametrize("input_kind", ["files", "floats", "device bytes", "loader"])
def test_all_input_types_use_full_float16_batches(
    input_kind, count_kernels, weights, make_image_files
):
    embedder = fx.ResNet50Embedder(weights, layer="layer1", batch_size=2, device="cuda").fit()
    embedder._data_config |= {"side": 16, "short_side": 16}
    x = torch.rand(15, 3, 20, 20)
    loader = torch.utils.data.DataLoader(x, 3)
    X = {
        "files": make_image_files(15),
        "floats": x,
        "device bytes": (x * 255).byte().cuda(),
        "loader": loader,
    }[input_kind]
    embedder.transform(X)
    with count_kernels() as counters:
        assert embedder.transform(X).shape == (15, 256)
    convolution_inputs = [operands[0] for name, operands in counters.calls if name == "convolution"]
    assert {(dtype, shape[0]) for dtype, shape in convolution_inputs} == {(torch.float16, 2)}
    assert counters.synchronizations.total() <= (0 if input_kind == "files" else 4)
    assert counters.kernels["cudnn_convolution_add_relu"] >= 3


def test_embedder_graph_replay_preserves_features(count_kernels, weights, make_image_files):
    embedder = fx.ResNet50Embedder(weights, layer="layer1", batch_size=2, device="cuda").fit()
    embedder._data_config |= {"side": 16, "short_side": 16}
    paths = make_image_files(17)
    with count_kernels() as counters:
        features = embedder.transform(paths)
    assert counters.kernels["replay"] == 8
    np.testing.assert_array_equal(features[-6:], embedder.transform(paths[-6:]))


def test_text_embedding_does_not_synchronize(count_kernels, text_model, monkeypatch):
    monkeypatch.setattr("fx.embedding.text.embedder._WINDOW_CHARACTERS", 200)
    monkeypatch.setattr("fx.embedding.text.embedder._GPU_TOKENS", 40)
    texts = [f"text {'a' * (index % 7)} {index}" for index in range(40)]
    expected = fx.TextEmbedder(text_model, device="cpu").transform(texts)
    embedder, thread_names = fx.TextEmbedder(text_model, device="cuda"), set()
    embedder.transform(texts[:1])
    original_encode = embedder._encode_texts
    embedder._encode_texts = lambda x: (
        thread_names.add(threading.current_thread().name) or original_encode(x)
    )
    with count_kernels() as counters:
        features = embedder.transform(texts)
    np.testing.assert_allclose(features, expected, atol=5e-3)
    assert not counters.synchronizations
    assert threading.current_thread().name not in thread_names


def test_torchrun_divides_decode_and_hash_workers_among_ranks(
    run_cli, weights, make_image_files, monkeypatch
):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr(parallel, "count_available_cores", lambda: 12)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(indexed_job, "_HASH_BATCH_SIZE", 1)

    def require_three_threads(function):
        barrier = threading.Barrier(3, timeout=20)
        return lambda *args: (barrier.wait(), function(*args))[1]

    monkeypatch.setattr(
        FileItems, "compute_fingerprint", require_three_threads(FileItems.compute_fingerprint)
    )
    monkeypatch.setattr(
        Preprocessing, "load_pixels", require_three_threads(Preprocessing.load_pixels)
    )
    make_image_files(6)
    arguments = ("--weights", weights, "--layer", "layer1", "--precision", "float32")
    assert "6 embedded" in run_cli("embed", "photos", *arguments, "--out", "e.parquet")
