import numpy as np
import pandas as pd
import pytest

import fx


@pytest.fixture
def table(iris):
    return pd.DataFrame(iris[0], columns=list("abcd")).assign(kind=np.array([*"xyz"])[iris[1]])


@pytest.fixture
def model(table):
    return fx.Model.of(fx.TablePreparation(), fx.PCA(3)).fit(table)


def test_scree_takes_a_model(model):
    heights = [bar.get_height() for bar in fx.plot.scree(model).axes[0].patches]
    np.testing.assert_allclose(heights, model[-1].explained_variance_ratio_)


def test_biplot_draws_the_chosen_axes(model, table):
    ax = fx.plot.biplot(model, table, axes=(3, 1)).axes[0]
    actual, expected = ax.collections[0].get_offsets().data, model.transform(table)[:, [2, 0]]
    np.testing.assert_allclose(np.sort(actual, axis=0), np.sort(expected, axis=0))
    assert ax.get_xlabel().startswith("Component 3")
    assert " kind=x " in [text.get_text() for text in ax.texts]


@pytest.mark.parametrize("axes", [(0, 1), (1, 4), (2, 2), 1])
def test_biplot_rejects_invalid_axes(axes, model, table):
    with pytest.raises(ValueError, match="axes should be two of 1 to 3"):
        fx.plot.biplot(model, table, axes=axes)


def test_components_of_a_table_are_bars(model):
    ax = fx.plot.components(model).axes[0]
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], model[-1].components_[0])
    assert [label.get_text() for label in ax.get_yticklabels()][3:5] == ["d", "kind=x"]


def test_components_of_spectra_are_curves_over_their_wavelengths(rng):
    wavelengths = 900 + 2.5 * np.arange(64)  # A square count must not make them images.
    frame = pd.DataFrame(rng.normal(size=(20, 64)), columns=[f"{w:g} nm" for w in wavelengths])
    pca = fx.PCA(2).fit(frame)
    curve = fx.plot.components(pca).axes[1].lines[-1]
    np.testing.assert_allclose(curve.get_xydata(), np.c_[wavelengths, pca.components_[1]])


def test_components_of_numbered_pixel_columns_are_images(digits):
    pca = fx.PCA(2).fit(pd.DataFrame(digits[0]).add_prefix("pixel"))
    assert fx.plot.components(pca).axes[0].images[0].get_array().shape == (8, 8)
