import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fx

TEXTS = [
    "Red fox",
    "",
    "a red hen, 12 eggs.",
    "Red fox",
    "word " * 40,
    "Ça va? 你好",
    " spaced\tout ",
]

pytestmark = pytest.mark.filterwarnings("ignore:.* cut to")


def make_float32_embedder(weights, **options):
    options |= {"long_texts": "truncate"}  # as in sentence-transformers
    return fx.TextEmbedder(str(weights), precision="float32", device="cpu", **options)


def test_pooling_and_prompts_match_sentence_transformers(text_model, working_directory):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling

    base_model = SentenceTransformer(text_model, device="cpu")
    with pytest.warns(UserWarning, match="1 of 7 texts was cut to 32 tokens"):
        np.testing.assert_allclose(
            make_float32_embedder(text_model).transform(TEXTS), base_model.encode(TEXTS), atol=1e-5
        )
    pooling_modes = ["lasttoken", "cls", "weightedmean", "max", "mean_sqrt_len_tokens", "mean"]
    for include_prompt in (True, False):
        modules = [
            base_model[0],
            Pooling(16, pooling_modes, include_prompt=include_prompt),
            Normalize(),
            Dense(96, 5),
        ]
        prompt_config = {
            "prompts": {"query": "q: ", "title": "title: "},
            "default_prompt_name": "title",
        }
        reference_model = SentenceTransformer(modules=modules, **prompt_config, device="cpu")
        reference_model.save(directory := f"model{include_prompt}", create_model_card=False)
        for options in ({}, {"prompt_name": "query"}, {"prompt": "own: "}):
            actual = make_float32_embedder(directory, **options).transform(TEXTS)
            np.testing.assert_allclose(actual, reference_model.encode(TEXTS, **options), atol=1e-5)
    make_float32_embedder(directory).save("saved")
    np.testing.assert_allclose(
        fx.load("saved").transform(TEXTS), reference_model.encode(TEXTS), atol=1e-5
    )
    with pytest.raises(ValueError, match="no prompt named 'passage'; it has"):
        make_float32_embedder(directory, prompt_name="passage").fit()


@pytest.mark.parametrize(
    "model_id", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"]
)
def test_pretrained_models_match_sentence_transformers(model_id, data_directory):
    from sentence_transformers import SentenceTransformer

    try:
        embedder = fx.TextEmbedder(model_id, long_texts="truncate").fit()
    except ConnectionError:
        pytest.skip("the model hub cannot be reached")
    texts = [*(data_directory / "text/sms_spam.tsv").read_text("utf-8").split("\n")[:20], *TEXTS]
    expected = SentenceTransformer(model_id, device="cpu").encode(texts)
    assert (embedder.transform(texts) * expected).sum(axis=1).min() > 0.999


def test_embedding_is_independent_of_batch(text_model, rng, monkeypatch):
    monkeypatch.setattr("fx.embedding.text.embedder._WINDOW_CHARACTERS", 900)
    texts = ["".join(rng.choice(list("abc  "), rng.integers(50))) for _ in range(100)]
    embedder = make_float32_embedder(text_model)
    expected = np.concatenate([embedder([text]).numpy() for text in texts])
    nullable_texts = pd.Series([text or None for text in texts])
    for X in (texts, np.array(texts), nullable_texts, nullable_texts.to_frame()):
        np.testing.assert_allclose(embedder.transform(X), expected, atol=1e-5)
    for X, message in (("one text", "list of texts"), (["a", 3], "row 1 is not a text")):
        with pytest.raises(ValueError, match=message):
            embedder.transform(X)
    with pytest.raises(ValueError, match="at most 64"):
        make_float32_embedder(text_model, max_length=65).fit()


def test_unsupported_models_raise(text_model, working_directory, monkeypatch):
    def make_modified_embedder(filename, modify_json):
        shutil.copytree(text_model, "model", dirs_exist_ok=True)
        config_path = working_directory / "model" / filename
        config_path.write_text(json.dumps(modify_json(json.loads(config_path.read_text()))))
        return make_float32_embedder("model")

    for filename, modify_json, message in (
        (
            "config.json",
            lambda config: config | {"auto_map": {"AutoModel": "own.Model"}},
            "never runs",
        ),
        (
            "modules.json",
            lambda modules: [*modules, {"type": "own.Normalize", "path": ""}],
            "own.Normalize",
        ),
        ("config.json", lambda config: config | {"num_hidden_layers": 2}, "lack encoder.layer.1"),
    ):
        with pytest.raises(ValueError, match=message):
            make_modified_embedder(filename, modify_json).fit()
    remote_kernel_embedder = make_modified_embedder(
        "config.json", lambda config: config | {"attn_implementation": "someone/kernel"}
    )
    np.testing.assert_array_equal(
        remote_kernel_embedder.transform(TEXTS), make_float32_embedder(text_model).transform(TEXTS)
    )
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"fx-features\[text\]"):
        make_float32_embedder(text_model).fit()


