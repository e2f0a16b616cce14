import weakref
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback

import fx
from fx.runtime.cuda_graphs import GraphedStep, pause_garbage_collection

pytestmark = pytest.mark.gpu


def test_replay_uses_new_arguments_and_seeds():
    device = torch.device("cuda", 0)
    generator, input_sum, call_sizes = torch.Generator(device), torch.zeros((), device=device), []

    def run_step(x, scale):
        call_sizes.append(len(x))
        input_sum.add_(x.sum())
        return x * scale + torch.rand(len(x), generator=generator, device=device)

    graphed_step = GraphedStep(run_step, device, generator)
    for seed, row_count in enumerate([3, 3, 3, 2, 3]):
        x = torch.full((row_count,), float(seed), device=device)
        expected = x * seed + torch.rand(
            row_count, generator=generator.manual_seed(seed), device=device
        )
        generator.manual_seed(seed)
        assert torch.equal(graphed_step(x, float(seed)), expected)
    assert call_sizes == [3, 3, 2]
    assert input_sum.item() == 27


@pytest.mark.parametrize(
    "model",
    [
        fx.DenseAutoencoder(4, hidden=[32, 32], augment=0.5, noise=0.1, optimizer="muon"),
        fx.DenseAutoencoder(4, hidden=[16], variational=True, precision="mixed"),
        fx.ConvAutoencoder(4, channels=[4], contrastive=1.0, masking=0.1),
    ],
    ids=["muon", "variational", "contrastive"],
)
def test_cuda_graphs_do_not_change_training_history(model, digits, monkeypatch):
    x = digits[0][:300].reshape(-1, 8, 8)
    model.set_params(max_epochs=2, batch_size=64, random_state=0, device="cuda")
    expected = model.fit(x).history_
    monkeypatch.setattr(
        GraphedStep, "__call__", lambda graph, *args: graph.step(*map(graph._as_tensor, args))
    )
    pd.testing.assert_frame_equal(model.fit(x).history_, expected, check_exact=True)


def test_graph_steps_match_lightning_steps(digits):
    model = fx.DenseAutoencoder(4, hidden=[32, 32], augment=0.5, optimizer="muon", max_epochs=1)
    model.set_params(batch_size=256, random_state=0, device="cuda")
    expected = model.fit_transform(digits[0])
    np.testing.assert_array_equal(model.fit_transform(digits[0], callbacks=[Callback()]), expected)


@pytest.mark.parametrize("should_fail", [False, True])
def test_cuda_graphs_are_freed_after_fit(should_fail, digits, monkeypatch):
    graph_refs, original_capture = [], GraphedStep._capture_graph

    def track_capture(graphed_step, inputs):
        graph_refs.append(weakref.ref(graph := original_capture(graphed_step, inputs)))
        return graph

    monkeypatch.setattr(GraphedStep, "_capture_graph", track_capture)
    model = fx.DenseAutoencoder(4, hidden=[32, 32], optimizer="muon", max_epochs=1, device="cuda")
    model.set_params(learning_rate=1e30 if should_fail else 1e-3)
    with pause_garbage_collection():
        fx.TSNE(max_iter=6, perplexity=3, device="cuda").fit(digits[0][:50])
        with pytest.raises(FloatingPointError) if should_fail else nullcontext():
            model.fit(digits[0][:200])
        assert [graph() for graph in graph_refs] == [None] * 3
