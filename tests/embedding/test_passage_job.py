"""`fx embed --chunks`: one row for each passage."""

import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from packing import write_tar

import fx

# The test model reads 30 characters other than spaces, so each of these is one passage.
SENTENCES = {
    "a/farm.txt": ["a red fox ran off again.", "the brown hen laid 12 eggs."],
    "a/night.txt": ["it was late, and then dark.", "the moon rose over a hill."],
    "b/note.txt": ["see you at eight."],
    "b/sea.txt": ["one ship left the old port.", "waves broke on the rocks."],
}
TEXTS = {path: " ".join(sentences) for path, sentences in SENTENCES.items()}
PASSAGES = [sentence for sentences in SENTENCES.values() for sentence in sentences]
EDITED_TEXT = "a wolf came to the farm too. the brown hen laid 12 eggs."
EDITED_PASSAGES = ["a wolf came to the farm too.", *PASSAGES[1:]]


@pytest.fixture(scope="module")
def embedder(text_model):
    return fx.TextEmbedder(text_model, precision="float32", device="cpu").fit()


@pytest.fixture
def embed_passages(embedder, working_directory):
    return lambda data, out=None, **options: fx.embed_dataset(
        data, out, model=embedder, chunks=True, **options
    )


def write_texts(name, texts=TEXTS):
    """Write `texts` in the format that `name` implies, and return `name`."""
    if name.endswith(".tar"):
        write_tar(name, {path: text.encode() for path, text in texts.items()})
    elif name.endswith(".zip"):
        with zipfile.ZipFile(name, "w") as archive:
            for path, text in texts.items():
                archive.writestr(path, text)
    elif name.endswith(".csv"):
        table = pd.DataFrame({"id": list(texts), "text": texts.values(), "lang": "en"})
        table.drop(columns=["id"] * (name == "no_ids.csv")).to_csv(name, index=False)
    else:
        for path, text in texts.items():
            Path(name, path).parent.mkdir(parents=True, exist_ok=True)
            Path(name, path).write_text(text)
    return name


SOURCES = ["documents", "texts.csv", "no_ids.csv", "texts.tar", "texts.zip"]


@pytest.mark.parametrize("name", SOURCES)
def test_each_passage_has_its_own_embedding(name, embed_passages, embedder):
    result = embed_passages(write_texts(name))
    assert result.rows["text"].tolist() == PASSAGES
    np.testing.assert_allclose(result.embeddings, embedder.transform(PASSAGES), atol=1e-5)


def test_offsets_and_columns_locate_each_passage(embed_passages):
    rows = embed_passages(write_texts("documents")).rows
    assert [TEXTS[row.path][row.start : row.end] for row in rows.itertuples()] == PASSAGES
    assert "".join(rows["label"]) == "aaaabbb"


def test_texts_without_identifiers_get_row_numbers(embed_passages):
    texts = list(TEXTS.values())
    rows = embed_passages(texts).rows
    assert [texts[row.text_row][row.start : row.end] for row in rows.itertuples()] == PASSAGES


def test_input_column_named_start_is_kept(embed_passages):
    rows = embed_passages(pd.DataFrame({"start": [7, 8, 9, 6], "body": TEXTS.values()})).rows
    assert rows["start_in_table"].astype(int).tolist() == [7, 7, 8, 8, 9, 6, 6]


@pytest.mark.parametrize(
    ("name", "out"), [*((name, "out.parquet") for name in SOURCES), ("texts.csv", "out.npy")]
)
def test_edit_embeds_only_new_passages_and_drops_old_ones(name, out, embed_passages, embedder):
    embed_passages(write_texts(name), out)
    result = embed_passages(write_texts(name, TEXTS | {"a/farm.txt": EDITED_TEXT}), out)
    assert "7 embedded (1 now, 6 before)" in str(result)
    assert result.rows["text"].tolist() == EDITED_PASSAGES
    np.testing.assert_allclose(result.embeddings, embedder.transform(EDITED_PASSAGES), atol=1e-5)


def test_emptied_text_is_skipped_and_loses_its_passages(embed_passages):
    embed_passages(write_texts("texts.csv"), "out.parquet")
    result = embed_passages(write_texts("texts.csv", TEXTS | {"a/farm.txt": ""}), "out.parquet")
    assert result.rows["text"].tolist() == PASSAGES[2:]
    assert result.skipped["reason"].tolist() == ["the text is empty"]


def test_deleted_document_keeps_its_passages_until_pruned(embed_passages):
    embed_passages(write_texts("documents"), "out.parquet")
    Path("documents/b/sea.txt").unlink()
    assert embed_passages("documents", "out.parquet").rows["text"].tolist() == PASSAGES
    pruned = embed_passages("documents", "out.parquet", prune=True)
    assert pruned.rows["text"].tolist() == PASSAGES[:-2]


def test_interrupted_job_resumes(embed_passages, monkeypatch):
    embed_items = fx.TextEmbedder.embed_items

    def embed_three_items(self, *arguments):
        yield from list(embed_items(self, *arguments))[:3]
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fx.TextEmbedder, "embed_items", embed_three_items)
        embed_passages(write_texts("documents"), "out.parquet")
    assert "(4 now, 3 before)" in str(embed_passages("documents", "out.parquet"))


@pytest.mark.parametrize("name", ["documents", "no_ids.csv", "texts.tar"])
def test_parts_hold_each_current_passage_once(name, embed_passages):
    for texts in (TEXTS, TEXTS | {"a/farm.txt": EDITED_TEXT}):
        for shard in range(3):
            embed_passages(write_texts(name, texts), "parts", shard=(shard, 3), prune=True)
    assert sorted(fx.read("parts").collect().ids["text"]) == sorted(EDITED_PASSAGES)


@pytest.mark.parametrize("name", ["documents", "texts.tar"])
@pytest.mark.parametrize("chunks", [False, True])
def test_passages_never_join_whole_texts(chunks, name, embedder, working_directory):
    fx.embed_dataset(write_texts(name), "out.parquet", model=embedder, chunks=chunks)
    with pytest.raises(fx.FxError, match=f"{'with' if chunks else 'without'} --chunks"):
        fx.embed_dataset(name, "out.parquet", model=embedder, chunks=not chunks)


def test_parts_of_passages_and_of_whole_texts_are_not_read_together(embedder, working_directory):
    write_texts("documents")
    for shard in range(2):
        fx.embed_dataset("documents", "parts", model=embedder, shard=(shard, 2), chunks=shard == 0)
    with pytest.raises(fx.FxError, match="differ in their use of --chunks"):
        fx.read("parts")


def test_chunks_refuses_images(make_image_files, run_cli):
    make_image_files(2)
    error = run_cli("embed", "photos", "--chunks", "--out", "out.parquet", fails=True)
    assert "--chunks applies to texts" in error


def test_search_finds_passage(text_model, run_cli):
    arguments = ["--chunks", "--weights", text_model, "--out", "out.parquet"]
    assert "7 passages of 4 texts" in run_cli("embed", write_texts("documents"), *arguments)
    # The number is one passage's start offset, and must be searched for as a text.
    table = fx.find_similar("out.parquet", [PASSAGES[3], "25"], k=7).table
    assert table.iloc[0][["path", "text"]].tolist() == ["a/night.txt", PASSAGES[3]]
    assert len(table) == 14
