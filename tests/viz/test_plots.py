import matplotlib
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fx
from fx.viz.image_utils import to_images
from fx.viz.pages import format_iframe
from fx.viz.projector import read_entries, write_projector
from fx.viz.report import Section, render_report
from fx.viz.style import ClassColors, render_figure

MARKUP_LABELS = [
    "</script><script>alert(1)</script>",
    "<b>x</b>",
    "a\tb\nc",
    "=1+1",
    "",
    "$\\frac$",
    "_low",
    "{{7*7}}",
]


def get_figure_texts(figure):
    render_figure(figure)
    return [artist.get_text().strip() for artist in figure.findobj(matplotlib.text.Text)]


def test_scatter_renders_labels_as_literal_text(rng):
    original_params = dict(matplotlib.rcParams)
    rendered_texts = get_figure_texts(fx.plot.scatter(rng.normal(size=(8, 2)), MARKUP_LABELS))
    assert {"$\\frac$", "_low", "a b c", "(none)"} <= set(rendered_texts)
    assert dict(matplotlib.rcParams) == original_params


def test_rare_classes_share_color_and_numeric_labels_sort_numerically():
    class_colors = ClassColors.from_labels([*map(str, range(20))] * 2 + ["rare", None, "rarer"])
    assert class_colors.names == [*map(str, range(20)), "(other)", "(none)"]
    assert class_colors.codes[-4:].tolist() == [19, 20, 21, 20]


def test_plots_display_fitted_model_values(digits, iris):
    images, frame = digits[0].reshape(-1, 8, 8), pd.DataFrame(iris[0], columns=list("abcd"))
    pca = fx.PCA().fit(images)
    assert {"90%: 21", "95%: 29"} <= set(get_figure_texts(fx.plot.scree(pca)))
    assert {"Component 1 (92.5%)", "c"} <= set(
        get_figure_texts(fx.plot.biplot(fx.PCA().fit(frame), frame, iris[1]))
    )
    first_component = fx.plot.components(pca).axes[0].images[0].get_array()
    assert np.corrcoef(np.ravel(first_component), pca.components_[0])[0, 1] > 0.999
    column_order = "".join(
        label.get_text() for label in fx.plot.correlations(frame).axes[0].get_xticklabels()
    )
    assert "cd" in column_order or "dc" in column_order
    rendered_pixels = fx.plot.reconstructions(pca, images, n=3).axes[0].images[0].get_array()
    np.testing.assert_allclose(rendered_pixels[:8].astype(int), rendered_pixels[9:], atol=1)
    figure = fx.plot.thumbnails(pca.transform(images), images, across=8)
    assert 20 < len(figure.axes[0].artists) <= 64
    model = fx.DenseAutoencoder(2, hidden=[8], max_epochs=1).fit(images)
    expected_title = f"Autoencoder: error {model.reconstruction_error(images).mean():.3g}"
    assert expected_title in get_figure_texts(fx.plot.beside_pca(model, images, digits[1]))


def test_projector_writes_one_line_per_point_and_preserves_other_tensors(working_directory, rng):
    images = np.full((8, 30, 10, 1), 100, np.uint8)
    metadata_columns = {"label": np.array(MARKUP_LABELS)}
    write_projector(working_directory, "first", rng.normal(size=(8, 3)), metadata_columns, images)
    for _ in range(2):
        write_projector(working_directory, "second", rng.normal(size=(8, 1)), {})
    metadata_lines = (working_directory / "projector/first/metadata.tsv").read_text().splitlines()
    assert metadata_lines[2:5] == ["a b c", "=1+1", "(none)"]
    assert len(metadata_lines) == 8
    assert (working_directory / "projector_config.pbtxt").read_text().count("tensor_name") == 2
    sprite = Image.open(working_directory / "projector/first/sprite.png")
    assert sprite.getpixel((15, 15)) == (100, 100, 100)


def test_undecodable_projector_config_raises(working_directory):
    (working_directory / "projector_config.pbtxt").write_bytes(b"\xff")
    with pytest.raises(fx.FxError, match="not a valid projector config"):
        read_entries(working_directory)


def test_report_renders_as_literal_text_in_iframe(page):
    sections = [Section("Scores", "Text", table=pd.DataFrame({"name": ['"a" & b']}))]
    page.set_content(format_iframe(render_report("Title", ["<b>x</b>"], sections, [])))
    frame = page.frame_locator("iframe[sandbox]")
    assert frame.locator(".answer").inner_text() == "<b>x</b>"
    assert frame.locator("td").inner_text() == '"a" & b'


def test_scatter_rejects_label_count_mismatch(rng):
    with pytest.raises(ValueError, match="5 points, but 4 labels"):
        fx.plot.scatter(rng.normal(size=(5, 2)), range(4))


@pytest.mark.parametrize("value_range", [(False, True), (np.int16(-20_000), np.int16(20_000))])
def test_image_conversion_scales_any_dtype_to_full_range(value_range):
    assert to_images(np.resize(value_range, (1, 8, 8)), (8, 8)).ravel()[:2].tolist() == [0, 255]
