"""Run the documentation's examples on small stub datasets and weights."""

import doctest
import http.client
import inspect
import json
import pydoc
import re
import runpy
import shlex
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from IPython.core.formatters import DisplayFormatter
from packing import write_tar

import fx
from fx.core.batch import Batch
from fx.core.matrix_extractor import MatrixExtractor
from fx.io import datasets

ROOT = Path(__file__).parents[1]
DOC_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
DINO_MODEL_ID = "timm/vit_small_patch14_dinov2.lvd142m"
CLIP_MODEL_ID = "laion/CLIP-ViT-B-32-laion2B-s34B-b79K"
CODE_BLOCK_PATTERN = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture
def stub_weights(
    weights,
    make_timm_model,
    text_model,
    image_text_models,
    speech_model,
    working_directory,
    monkeypatch,
):
    monkeypatch.setattr(fx.ResNet50Embedder.__init__, "__defaults__", (weights,))
    monkeypatch.setattr(fx.TextEmbedder.__init__, "__defaults__", (text_model,))
    # A local directory takes precedence over a hub repository with the same name.
    shutil.copytree(make_timm_model("vit_tiny_patch16_224"), DINO_MODEL_ID)
    shutil.copytree(image_text_models["clip"], CLIP_MODEL_ID)
    shutil.copytree(speech_model, "openai/whisper-base")


@pytest.fixture
def stub_data(
    stub_weights, make_image_files, make_audio_files, digits, rng, working_directory, monkeypatch
):
    images = np.kron(digits[0][:150].reshape(-1, 8, 8)[:, :7, 1:], np.full((4, 4), 15)).astype("u1")
    splits = Batch(images[:120], digits[1][:120]), Batch(images[120:], digits[1][120:150])
    digits_splits = (
        Batch(digits[0][:300].reshape(-1, 8, 8).astype("f4") / 16, digits[1][:300]),
        None,
    )
    monkeypatch.setattr(
        datasets, "_load_named_dataset", lambda name: splits if name == "mnist" else digits_splits
    )
    make_audio_files(working_directory / "speech", 4)
    make_audio_files(working_directory / "clips", 12)
    paths = make_image_files(6)
    shutil.make_archive("photos", "zip", "photos")
    for index in range(2):
        samples = {f"{path.stem}.png": path.read_bytes() for path in paths[index::2]}
        write_tar(f"tars/train-{index:03}.tar", samples | {f"00{index}.txt": b"a flower"})
    make_image_files(2, start=6, directory="new_photos")
    pd.DataFrame({"file": paths, "category": list("xyxyxy")}).to_csv("products.csv", index=False)
    sales = pd.DataFrame(rng.normal(size=(80, 24))).add_prefix("m")
    (working_directory / "shards").mkdir()
    sales[:50].to_parquet("shards/a.parquet"), sales[50:].to_parquet("shards/b.parquet")
    sales = sales.assign(region=rng.choice(["north", "south"], 80), churned=sales.m0 + sales.m1 > 0)
    sales.to_csv("sales.csv", index=False), sales.to_excel("sales.xlsx", index=False)
    sales.drop(columns="churned").to_csv("next_month.csv", index=False)
    reviews = ["very good", "not good", "very bad", "bad smell"]
    pd.DataFrame({"stars": [5, 2, 1, 1], "body": reviews}).to_csv("reviews.csv", index=False)


SLOW_SIMULATION_PAGES = ("collections", "commands", "embeddings", "tensorboard")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("use_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "page",
    [page for page in DOC_PAGES if CODE_BLOCK_PATTERN.search(page.read_text("utf-8"))],
    ids=lambda p: p.stem,
)
def test_documentation_examples_run(page, use_gpu, stub_data, run_cli, monkeypatch):
    if use_gpu and page.stem in ("serving", "tables") and "simulated_cuda" in sys.modules:
        pytest.skip("torch's exporter queries the real CUDA driver")
    if use_gpu and page.stem in SLOW_SIMULATION_PAGES and "simulated_cuda" in sys.modules:
        pytest.skip("runs on a real GPU only; the README's examples simulate the same methods")
    if use_gpu:  # Select the GPU even though the stub datasets are small.
        monkeypatch.setattr(MatrixExtractor, "_select_device", lambda *_: torch.device("cuda", 0))
        for estimator_class in (
            fx.TSNE,
            fx.UMAP,
        ):  # Few iterations, because the simulation is slow.
            monkeypatch.setitem(estimator_class.__init__.__kwdefaults__, "max_iter", 12)
    namespace = {}
    for language, code in CODE_BLOCK_PATTERN.findall(page.read_text("utf-8")):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        else:
            for program, *arguments in map(shlex.split, code.splitlines()):
                assert program == "fx"
                assert "Saved" in run_cli(*arguments)


