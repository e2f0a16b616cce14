"""Browser tests of the interactive map, which assert on the rendered canvas pixels."""

import numpy as np
import pytest
from map_pages import download_table, drag_mouse, get_point_colors, get_screen_position, open_map
from matplotlib.colors import to_rgb

from fx.viz.interactive import Highlight, Reference
from fx.viz.style import GRAY, PALETTE, ColorScale

TEXTS = ["</script><script>alert(1)</script>", "<b>x</b>", 'a\t"b"\nc', "=1+1", "{{7*7}}", "-5"]
ROW_INDICES = np.arange(24)
POINTS = np.c_[ROW_INDICES % 6, ROW_INDICES // 6].astype(float)
COLUMNS = {
    "<i>kind</i>": np.array(list("abc"))[ROW_INDICES % 3],
    "text": np.array(TEXTS * 4),
    "price": np.r_[np.nan, 1234567.89, ROW_INDICES[2:] + 0.5],
    "floor": (ROW_INDICES % 2).astype(float),
    "fraction": np.full(24, 0.1, np.float32),
} | {f"more{index}": ROW_INDICES + 100 * index for index in range(1, 7)}
CLASS_COLORS = np.round(255 * np.array([to_rgb(color) for color in PALETTE]))


pytestmark = pytest.mark.usefixtures("working_directory")


def get_highlighted_rows(page):
    """Return the indices of the rows that are rendered in their undimmed class color."""
    is_highlighted = (get_point_colors(page) == CLASS_COLORS[ROW_INDICES % 3]).all(axis=1)
    return np.flatnonzero(is_highlighted).tolist()


def test_legend_and_search_filter_points_and_survive_navigation(page):
    open_map(page, POINTS, COLUMNS, title=TEXTS[0])
    assert page.title() == TEXTS[0]
    assert get_highlighted_rows(page) == ROW_INDICES.tolist()
    page.click("#legend button[title=b]")
    visible_rows = ROW_INDICES[ROW_INDICES % 3 != 1].tolist()
    assert get_highlighted_rows(page) == visible_rows
    assert page.inner_text("#count") == "16 of 24 points"
    for query, expected_indices in {
        "<B>": [1, 7, 13, 19],
        "1,234,567": [1],
        "price >= 22.5": [1, 22, 23],
    }.items():
        page.fill("#search", query)
        assert get_highlighted_rows(page) == expected_indices
    page.fill("#search", "")
    assert get_highlighted_rows(page) == visible_rows
    page.fill("#search", "=1+1"), page.click("#zoom-in"), page.click("#zoom-in")
    page.wait_for_selector("text=4 of 24 match, 4 out of view")
    page.press("#search", "Enter")
    assert get_highlighted_rows(page) == [3, 9, 15, 21]

    initial_colors = get_point_colors(page)
    page.wait_for_function("history.state?.view.zoom === state.view.zoom")
    page.goto("about:blank"), page.go_back()
    assert (get_point_colors(page) == initial_colors).all()
    assert page.input_value("#search") == "=1+1"
    (
        page.keyboard.press("Escape"),
        page.click("#reset-view"),
        page.dblclick("#legend button[title=c]"),
    )
    assert get_highlighted_rows(page) == ROW_INDICES[2::3].tolist()


def test_color_scale_is_stable_and_robust_to_outliers(page):
    open_map(page, POINTS, COLUMNS)
    page.select_option("#color-column", label="price")
    initial_colors = get_point_colors(page)
    assert len(np.unique(initial_colors, axis=0)) > 18
    assert initial_colors[0].tolist() == [round(255 * channel) for channel in to_rgb(GRAY)]
    legend_labels = ["price", "2.5", "8.5", "13.5", "18.5", "1,234,567.9", "(none)"]
    assert page.inner_text("#legend").split() == legend_labels
    page.fill("#search", "<b>")
    assert (get_point_colors(page)[1::6] == initial_colors[1::6]).all()
    skewed_values = np.r_[np.zeros(1000), 1:30, 1e6]
    assert (np.diff(ColorScale.from_values(skewed_values).stops) > 0).all()


def test_selection_can_be_copied_and_downloaded(page):
    open_map(page, POINTS, COLUMNS, row_numbers=ROW_INDICES + 2)
    page.select_option("#tool", "lasso")
    corners = [(0, -20), (1, -20), (13, -20), (15, -20), (21, -20), (18, -20)]
    drag_mouse(page, *(get_screen_position(page, *corner) for corner in corners))
    assert get_highlighted_rows(page) == [0, 6, 12, 13, 14]
    page.select_option("#tool", "box")
    drag_mouse(page, get_screen_position(page, 0, -20), get_screen_position(page, 5, 20))
    assert get_highlighted_rows(page) == [*range(6)]
    assert page.locator("#items .item").count() == 6
    downloaded_table = download_table(page, "#save")
    assert downloaded_table["text"].tolist() == [*TEXTS[:3], "'=1+1", *TEXTS[4:]]
    cells = downloaded_table.iloc[1, [0, 3, 4, 5, -1]].tolist()
    assert cells == ["3", "1234567.89", "1", "0.1", "601"]
    page.click("#copy"), page.focus("#search"), page.keyboard.press("Control+V")
    assert page.input_value("#search").startswith("row\t<i>kind</i>\ttext")


def test_details_show_values_thumbnail_and_neighbors(page):
    images = [np.full((20, 40, 3), 10 * row_index, np.uint8) for row_index in ROW_INDICES]
    neighbors = (
        np.c_[ROW_INDICES / 8, ROW_INDICES],
        np.c_[(ROW_INDICES + 5) % 24, (ROW_INDICES + 1) % 24],
    )
    open_map(
        page,
        POINTS,
        COLUMNS,
        images,
        neighbors=neighbors,
        highlights=[Highlight("Odd", np.array([4, 20]))],
    )
    page.mouse.click(*get_screen_position(page, 1))
    cells = dict(
        zip(
            *(page.locator(f"#details {tag}").all_inner_texts() for tag in ("th", "td")),
            strict=True,
        )
    )
    assert list(cells) == list(COLUMNS)
    assert cells["text"] == "<b>x</b>"
    assert (cells["price"], cells["floor"]) == ("1234567.89", "1")
    page.click("#details .item:has-text('0.125')")
    assert page.inner_text("#details h2").startswith("Row 6")
    page.wait_for_function("""() => {
        const thumbnail = document.querySelector('#details > canvas');
        const [level] = thumbnail.getContext('2d').getImageData(9, 9, 1, 1).data;
        return thumbnail.width === 40 && level === 60;
    }""")
    page.mouse.move(*get_screen_position(page, 8)), page.mouse.wheel(0, -200)
    page.wait_for_function("scene.thumbnails.length > 0")
    assert np.abs(get_point_colors(page)[[8, 9]] - [[80], [90]]).max() < 4
    page.click("#reset-view"), page.click("text=Odd (2)")
    assert get_highlighted_rows(page) == [4, 20]
    assert page.locator("#items.grid canvas").count() == 2


def test_third_axis_and_reference_points_are_rendered(page):
    points, labels = np.c_[POINTS, -POINTS[:, 0]], COLUMNS["<i>kind</i>"]
    reference = Reference(points[:3] + 0.5, np.array(list("bcd"), object))
    open_map(page, points, {"kind": labels}, reference=reference, class_columns=["kind"])
    # The reference classes keep their colors, and the new class takes the next color.
    assert (get_point_colors(page)[:3] == CLASS_COLORS[[3, 0, 1]]).all()
    np.testing.assert_allclose(
        get_point_colors(page, "projectPoints(data.referenceAxes)"),
        153 + 0.4 * CLASS_COLORS[:3],
        atol=1,
    )
    page.select_option("#x-axis", label="3")
    assert get_screen_position(page, 0)[0] > get_screen_position(page, 5)[0]


def test_selection_excludes_hidden_classes_until_all_are_shown(page):
    open_map(page, POINTS, COLUMNS)
    page.select_option("#tool", "box")
    corners = get_screen_position(page, 0, -20), get_screen_position(page, 5, 20)
    drag_mouse(page, *corners), page.click("#legend button[title=b]")
    assert get_highlighted_rows(page) == [0, 2, 3, 5]
    drag_mouse(page, *corners)
    assert download_table(page, "#save")["row"].tolist() == ["0", "2", "3", "5"]
    page.click("#show-all")
    assert page.inner_text("#count") == "24 points"
    assert get_highlighted_rows(page) == [0, 2, 3, 5]


def test_pointer_opens_the_topmost_row_and_counts_those_beneath(page):
    points = np.repeat(POINTS[:6], 4, axis=0)
    open_map(page, points, {"name": np.array([f"{index:02}" for index in ROW_INDICES % 20])})
    for query in ("", "row != 3"):  # Matches are drawn in another order, above the other rows.
        page.fill("#search", query)
        for row, color in list(enumerate(get_point_colors(page)))[::4]:
            page.mouse.click(*get_screen_position(page, row))
            assert (CLASS_COLORS[int(page.inner_text("#details td"))] == color).all()
    page.mouse.move(*get_screen_position(page, 0))
    assert "4 rows share this spot" in page.inner_text("#tooltip")
    page.click("#stack .item:has-text('row 21')")
    assert page.inner_text("#details h2").startswith("Row 21 · one of 4")


def test_point_beside_a_thumbnail_opens_its_own_row(page):
    points = np.array([[0, 0], [0.022, 0], [1, 0], [0.002, 0]])
    images = [np.zeros((96, 24, 3), np.uint8)] * 4  # They are drawn 17 pixels wide.
    open_map(page, points, {}, images)
    page.select_option("#thumbnail-mode", "always")
    drawn_rows = page.evaluate("scene.thumbnails.map(({ row }) => row)")
    for row in (0, 1):
        page.mouse.click(*get_screen_position(page, row))
        expected_row = 3 if row == 0 and 3 in drawn_rows else row
        assert page.inner_text("#details h2").startswith(f"Row {expected_row}")
    assert len(drawn_rows) == 2


def test_initial_view_is_not_scaled_by_distant_points(page, rng):
    open_map(page, np.r_[rng.random((297, 2)), [[40, 0], [0, -50], [30, 30]]])
    assert (
        np.ptp(page.evaluate("[...scene.y]")[:297])
        > 0.8 * page.locator("#map").bounding_box()["height"]
    )
    page.click("text=Fit all (3 out of view)")
    page.wait_for_selector("#fit-all", state="hidden")


def test_opening_a_row_keeps_the_position_in_the_list(page, rng):
    open_map(page, rng.random((300, 2)), {"name": np.full(300, "a")})
    page.fill("#search", "a"), page.click("#show-more")
    page.click("#items .item >> nth=200"), page.keyboard.press("ArrowDown")
    assert page.inner_text("#details h2").startswith("Row 201")
    item, panel = (
        page.locator(name).bounding_box() for name in ("#items [aria-current=true]", "#lists")
    )
    assert panel["y"] <= item["y"] < panel["y"] + panel["height"]
