"""Browser tests of the review of findings, and of the pages that the commands write."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from map_pages import download_table, get_screen_position, open_file
from PIL import Image
from scipy.spatial.distance import cdist

import fx
from fx.viz.pages import format_iframe

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.fixture(scope="module")
def inspection_html():
    """A page on which rows 0 to 2 are copies, row 3 is an outlier and row 4 has a wrong label."""
    x = np.c_[np.arange(40) % 5, np.arange(40) // 5 + 20 * (np.arange(40) >= 20)] + 0.5
    x[1:3], x[3] = x[0], [-30.5, 0.5]
    labels = np.where((np.arange(40) >= 20) | (np.arange(40) == 4), "<b>far</b>", "=near")
    table = pd.DataFrame(x, columns=["a", "b"]).assign(id=[f"r{i}" for i in range(40)], kind=labels)
    return fx.inspect_dataset(table, "kind").to_html()


@pytest.fixture
def review(page, inspection_html, working_directory):
    Path("map.html").write_text(inspection_html, "utf-8")
    open_file(page, "map.html")
    return page


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_keyboard_decisions_survive_reload_and_are_saved(review):
    review.click("#review-tab")
    press_keys(review, "2", "ArrowRight", "l", "ArrowLeft", "r", "ArrowLeft", "u", "Control+k")
    review.reload()
    review.click("#review-tab")
    assert review.inner_text("#progress").endswith("of 3 · 2 decided")
    decisions = download_table(review, "#save-decisions")
    assert decisions[["finding", "group", "decision", "new_label", "id"]].to_numpy().tolist() == [
        ["duplicate", "1", "remove", "", "r0"],
        ["duplicate", "1", "keep", "", "r1"],
        ["duplicate", "1", "remove", "", "r2"],
        ["outlier", "", "", "", "r3"],
        ["suspect", "", "relabel", "'=near", "r4"],
    ]


def test_list_of_findings_has_dividers_with_votes_that_open_the_review(review):
    review.click("#highlights >> text=Duplicates")
    assert review.locator(".divider").all_inner_texts() == ["Group 1: 3 copies, similarity 1"]
    review.click("#highlights >> text=Suspect")
    review.click("text=likely =near (100% of votes), not <b>far</b> (0%)")
    assert review.locator("#voters b").all_inner_texts() == ["=near"] * 10
    review.keyboard.press("m")
    assert review.inner_text("#details h2").startswith("Row 4")


def test_review_works_in_a_notebook_without_storage(page, inspection_html):
    page.set_content(format_iframe(inspection_html))
    frame = page.frame_locator("iframe")
    frame.locator("#review-tab").click()
    frame.locator(".card >> nth=2").locator("select").select_option("<b>far</b>")
    assert frame.locator(".card .badge").inner_text() == "relabel as <b>far</b>"
    assert frame.locator("#storage-note").inner_text() == "Save before you close this page."


@pytest.fixture
def embed_photos(run_cli, make_timm_model):
    weights = make_timm_model("convnext_atto")
    return lambda name: run_cli("embed", name, "--weights", weights, "--out", f"{name}.parquet")


def test_copies_are_shown_side_by_side_and_large(page, run_cli, make_image_files, embed_photos):
    path = make_image_files(4)[0]
    image = Image.open(path).resize((600, 400))
    image.save(path), image.save(path.with_name("copy.png"))
    embed_photos("photos"), run_cli("inspect", "photos.parquet", "--out", "out")
    open_file(page, "out/map.html"), page.click("#review-tab")
    page.wait_for_function("[...document.images].every((image) => image.naturalWidth === 448)")
    left, right = (image.bounding_box() for image in page.locator(".card img").all())
    assert left["y"] == right["y"]
    assert left["width"] > 400


def test_new_photo_shows_the_old_neighbors_that_give_its_class(
    page, run_cli, make_image_files, embed_photos, working_directory
):
    make_image_files(8, directory="old/photos"), make_image_files(2, start=8, directory="new")
    embed_photos("old/photos"), embed_photos("new")
    run_cli("umap", "old/photos.parquet", "--max-iter", 5, "--out", "a.csv", "--save", "old/map")
    Path("old").rename("moved")  # The map finds the photos by their relative path.
    run_cli("umap", "new.parquet", "--model", "moved/map", "--out", "new.html")
    old, new = map(pd.read_parquet, ("moved/photos.parquet", "new.parquet"))
    distances = cdist(
        *(np.asarray(fx.read(f).collect().values) for f in ("new.parquet", "moved/photos.parquet"))
    )[0]
    expected_rows = distances.argsort()[:6]
    open_file(page, "new.html"), page.fill("#search", new["path"][0])
    page.mouse.click(*get_screen_position(page, 0))
    captions = [
        text.split(" · ") for text in page.locator("#neighbors figcaption").all_inner_texts()
    ]
    assert [caption[2] for caption in captions] == old["path"][expected_rows].tolist()
    assert [float(caption[0]) for caption in captions] == pytest.approx(
        distances[expected_rows], 0.01
    )
    assert page.inner_text("th:text('nearest_class') + td") == old["label"][expected_rows[0]]
    mean_level = page.evaluate("""async () => {
        await Promise.all(sheets.map(({ loaded }) => loaded));
        const canvas = document.querySelector('#neighbors canvas');
        const { data } = canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height);
        return data.reduce((sum, level, i) => sum + (i % 4 ? 0 : level), 0) / (data.length / 4);
    }""")
    expected_image = np.asarray(Image.open(Path("moved/photos", captions[0][2])))
    assert mean_level == pytest.approx(expected_image[..., 0].mean(), abs=2)


def test_cluster_names_are_drawn_and_selectable_but_not_searched(page, run_cli):
    texts = (
        [f"win prize n{i}" for i in range(19)] + ["win"] + [f"lunch today m{i}" for i in range(20)]
    )
    pd.DataFrame({"body": texts}).to_csv("texts.csv", index=False)
    run_cli("umap", "texts.csv", "--text", "body", "--clusters", 2, "--out", "map.html")
    open_file(page, "map.html")
    assert {name.split(",")[0] for name in page.evaluate("scene.clusterNames")} == {"win", "lunch"}
    page.click("#clusters summary"), page.click("#clusters >> text=prize")
    assert page.inner_text("#selection-count") == "20 of 40 selected"
    page.fill("#search", "prize")
    assert page.inner_text("#selection-count") == "19 of 40 match"
