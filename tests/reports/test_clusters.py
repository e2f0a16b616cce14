"""The clusters of maps, their names, and what a saved map records."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score

import fx
from fx.collection import Collection
from fx.core.batch import Batch
from fx.core.schema import Schema
from fx.core.source import Source
from fx.reports.cluster_names import name_clusters
from fx.reports.clusters import assign_points, find_centers
from fx.viz.points import annotate_clusters, clip_distant_points

CODES = np.arange(90) // 30


def make_collection(values, labels=None, **kinds):
    schema = Schema.from_values(values)
    schema = replace(schema, kinds=schema.kinds | kinds)
    return Collection(Source.from_batch(Batch(values, labels), schema), fx.Model.of())


def name_texts(texts, codes=CODES):
    return name_clusters(make_collection(pd.DataFrame({"body": texts}), body="text"), codes)


@pytest.fixture
def table_file(working_directory, rng):
    table = pd.DataFrame(rng.normal(size=(90, 3)) + 20 * np.eye(3)[CODES], columns=list("abc"))
    table.assign(id=[f"r{i}" for i in range(90)]).to_csv("table.csv", index=False)
    return "table.csv"


def test_cluster_count_finds_groups_beside_a_distant_one(rng):
    codes = np.arange(300) % 5
    points = np.array([[0, 0], [9, 0], [0, 9], [9, 9], [0, 40]])[codes] + rng.normal(size=(300, 2))
    assert adjusted_rand_score(codes, assign_points(points, find_centers(points))) > 0.98


@pytest.mark.parametrize("points", [np.arange(38.0).reshape(19, 2), np.zeros((50, 2))])
def test_tiny_or_constant_map_has_no_clusters(points):
    assert len(find_centers(points)) == 0


def test_texts_are_named_by_frequent_distinctive_terms():
    topics = ["the prize prizes", "the lunch", "the 送餐"]
    texts = [f"hello {topics[code]}" + " rare" * (row == 40) for row, code in enumerate(CODES)]
    names = name_texts(texts)
    assert [name.split(", ")[0] for name in names[:2]] == ["prize", "lunch"]
    assert not {"hello", "the", "prizes"} & set(", ".join(names).split(", "))
    assert "送" in names[2]


def test_texts_without_terms_get_numbers():
    assert name_texts(["?", None, ""] * 30) == ["cluster 1", "cluster 2", "cluster 3"]


def test_tables_are_named_by_columns_that_hold_for_most_rows():
    columns = {
        "age": np.arange(90.0),
        "town": np.where(CODES == 1, "Oslo", np.array(["Rome", "Bern"])[np.arange(90) % 2]),
        "fare": np.r_[1e9, np.arange(1, 90) % 5],  # One extreme value does not describe a cluster.
        "cabin": np.where(CODES == 2, None, np.array(["A", "B"])[np.arange(90) % 2]),
    }
    names = name_clusters(make_collection(pd.DataFrame(columns)), CODES)
    assert names == ["low age", "town: Oslo", "no cabin, high age"]


def test_other_data_is_named_by_its_commonest_labels():
    labels = np.array(["rose"] * 78 + ["tulip"] * 12, object)
    labels[:3] = None
    names = name_clusters(make_collection(np.zeros((90, 2)), labels), CODES)
    assert names == ["rose (1)", "rose (2)", "rose / tulip"]


def test_words_take_precedence_over_labels():
    scores = pd.DataFrame(np.eye(3)[[2, 0, 2]][CODES], columns=["cat", "dog", "owl"])
    names = name_clusters(make_collection(np.zeros((90, 2)), CODES), CODES, scores)
    assert names == ["owl (1)", "cat", "owl (2)"]


@pytest.mark.parametrize("seed", range(5))
def test_names_are_always_distinct(seed):
    choices = np.array(["a", "A", "a (1)", "a (2)", "cluster 1", "", None])
    labels = np.random.default_rng(seed).choice(choices, 12)
    names = name_clusters(make_collection(np.zeros((12, 2)), labels), np.arange(12))
    assert len({name.casefold() for name in names} - {""}) == 12


def test_spam_clusters_are_recognizable_by_name(run_cli, data_directory):
    lines = (data_directory / "text/sms_spam.tsv").read_text("utf-8").splitlines()[:1500]
    pd.DataFrame([line.split("\t", 1) for line in lines], columns=["label", "body"]).to_csv(
        "sms.csv", index=False
    )
    run_cli(
        "umap", "sms.csv", "--text", "body", "--clusters", 10, "--max-iter", 150, "--out", "map.csv"
    )
    table = pd.read_csv("map.csv")
    name = table["label"].eq("spam").groupby(table["cluster"]).mean().idxmax()
    assert {"free", "txt", "claim", "prize", "mobile"} & set(name.split(", "))
    assert table["cluster"].nunique() == 10


def test_saved_map_gives_new_rows_its_cluster_names(run_cli, table_file):
    output = run_cli("umap", table_file, "--clusters", 3, "--out", "map.csv", "--save", "map")
    assert "holds each row's id" in output
    expected = pd.read_csv("map.csv")["cluster"]
    assert expected.str[:6].tolist() == np.array(["high a", "high b", "high c"])[CODES].tolist()
    (pd.read_csv(table_file, index_col="id")[::10] + 0.1).to_csv("new.csv")
    run_cli("umap", "new.csv", "--model", "map", "--out", "placed.csv")
    assert pd.read_csv("placed.csv")["cluster"].tolist() == expected[::10].tolist()
    command = ("umap", "new.csv", "--model", "map", "--out", "a.csv", "--clusters", 2)
    assert "--clusters cannot change" in run_cli(*command, fails=True)


def test_map_saved_without_metadata_still_makes_a_page(run_cli, working_directory, rng):
    np.save("x.npy", x := rng.normal(size=(30, 3)))
    fx.UMAP(max_iter=5).fit(x).save("map")
    run_cli("umap", "x.npy", "--model", "map", "--out", "new.html")
    assert '"caption": "point 29"' in Path("new.html").read_text("utf-8")


def test_zero_clusters_leaves_them_out(run_cli, table_file):
    assert "cluster" not in run_cli("umap", table_file, "--clusters", 0, "--out", "map.html")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--clusters", 91), "only 90 distinct points"),
        (("--clusters", -1), "--clusters"),
        (("--words", "cat", "dog"), "needs images that were embedded by an image-text model"),
        (("--words", "cat", "Cat"), "--words needs at least two distinct words"),
        (("--words", "cat", "dog", "--clusters", 0), "--clusters is 0"),
    ],
)
def test_invalid_cluster_options_are_refused(run_cli, table_file, options, message):
    assert message in run_cli("umap", table_file, "--out", "a.csv", *options, fails=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_map_neighbors_match_scipy(metric, device, rng):
    x, queries = 100 * rng.normal(size=(40, 4)), 100 * rng.normal(size=(5, 4))
    distances, indices = (
        fx.UMAP(max_iter=1, metric=metric, device=device).fit(x).kneighbors(queries, 3)
    )
    expected = cdist(queries, x, metric)
    np.testing.assert_array_equal(indices, expected.argsort()[:, :3])
    np.testing.assert_allclose(distances, np.sort(expected)[:, :3], rtol=1e-3)


def test_only_distant_points_are_moved_to_the_edge(rng):
    xy = np.r_[rng.random((298, 2)), [[50, 0.5], [0.5, -50]]]
    clipped_xy = clip_distant_points(xy)
    np.testing.assert_array_equal(clipped_xy[:298], xy[:298])
    np.testing.assert_allclose(clipped_xy[298:], [[1.08, 0.5], [0.5, -0.08]], atol=0.03)


def test_names_on_a_figure_do_not_overlap(rng):
    figure = fx.plot.scatter(xy := rng.random((30, 2)))
    annotate_clusters(figure, xy[[0, 0]], ["a", "b"])
    first_box, second_box = (text.get_window_extent() for text in figure.axes[0].texts)
    assert not first_box.overlaps(second_box)