PUBLIC_CLASS_NAMES = [
    name
    for name in fx.__all__
    if name[0].isupper() and name not in ("AutoencoderModule", "FxError")
]
COMMON_ATTRIBUTES = {"borrows_gpu_", "device_", "schema_", "n_features_in_", "feature_names_in_"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("class_name", PUBLIC_CLASS_NAMES)
def test_class_docstring_lists_attributes_and_example_passes(class_name, stub_weights):
    estimator_class = getattr(fx, class_name)
    assert "FieldInfo" not in pydoc.render_doc(estimator_class)
    documented_attributes = re.findall(
        r"\b\w+_(?=[:,])", inspect.getdoc(estimator_class).partition("Attributes:")[2]
    )
    fitted_attributes = {
        attribute_name
        for attribute_name in dir(estimator_class)
        if re.fullmatch("[a-z].*_", attribute_name) and not hasattr(torch.nn.Module, attribute_name)
    }
    assert set(documented_attributes) - COMMON_ATTRIBUTES == fitted_attributes - COMMON_ATTRIBUTES
    example = doctest.DocTestParser().get_doctest(
        estimator_class.__doc__, {"fx": fx}, class_name, None, 0
    )
    failure_count, attempt_count = doctest.DocTestRunner().run(example)
    assert attempt_count
    assert not failure_count


def test_plots_and_maps_render_in_notebook(page, iris):
    format_display = DisplayFormatter().format
    assert "image/png" in format_display(fx.plot.scatter(*iris))[0]
    page.set_content(format_display(fx.plot.interactive(*iris))[0]["text/html"])
    frame = page.frame_locator("iframe")
    frame.locator("#legend button[title='0']").click()
    assert frame.locator("#count").inner_text() == "100 of 150 points"
    # Wait for asynchronous errors, which the `page` fixture reports.
    page.wait_for_function("new Promise((done) => setTimeout(done, 150, true))")


def test_source_repr_lists_column_roles(working_directory):
    (working_directory / "t.csv").write_text("id,size,town,label\n1,2.5,x,a\n2,3.5,y,b\n")
    assert repr(fx.read("t.csv")).splitlines() == [
        "t.csv: rows of shape (2,)",
        "  Used as numbers (1): size",
        "  Used as categories (1): town",
        "  Left out: id (identifier), label (target)",
        "  The target, label, is read as classes",
    ]


@pytest.mark.parametrize("page", DOC_PAGES, ids=lambda page: page.stem)
def test_documentation_links_resolve(page):
    for link_path, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((.+?)\)", page.read_text("utf-8"))
    ):
        target_path = page.parent / (link_path or page.name)
        assert target_path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target_path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [title.lower().replace(" ", "-") for title in headings]


def run_example(name, *arguments):
    return runpy.run_path(ROOT / "examples" / f"{name}.py")["main"](*arguments)


def test_photos_example_serves_classifier(stub_weights, make_image_files):
    *_, query_path = make_image_files(13)
    query_bytes = query_path.read_bytes()
    query_path.unlink()
    with run_example("photos_to_classifier", "photos", 0) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        connection = http.client.HTTPConnection(*server.server_address, timeout=30)
        connection.request("POST", "/", query_bytes)
        probabilities = json.load(connection.getresponse())
    assert probabilities["a"] > probabilities["b"]


def test_speech_example_writes_map(make_audio_files, working_directory):
    make_audio_files(working_directory / "speech", 8)
    run_example("speech_to_map", "speech")
    assert "high/001.wav" in (working_directory / "speech.html").read_text("utf-8")


def test_anomaly_example_ranks_perturbed_row_first(working_directory, rng, capsys):
    table = pd.DataFrame(rng.normal(size=(200, 1)) + rng.normal(size=(200, 5)) / 9).add_prefix("c")
    table.loc[17, "c3"] += 2
    table.to_csv("table.csv", index=False)
    run_example("table_to_anomalies", "table.csv")
    assert re.match("Row 19: .* c3", capsys.readouterr().out)


@pytest.mark.filterwarnings("ignore:.*far outside")
def test_anomaly_example_ranks_extreme_outlier_first(data_directory, working_directory, capsys):
    table = pd.read_csv(data_directory / "tables/mpg.csv")
    table.loc[100, "weight"] *= 100
    table.to_csv("table.csv", index=False)
    run_example("table_to_anomalies", "table.csv")
    assert re.match("Row 102: .* weight", capsys.readouterr().out)
