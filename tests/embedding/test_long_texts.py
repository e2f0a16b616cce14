"""Passages of long texts, their mean, and stored files that keep truncating."""

import re
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from tokenizers import Tokenizer, models, pre_tokenizers

import fx
from fx.embedding.text.passages import PassageSplitter
from fx.embedding.text.tokenizer import StoredTokenizer

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
OPTIONS = {"precision": "float32", "device": "cpu"}
# The test model has one token per character other than a space, and reads 32 with [CLS] and [SEP].
LONG_TEXT = (
    "a red fox ran off again. the brown hen laid 12 eggs. it was late, and then it was dark."
)


@pytest.fixture(scope="module")
def embedder(text_model):
    return fx.TextEmbedder(text_model, **OPTIONS).fit()


@pytest.fixture(scope="module")
def truncating_embedder(text_model):
    return fx.TextEmbedder(text_model, long_texts="truncate", **OPTIONS).fit()


def make_random_texts(rng):
    parts = [*"abc1.,é你😍", " ", " ", "\n\n", ". ", "\t", "word" * 9, "x" * 120, " " * 1500]
    return ["".join(rng.choice(parts, rng.integers(200))) for _ in range(30)]


def remove_whitespace(text):
    return re.sub(r"\s", "", text)


def test_passages_end_with_sentences(embedder):
    [spans] = embedder.split_passages([LONG_TEXT])
    assert [LONG_TEXT[start:end] for start, end in spans] == [
        "a red fox ran off again.",
        "the brown hen laid 12 eggs.",
        "it was late, and then it was dark.",
    ]


def test_text_that_fits_is_one_passage(embedder):
    assert embedder.split_passages([" a" * 30, "", None]) == [[(0, 60)], [(0, 0)], [(0, 0)]]


@pytest.mark.parametrize("options", [{}, {"prompt": "query: ", "max_length": 9}])
def test_passages_cover_the_text_and_need_no_truncation(options, text_model, rng):
    embedder = fx.TextEmbedder(text_model, **options, **OPTIONS)
    tokenizer = Tokenizer.from_file(f"{text_model}/tokenizer.json")
    texts = [*make_random_texts(rng), "a" + " " * 40_000 + "b", " " * 40_000]
    for text, spans in zip(texts, embedder.split_passages(texts), strict=True):
        passages = [text[start:end] for start, end in spans]
        encodings = tokenizer.encode_batch([options.get("prompt", "") + p for p in passages])
        assert max(map(len, encodings)) <= embedder.max_length_
        assert remove_whitespace("".join(passages)) == remove_whitespace(text)


def test_character_with_more_tokens_than_max_length_is_one_truncated_passage():
    vocabulary = {byte: index for index, byte in enumerate(pre_tokenizers.ByteLevel.alphabet())}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.enable_truncation(3)
    stored_tokenizer = StoredTokenizer(tokenizer.to_str().encode())
    [passages] = PassageSplitter(tokenizer.encode_batch, stored_tokenizer, 3).split_texts(
        ["😍你😍"]
    )
    assert [(passage.end, passage.is_truncated) for passage in passages] == [
        (1, True),
        (2, False),
        (3, True),
    ]


def test_prompt_that_fills_max_length_raises(text_model):
    with pytest.raises(fx.FxError, match="no room for a text in max_length=4"):
        fx.TextEmbedder(text_model, prompt="q: ", max_length=4).transform(["red fox"])


def test_long_text_is_the_weighted_mean_of_its_passages(embedder, truncating_embedder):
    texts = ["red fox", LONG_TEXT, "hen " * 50, LONG_TEXT]
    expected = []
    for text, spans in zip(texts, embedder.split_passages(texts), strict=True):
        passages = [text[start:end] for start, end in spans]
        weights = [len(remove_whitespace(passage)) for passage in passages]
        mean = np.average(truncating_embedder.transform(passages), axis=0, weights=weights)
        expected.append(mean / np.linalg.norm(mean))
    with warnings.catch_warnings(action="error"):
        np.testing.assert_allclose(embedder.transform(texts), expected, atol=1e-5)
    np.testing.assert_allclose(embedder(texts), expected, atol=1e-5)


