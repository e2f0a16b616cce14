"""Helpers that drive a map's page in a browser."""

from pathlib import Path

import numpy as np
import pandas as pd

from fx.viz.interactive import MapPage


def open_file(page, path):
    page.goto(Path(path).resolve().as_uri())
    page.wait_for_selector("body[data-ready]")


def open_map(page, *arguments, **options):
    """Save a `MapPage` in the working directory, and open it."""
    MapPage(*arguments, **options).save("map.html")
    open_file(page, "map.html")


def get_point_colors(page, positions="scene"):
    """Return the canvas color at each point, after the next animation frame."""
    return np.array(
        page.evaluate(f"""async () => {{
            await new Promise(requestAnimationFrame);
            const {{ x, y }} = {positions};
            return Array.from(x, (left, i) => [...mapContext.getImageData(left, y[i], 1, 1).data]);
        }}""")
    )[:, :3]


def get_screen_position(page, row, offset=0):
    x, y = page.evaluate(f"[scene.x[{row}], scene.y[{row}]]")
    return x + offset, y + page.locator("#map").bounding_box()["y"] - offset


def drag_mouse(page, *positions):
    page.mouse.move(*positions[0]), page.mouse.down()
    for position in positions[1:]:
        page.mouse.move(*position)
    page.mouse.up()


def download_table(page, selector):
    with page.expect_download() as download:
        page.click(selector)
    return pd.read_csv(download.value.path(), dtype=str, keep_default_na=False)
