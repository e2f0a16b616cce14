"""fx similar, fx inspect and fx umap."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageEnhance, ImageOps
from scipy.spatial.distance import cdist
from sklearn.datasets import load_sample_images

import fx


@pytest.fixture
def table(iris, working_directory):
    frame = pd.DataFrame(iris[0], columns=list("abcd"))
    frame = frame.assign(
        id=[f"f{index}" for index in range(150)], label=np.array(list("xyz"))[iris[1]]
    )
    frame.to_csv("table.csv", index=False)
    return frame


def test_similar_returns_nearest_table_rows(run_cli, table):
    x = table[list("abcd")]
    distances = cdist(x / x.std(), x / x.std())
    output = run_cli("similar", "table.csv", "f7", "row 52", "-k", 3, "--out", "found.csv")
    neighbors = pd.read_csv("found.csv")
    for query_index, (_, neighbor_rows) in zip((7, 50), neighbors.groupby("query"), strict=True):
        np.testing.assert_allclose(
            neighbor_rows["distance"], distances[query_index, neighbor_rows["row"] - 2], atol=1e-5
        )
        np.testing.assert_allclose(
            neighbor_rows["distance"], np.sort(distances[query_index])[1:4], atol=1e-5
        )
    assert neighbors["id"][0] in output
    assert "'f7' (row 9)" in output
    assert "did you mean 'f149'" in run_cli("similar", "table.csv", "f1499", fails=True)
    assert "no identifier" in run_cli("similar", "table.csv", "7", fails=True)
    assert "rows 2 to 151" in run_cli("similar", "table.csv", "row 1", fails=True)
    assert "not images" in run_cli("similar", "table.csv", "f7", "--out", "a.png", fails=True)


def test_similar_searches_images_audio_and_text(
    run_cli, working_directory, make_image_files, make_audio_files, make_timm_model, text_model
):
    image_paths, weights_path = make_image_files(7), make_timm_model("convnext_atto")
    query_path = shutil.move(image_paths.pop(), "query.png")
    run_cli("embed", "photos", "--weights", weights_path, "--out", "photos.npy")
    run_cli("similar", "photos.npy", query_path, "--out", "found.parquet")
    embedder, image_paths = fx.ImageEmbedder(weights_path), sorted(image_paths)
    distances = cdist(embedder.transform([query_path]), embedder.transform(image_paths), "cosine")[
        0
    ]
    assert pd.read_parquet("found.parquet")["row"].tolist() == distances.argsort().tolist()
    run_cli("similar", "photos.npy", query_path, "a/000.png", "-k", 2, "--out", "sheet.png")
    contact_sheet, center_pixel = (
        Image.open("sheet.png"),
        Image.open(query_path).resize((9, 9), 0).getpixel((4, 4)),
    )
    assert np.abs(np.subtract(contact_sheet.getpixel((92, 92)), center_pixel)).max() < 20
    assert "is the input too" in run_cli(
        "similar", "photos.npy", query_path, "--out", query_path, fails=True
    )

    make_audio_files(working_directory / "sounds", 6)
    output = run_cli(
        "similar", "sounds", make_audio_files(working_directory / "new", 1, start=7)[0], "-k", 1
    )
    assert "high/" in output.splitlines()[-1]

    texts = ["the red fox runs over hills", "a brown hen lays an egg", "my fox is red and quick"]
    pd.DataFrame({"kind": list("aab"), "body": texts}).to_csv("texts.csv", index=False)
    assert "--text body" in run_cli("similar", "texts.csv", "hen", fails=True)
    assert texts[1] in run_cli("similar", "texts.csv", "brown hen", "--text", "body", "-k", 1)
    assert "no word" in run_cli("similar", "texts.csv", "zebra", "--text", "body", fails=True)
    run_cli("embed", "texts.csv", "--weights", text_model, "--out", "texts.parquet")
    assert (
        texts[2] in run_cli("similar", "texts.parquet", texts[2].upper(), "-k", 1).splitlines()[-1]
    )


def test_inspect_reports_duplicates_outliers_and_label_errors(run_cli, table, working_directory):
    table = table.assign(split="train")
    table.loc[10, "label"], table.loc[60, "a"] = "z", 15
    # Duplicates of a mislabeled row must not support its label, and a three-row class is valid.
    duplicate_rows = table.loc[[10] * 12 + [20]].assign(id=[f"c{index}" for index in range(13)])
    duplicate_rows.iloc[-1, -2:] = "y", "test"
    rare_class_rows = table.loc[:2].assign(b=[6.0, 6.05, 6.1], label="rare", id=["r0", "r1", "r2"])
    pd.concat([table, duplicate_rows, rare_class_rows]).to_csv("table.csv", index=False)
    original_bytes = Path("table.csv").read_bytes()
    output = run_cli("inspect", "table.csv", "--id", "split", "--out", "out")
    assert "17 rows in 3 groups, equal in all features (1 across labels, 1 across splits)" in output
    duplicates = pd.read_csv("out/duplicates.csv")
    assert duplicates.query("crosses_splits")["id"].tolist() == ["f20", "c12"]
    assert duplicates.query("group == 3")["id"].tolist() == ["f101", "f142"]  # as in Fisher's data
    assert pd.read_csv("out/outliers.csv")["id"][0] == "f60"
    label_errors = pd.read_csv("out/suspects.csv").set_index("id")
    assert set(label_errors.loc[["f10", "c0", "c12"], "likely_label"]) == {"x"}
    assert not {"f20", "r0"} & set(label_errors.index)
    assert Path("table.csv").read_bytes() == original_bytes
    run_cli("inspect", "table.csv", "--out", "out", "--overwrite")
    assert pd.read_csv("out/duplicates.csv")["crosses_splits"].sum() == 2
    Path("out/map.html").write_text("mine")
    assert "did not write" in run_cli(
        "inspect", "table.csv", "--out", "out", "--overwrite", fails=True
    )


def test_inspect_groups_only_edited_copies_of_images(run_cli, working_directory, make_timm_model):
    (working_directory / "photos").mkdir()
    for index, pixels in enumerate(load_sample_images().images):
        for left_offset in (0, 150, 300):
            Image.fromarray(pixels[100:350, left_offset : left_offset + 300]).save(
                f"photos/{index}-{left_offset}.png"
            )
    for color in ("white", "black"):
        Image.new("RGB", (50, 50), color).save(f"photos/{color}.png")
    image_edits = {
        "0-0": ImageOps.mirror,
        "0-150": lambda image: image.crop((17, 4, 290, 235)),
        "1-150": lambda image: ImageEnhance.Brightness(image).enhance(1.2).resize((150, 125)),
    }
    for name, edit_image in image_edits.items():
        edit_image(Image.open(f"photos/{name}.png")).save(f"photos/{name}.jpg", quality=50)
    shutil.copy("photos/white.png", "photos/white.jpg")
    run_cli(
        "embed", "photos", "--weights", make_timm_model("convnext_atto"), "--out", "photos.parquet"
    )
    run_cli("inspect", "photos.parquet", "--out", "out")
    duplicate_groups = pd.read_csv("out/duplicates.csv").groupby("group")["path"].agg(list).tolist()
    assert duplicate_groups == [[f"{name}.jpg", f"{name}.png"] for name in (*image_edits, "white")]
    shutil.rmtree("photos")
    output = run_cli("inspect", "photos.parquet", "--out", "out", "--overwrite")
    assert "only exact copies" in output
    assert "2 rows in 1 group" in output


def test_inspect_groups_near_duplicate_texts(run_cli, working_directory, text_model):
    long_text = "You have won a prize, so call our office before Friday to claim it"
    texts = [
        long_text,
        "Ok",
        long_text.upper() + "!",
        "No",
        "ok",
        long_text[:30],
        "Call me on Friday",
    ]
    pd.DataFrame({"body": texts, "n": 1}).to_csv("texts.csv", index=False)
    run_cli("embed", "texts.csv", "--weights", text_model, "--out", "texts.parquet")
    for index, input_arguments in enumerate([("texts.parquet",), ("texts.csv", "--text", "body")]):
        assert "not checked" in run_cli("inspect", *input_arguments, "--out", index)
        assert pd.read_csv(f"{index}/duplicates.csv")["body"].tolist() == [
            texts[i] for i in (0, 2, 1, 4)
        ]


def test_umap_assigns_nearest_class_to_unlabeled_rows(run_cli, table):
    run_cli("umap", "table.csv", "--n-neighbors", 10, "--out", "map.csv", "--save", "map")
    assert fx.load("map")[-1].n_neighbors == 10
    (table[list("abcd")][::25] + 0.01).to_csv("new.csv", index=False)
    run_cli("umap", "new.csv", "--model", "map", "--out", "placed.csv", "new.html", "new.png")
    assert "".join(pd.read_csv("placed.csv")["nearest_class"]) == "xxyyzz"


def test_embed_refuses_to_replace_all_existing_rows(run_cli, text_model, working_directory):
    table = pd.DataFrame({"body": ["a red fox", "a brown hen", "an old owl"], "stars": [1, 5, 5]})
    command = ("embed", "a.csv", "--text", "body", "--weights", text_model, "--out", "a.parquet")
    table.to_csv("a.csv", index=False), run_cli(*command)
    table.replace("an old owl", "a new owl").to_csv("a.csv", index=False)
    assert "changed: 1, replaced" in run_cli(*command)
    table.assign(body=table["body"] + " ran").to_csv("a.csv", index=False)
    assert "3 of its 3 rows would be replaced" in run_cli(*command, fails=True)
    assert pd.read_parquet("a.parquet")["body"][0] == "a red fox"


def test_map_colors_follow_target_kind(run_cli, page, working_directory, rng):
    table = pd.DataFrame(rng.normal(size=(90, 3))).add_prefix("c").assign(label=np.arange(90) % 30)
    table.to_csv("a.csv", index=False)
    for target_kind, has_classes in (("classes", True), ("quantity", False)):
        run_cli(
            "umap",
            "a.csv",
            "--target-kind",
            target_kind,
            "--out",
            f"{target_kind}.html",
            "--save",
            target_kind,
        )
        page.goto((working_directory / f"{target_kind}.html").as_uri())
        page.get_by_text("90 points").wait_for()
        assert page.locator("#legend button[title='3']").count() == has_classes
    transform_command = ("umap", "a.csv", "--model", "classes", "--out", "b.html")
    assert "--n-neighbors cannot change" in run_cli(
        *transform_command, "--n-neighbors", 5, fails=True
    )