def test_mean_is_not_normalized_if_the_model_does_not_normalize(text_model, tmp_path):
    path = shutil.copytree(text_model, tmp_path / "model") / "modules.json"
    pd.read_json(path)[:2].to_json(path, orient="records")
    embedder, sentence = fx.TextEmbedder(str(path.parent), **OPTIONS), "the brown hen laid 12 eggs."
    actual, expected = embedder.transform([f"{sentence} {sentence}", sentence])
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_short_texts_are_the_same_in_both_modes(embedder, truncating_embedder):
    texts = ["red fox", "", " a" * 30]
    np.testing.assert_array_equal(embedder.transform(texts), truncating_embedder.transform(texts))


def test_saved_model_keeps_the_mean(embedder, tmp_path):
    embedder.save(tmp_path / "model")
    actual = fx.load(tmp_path / "model", "cpu").transform([LONG_TEXT])
    np.testing.assert_allclose(actual, embedder.transform([LONG_TEXT]), atol=1e-5)


def test_stored_model_keeps_truncating():
    model = fx.load(STORED_DIRECTORY / "format3/texts-TextEmbedder.safetensors")
    assert model.long_texts == "truncate"
    with pytest.warns(UserWarning, match="was cut to"):
        clone(model).transform([LONG_TEXT])


@pytest.mark.filterwarnings("ignore:.* cut to")
@pytest.mark.parametrize("directory", ["collections", "jobs"])
def test_stored_output_and_its_queries_keep_truncating(directory, run_cli, working_directory):
    shutil.copytree(STORED_DIRECTORY / "collections/sentences", "sentences")
    shutil.copytree(STORED_DIRECTORY / directory, working_directory, dirs_exist_ok=True)
    command = ("texts.csv", "--weights", "sentences", "--precision", "float32")
    for index in (98, 99):  # The second run reads metadata written by this version.
        with Path("texts.csv").open("a") as file:
            file.write(f'{index},"{LONG_TEXT} {index}"\n')
        assert "the output truncates" in run_cli("embed", *command, "--out", "texts.parquet")
    embeddings = np.asarray(fx.read("texts.parquet").collect().values)
    np.testing.assert_allclose(embeddings[-1], embeddings[-2], atol=1e-5)
    pca = fx.PCA(1).fit(fx.read("texts.parquet"))
    pca.save("pca")
    actual = fx.load("pca", with_embedder=True).transform([LONG_TEXT])
    np.testing.assert_allclose(actual, pca.transform(embeddings[-1:]), atol=1e-4)


def test_new_output_has_the_mean_and_refuses_truncation(embedder, run_cli):
    pd.DataFrame({"body": ["red fox", LONG_TEXT]}).to_csv("texts.csv", index=False)
    command = ("embed", "texts.csv", "--weights", embedder.weights, "--out", "texts.parquet")
    run_cli(*command, "--precision", "float32")
    actual = np.asarray(fx.read("texts.parquet").collect().values)
    np.testing.assert_allclose(actual[1:], embedder.transform([LONG_TEXT]), atol=1e-5)
    assert "other long_texts" in run_cli(*command, "--long-texts", "truncate", fails=True)


@pytest.mark.gpu
def test_mean_on_gpu_matches_cpu(embedder):
    gpu_embedder = clone(embedder).set_params(device="cuda")
    expected = embedder.transform([LONG_TEXT, "a"])
    np.testing.assert_allclose(gpu_embedder.transform([LONG_TEXT, "a"]), expected, atol=1e-4)
    np.testing.assert_allclose(gpu_embedder([LONG_TEXT, "a"]).cpu(), expected, atol=1e-4)
