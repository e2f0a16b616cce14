"""`fx compare --weights`: the comparison of pretrained networks."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fx
from fx.reports import networks
from fx.reports.estimates import ScoreTable
from fx.reports.folds import RowGroups
from fx.reports.scoring import Task


@pytest.fixture
def reviews(rng):
    """Texts of two classes with overlapping letters, by four authors."""
    labels = np.tile(["good", "bad"], 24)
    letters = {"good": [*"abcde"], "bad": [*"cdefg"]}
    texts = [" ".join(rng.choice(letters[label], 12)) for label in labels]
    return pd.DataFrame({"body": texts, "verdict": labels, "author": np.repeat([*"wxyz"], 12)})


def test_score_matches_scikit_learn_with_each_group_held_out(reviews, text_model):
    result = fx.compare_methods(reviews, "verdict", weights=[text_model], group="author")
    x, y = fx.TextEmbedder(text_model).transform(reviews["body"].tolist()), reviews["verdict"]
    model = make_pipeline(StandardScaler(), LogisticRegression())
    predictions = cross_val_predict(model, x, y, groups=reviews["author"], cv=LeaveOneGroupOut())
    assert result.scores["score"][0] == pytest.approx((predictions == y).mean())


def test_equal_networks_differ_by_zero(reviews, text_model, working_directory):
    weights = [text_model, shutil.copytree(text_model, Path("copy"))]
    scores = fx.compare_methods(reviews, "verdict", weights=weights).scores
    assert not scores[["difference", "difference radius"]].to_numpy().any()


def test_copies_of_noise_do_not_beat_chance(reviews, text_model, rng):
    noise = reviews[:16].assign(body=["".join(rng.choice([*"abcdefgh"], 9)) for _ in range(16)])
    result = fx.compare_methods(pd.concat([noise] * 3), "verdict", weights=[text_model])
    assert "32 of 48 rows repeat" in result.to_html()
    assert result.command is None


@pytest.mark.parametrize(("miss_count", "expected"), [(1, "fast"), (5, "slow")])
def test_choice_is_fastest_network_near_best_score(miss_count, expected):
    indices = np.arange(200)
    table = ScoreTable(Task(indices % 2, is_regression=False), RowGroups(indices))
    table.add_fold("slow", (indices, indices), np.ones(200))
    table.add_fold("fast", (indices, indices), 1.0 * (indices >= miss_count))
    scores = networks.NetworkScores("texts", 200, table, {"slow": 1, "fast": 9}, {})
    assert scores.choice.key == expected


def test_only_a_sample_is_embedded(reviews, text_model, monkeypatch):
    monkeypatch.setattr(networks, "SAMPLE_SIZE", 30)
    page = fx.compare_methods(reviews, "verdict", weights=[text_model]).to_html()
    assert "folds of 30 texts" in page


def test_printed_command_embeds_sounds(speech_model, make_audio_files, working_directory, run_cli):
    make_audio_files(working_directory / "tones", 12)
    output = run_cli("compare", "tones", "--weights", speech_model, "mfcc", "--out", "page.html")
    program, *arguments = shlex.split(output.rpartition("Embed with: ")[2])
    assert program == "fx"
    assert "12 embedded" in run_cli(*arguments)


def test_mfcc_is_a_name_for_embed(make_audio_files, working_directory):
    paths = make_audio_files(working_directory / "tones", 2)
    actual = fx.embed_dataset(paths, weights="mfcc").embeddings
    np.testing.assert_allclose(actual, fx.MFCC().transform(paths), atol=1e-4)


def test_unreadable_image_is_left_out_for_all_networks(image_text_models, make_image_files):
    make_image_files(13)[0].write_bytes(b"not an image")
    with pytest.warns(UserWarning, match="left out of the comparison: a/000.png"):
        result = fx.compare_methods("photos", weights=list(image_text_models.values()))
    assert result.scores["features"].tolist() == [12, 16]
    assert "folds of 12 images" in result.to_html()


def test_array_of_images_takes_groups(image_text_models, rng):
    images, indices = rng.integers(256, size=(12, 32, 32, 3), dtype=np.uint8), np.arange(12)
    weights = [image_text_models["clip"]]
    result = fx.compare_methods(images, indices % 2, weights=weights, group=indices // 4)
    assert "Each of the 3 groups" in result.to_html()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "networks are scored on labels"),
        ({"target": "verdict", "group": "autor"}, "autor"),
        ({"target": "verdict", "widths": [2]}, "not both"),
        ({"target": "verdict", "weights": "one name"}, "weights"),
        ({"target": "verdict", "weights": ["./first", "./missing"]}, "missing"),
    ],
)
def test_invalid_arguments_raise_before_any_network_runs(options, message, reviews):
    with pytest.raises((fx.FxError, FileNotFoundError), match=message):
        fx.compare_methods(reviews, **{"weights": ["./first"]} | options)