@pytest.fixture
def run_embed(run_cli, text_model):
    def run_command(rows, *arguments, output_file="out.parquet", file="notes.csv", **options):
        pd.DataFrame(rows).to_csv(file, index=False)
        arguments += ("--long-texts", "truncate")
        return run_cli(
            "embed", file, "--weights", text_model, "--out", output_file, *arguments, **options
        )

    return run_command


def read_ids_and_embeddings(path):
    batch = fx.read(path).collect()
    return pd.DataFrame(batch.ids), np.asarray(batch.values)


@pytest.mark.parametrize("output_name", ["out.parquet", "out.npy"])
def test_rows_are_matched_by_id_and_content(output_name, run_embed, text_model):
    texts = ["=red fox", 'two\nlines, "quoted"', "", "brown hen " * 9, "NA"]
    columns = {"id": ["007", "8", "9", "10", "11"], "body": texts}
    output = run_embed(columns, output_file=output_name)
    assert "5 texts in the column 'body': 4 embedded" in output
    assert "1 of 4 texts was cut" in output
    assert pd.read_csv("out.skipped.csv").to_numpy().tolist() == [[4, "the text is empty"]]
    mtime = Path(output_name).stat().st_mtime_ns
    assert "(0 now, 4 before)" in run_embed(columns, output_file=output_name)
    assert Path(output_name).stat().st_mtime_ns == mtime
    columns = {"id": ["12", "8", "007", "11"], "body": ["=red fox", texts[1], "edited", "NA"]}
    output = run_embed(columns, output_file=output_name)
    assert "(1 now, 3 before)" in output
    assert "gone: 1, kept" in output
    table, embeddings = read_ids_and_embeddings(output_name)
    assert table["id"].tolist() == [*columns["id"], "10"]
    assert table["body"].tolist() == [*columns["body"], texts[3]]
    np.testing.assert_allclose(
        embeddings, make_float32_embedder(text_model).transform(table["body"]), atol=0.02
    )
    run_embed(columns, "--prune", output_file=output_name)
    assert read_ids_and_embeddings(output_name)[0]["id"].tolist() == columns["id"]
    other_rows = {"id": [1, 2], "body": ["other news", "more news"]}
    assert "holds other texts" in run_embed(
        other_rows, output_file=output_name, file="news.csv", fails=True
    )
    assert "other prompt" in run_embed(
        columns, "--prompt", "query: ", output_file=output_name, fails=True
    )
    assert "notes.csv, row 3" in run_embed(
        {"n": [1, 2], "t": ["a b", ""]}, "--strict", output_file="s.npy", fails=True
    )


def test_edited_text_replaces_its_row_without_ids(run_embed):
    run_embed({"stars": [1, 2, 3], "body": ["one cat", "two cats", "three cats"]})
    assert "(1 now, 1 before)" in run_embed({"stars": [1, 2], "body": ["one cat", "two dogs"]})
    assert read_ids_and_embeddings("out.parquet")[0]["body"].tolist() == [
        "one cat",
        "two dogs",
        "three cats",
    ]


def test_downstream_commands_accept_output(run_embed, run_cli, rng):
    words = ["".join(rng.choice(list("abc" if index % 2 else "xyz"), 9)) for index in range(30)]
    columns = {
        "kind": ["p", "q"] * 15,
        "price": np.arange(30) / 4,
        "body": [f"{word} a" for word in words],
    }
    run_embed(columns, "--target", "kind", "--logdir", "logs")
    run_cli("fit", "lda", "out.parquet", "--out", "lda")
    run_cli("transform", "lda", "out.parquet", "--out", "a.csv")
    assert "Embedded 30 texts" in run_cli("transform", "lda", "notes.csv", "--out", "b.csv")
    np.testing.assert_allclose(
        *(pd.read_csv(name)["lda0"] for name in ("a.csv", "b.csv")), atol=0.01
    )
    run_cli("tsne", "out.parquet", "--perplexity", 3, "--max-iter", 30, "--out", "map.html")
    assert words[0] in Path("map.html").read_text("utf-8")
    run_embed(columns, "--target", "price", output_file="prices.parquet")
    prices = fx.read("prices.parquet")
    assert prices.schema.target.kind == "quantity"
    np.testing.assert_array_equal(prices.collect().labels, columns["price"])
