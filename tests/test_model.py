"""`fx.Model`, and the estimator contract for extractors whose input is not a matrix."""

import copy
import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import Pipeline

import fx
from fx.core.state import Fitted


@pytest.fixture
def sales(rng):
    frame = pd.DataFrame(rng.normal(size=(300, 3)), columns=["noise", "size", "other"])
    frame["town"] = rng.choice(["north", "south"], 300).astype(object)
    frame.loc[:2, "town"] = "east"
    return frame, (frame["size"] + 2 * (frame["town"] == "north") > 1).astype(int)


def test_model_is_sklearn_pipeline_and_torch_module(iris, working_directory):
    fx.Model.of(fx.PCA(3), fx.LDA()).fit(*iris).save("model")
    model, x = fx.load("model"), torch.tensor(iris[0][:3], requires_grad=True)
    assert isinstance(model, fx.Model)
    assert isinstance(model, Pipeline)
    assert model.score(*iris) > 0.97
    expected = fx.LDA().fit_transform(fx.PCA(3).fit_transform(iris[0]), iris[1])
    restored_model = clone(model)
    restored_model.load_state_dict(model.state_dict())
    for model_copy in (
        model,
        restored_model,
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model),
    ):
        np.testing.assert_allclose(model_copy.transform(iris[0]), expected, atol=1e-10)
        np.testing.assert_allclose(model_copy(x).detach(), expected[:3], atol=1e-10)
    assert torch.autograd.gradcheck(model, x)
    assert list(model.children()) == list(model)
    assert model.get_feature_names_out().tolist() == ["lda0", "lda1"]
    assert model[:1].inverse_transform(model[:1].transform(iris[0])).shape == (150, 4)
    assert cross_val_score(model.set_params(pca=fx.PCA(2)), *iris).mean() > 0.9


@pytest.mark.gpu
def test_cuda_moves_all_steps(iris):
    model = fx.Model.of(fx.PCA(3), fx.LDA()).fit(*iris)
    expected = model.transform(iris[0])
    np.testing.assert_allclose(
        model.cuda()(torch.tensor(iris[0]).cuda()).cpu(), expected, atol=1e-9
    )


def test_saved_selector_refits_on_other_column_order_and_categories(run_cli, sales):
    frame, y = sales
    frame.assign(y=y).to_csv("sales.csv", index=False)
    run_cli("select", "sales.csv", "--target", "y", "--out", "out")
    model = fx.load("out/model.safetensors")
    scores = model[-1].reasons_["score"]
    reordered_model = clone(model).fit(frame[frame.columns[::-1]], y)
    pd.testing.assert_series_equal(
        reordered_model[-1].reasons_["score"].sort_index(), scores.sort_index()
    )
    subset_model = clone(model).fit(frame[3:], y[3:])
    assert subset_model.get_feature_names_out().tolist() == ["size", "town=north", "town=south"]


def test_groups_mapping_is_independent_of_column_order(sales):
    frame, y = sales
    one_hot_frame = pd.get_dummies(frame, dtype=float)
    groups = {name: "town" for name in one_hot_frame if name.startswith("town")}
    for column_order in (one_hot_frame.columns, one_hot_frame.columns[::-1]):
        selector = fx.InformationGainSelector(groups=groups).fit(one_hot_frame[column_order], y)
        assert set(selector.reasons_.query("kept").index) == {"size", "town"}


def test_model_reuses_fitted_decimal_separators(working_directory):
    (working_directory / "first.csv").write_text("a;b\n4.250;12,50\n1.100;3,25\n2.000;7,5\n")
    (working_directory / "later.csv").write_text("a;b\n4.250;12\n")
    fx.Model.fitted(fx.PCA(), fx.read("first.csv")).save("model")
    model = fx.load("model")
    assert model.schema_.dialect.decimals == {"a": ",", "b": ","}
    assert model.read("later.csv").collect().values.to_numpy().tolist() == [[4250, 12]]
    np.testing.assert_allclose(
        model.transform(model.read("later.csv")), model.transform(np.array([[4250, 12.0]]))
    )
    with pytest.raises(ValueError, match=r"the point in '4\.250' may mark decimals"):
        fx.read("later.csv").collect()


def test_saving_subclass_raises(iris, working_directory):
    class CustomPCA(fx.PCA):
        pass

    with pytest.raises(ValueError, match="only fx's own extractors, not CustomPCA"):
        CustomPCA().fit(iris[0]).save("model")
    assert not list(working_directory.iterdir())


@pytest.mark.parametrize("model_kind", ["embedder", "batched"])
def test_embedder_and_batched_pca_satisfy_contract(model_kind, weights, working_directory):
    if model_kind == "embedder":
        model = fx.ResNet50Embedder(weights, layer="layer1", precision="float32", device="cpu")
        x = torch.rand(2, 3, 16, 16)
    else:
        model, x = fx.BatchedPCA(2), torch.rand(3, 9, 4)
    original_x, rng_state = x.clone(), torch.get_rng_state()
    expected = model.fit(x).transform(x)
    assert torch.equal(x, original_x)
    assert torch.equal(rng_state, torch.get_rng_state())
    assert expected.shape[-1] == len(model.get_feature_names_out())
    torch.testing.assert_close(model(x), expected)
    model(x.requires_grad_()).square().sum().backward()
    assert x.grad.abs().sum() > 0
    model.save("model")
    restored_model, x = clone(model), x.detach().numpy()
    restored_model.load_state_dict(model.state_dict())
    for model_copy in (
        restored_model,
        fx.load("model"),
        pickle.loads(pickle.dumps(model)),
        clone(model).fit(x),
    ):
        np.testing.assert_allclose(model_copy.transform(x), expected, atol=1e-5)
    model.device = "cuda:99"
    with pytest.raises(ValueError, match="'cuda:99' is absent"):
        model.fit(x)
    np.testing.assert_allclose(model.transform(x), expected, atol=1e-5)


def test_all_stored_state_is_declared(request):
    for path in sorted(request.path.parent.glob("stored/format*/*.safetensors")):
        custom_modules = {"encoder": torch.nn.Linear(4, 4), "decoder": torch.nn.Linear(2, 4)}
        model = fx.load(path, **custom_modules if path.stem.endswith("-Autoencoder") else {})
        for step in model if isinstance(model, fx.Model) else [model]:
            base_classes = type(step).__mro__
            declared_tensors = {
                name for base in base_classes for name in inspect.get_annotations(base)
            }
            declared_keys = {
                a.key for base in base_classes for a in vars(base).values() if isinstance(a, Fitted)
            }
            assert set(step._buffers) <= declared_tensors, path
            assert set(step._state) <= declared_keys, path


def test_embedder_is_a_step_of_fit_and_transform(make_audio_files, working_directory):
    make_audio_files(working_directory / "speech", 6)
    model = fx.Model.of(fx.MFCC(), fx.PCA(2))
    dataset = model.read("speech")
    expected = fx.PCA(2).fit_transform(fx.MFCC().transform("speech"))
    np.testing.assert_allclose(model.fit(dataset).transform(dataset), expected, atol=1e-3)
    np.testing.assert_allclose(model.transform("speech"), expected, atol=1e-3)
    assert model[1].schema_.provenance.embedder == model[0].settings_
    with pytest.raises(fx.FxError, match="other deltas"):
        fx.Model.of(fx.MFCC(deltas=1), fx.PCA(2)).fit(dataset)
