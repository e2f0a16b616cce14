import numpy as np
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fx
from fx.core import serialization
from fx.runtime.files import write_atomically


def test_pipeline_round_trips(iris, working_directory):
    pipeline = make_pipeline(fx.PCA(3), fx.LDA()).fit(*iris)
    fx.save(pipeline, "model")
    np.testing.assert_array_equal(fx.load("model").predict(iris[0]), pipeline.predict(iris[0]))
    with pytest.raises(ValueError, match="not StandardScaler"):
        fx.save(make_pipeline(StandardScaler(), fx.PCA()).fit(iris[0]), "other")


def test_corrupt_file_raises_or_loads_unchanged(iris, working_directory, rng):
    model = fx.PCA(2).fit(iris[0])
    model.save("model")
    original_bytes, error_count = (working_directory / "model").read_bytes(), 0
    for trial in range(400):
        content = bytearray(
            original_bytes[: rng.integers(len(original_bytes))]
            if trial % 4 == 0
            else original_bytes
        )
        for offset in rng.integers(len(content) or 1, size=trial % 4):
            content[offset] ^= 1 << rng.integers(8)
        (working_directory / "damaged").write_bytes(content)
        try:
            np.testing.assert_array_equal(fx.load("damaged").components_, model.components_)
        except ValueError as error:
            assert "damaged" in str(error)
            error_count += 1
    assert error_count > 390


def test_newer_format_version_raises(iris, working_directory, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(serialization, "FORMAT_VERSION", serialization.FORMAT_VERSION + 1)
        fx.PCA().fit(iris[0]).save("model")
    with pytest.raises(ValueError, match="upgrade fx"):
        fx.load("model")


def test_failed_write_preserves_existing_file(working_directory):
    (working_directory / "file").write_text("old")
    with pytest.raises(OSError, match="full"), write_atomically("file") as temporary_path:
        temporary_path.write_text("ne")
        raise OSError("the disk is full")
    assert [path.read_text() for path in working_directory.iterdir()] == ["old"]


def test_vocabulary_above_safetensors_header_limit_round_trips(working_directory):
    model = fx.LSA(1, weighting="count").fit(["кот пёс", "кот"])
    model._terms = ["ж" * 30_000_000, "я" * 30_000_000]  # 120 MB of UTF-8
    model.save("model")
    assert fx.load("model").terms_ == model.terms_


def test_saved_model_contains_no_local_paths(weights, iris, working_directory):
    fx.ResNet50Embedder(weights, layer="layer1").save("embedder")
    fx.DenseAutoencoder(2, hidden=[4], max_epochs=1, log_dir=working_directory / "run").fit(
        iris[0]
    ).save("codes")
    assert fx.load("embedder").weights == "random.safetensors"
    for name in ("embedder", "codes"):
        assert working_directory.parent.name.encode() not in (working_directory / name).read_bytes()
