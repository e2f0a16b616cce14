import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize

import fx
from fx.embedding.image.visual_words import fit_codebook


def make_texture(seed, size=(120, 90)):
    pixels = np.random.default_rng(seed).integers(0, 256, (15, 20), np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


TEXTURES = [make_texture(seed) for seed in range(4)]


@pytest.mark.parametrize("pooling", ["vlad", "bag"])
def test_pooling_matches_definition(pooling):
    sift, thread_count = fx.SIFT(5, pooling=pooling), cv2.getNumThreads()
    features, codebook = sift.fit_transform(TEXTURES), sift.words_
    assert cv2.getNumThreads() == thread_count
    np.testing.assert_array_equal(features, sift.transform(TEXTURES))
    detector = cv2.SIFT_create(enable_precise_upscale=True)
    descriptors = np.sqrt(
        normalize(detector.detectAndCompute(np.asarray(TEXTURES[1]), None)[1], "l1")
    )
    np.testing.assert_allclose(sift.keypoints(TEXTURES[1])[0].descriptors, descriptors, atol=1e-6)
    assignments = cdist(descriptors, codebook).argmin(axis=1)
    residuals = normalize(
        [
            (descriptors[assignments == index] - centroid).sum(axis=0)
            for index, centroid in enumerate(codebook)
        ]
    )
    expected = (
        residuals.ravel() if pooling == "vlad" else np.bincount(assignments, minlength=5) ** 0.5
    )
    np.testing.assert_allclose(features[1], expected / np.linalg.norm(expected), atol=1e-5)


def test_codebook_inertia_is_close_to_sklearn_kmeans(digits, rng):
    x = normalize(rng.permutation(digits[0])).astype("f4")
    codebook = fit_codebook(torch.tensor(x), 32, 0)
    inertia = (cdist(x, codebook).min(axis=1) ** 2).sum()
    assert inertia < 1.04 * KMeans(32, random_state=0).fit(x).inertia_


def test_keypoints_use_exif_oriented_full_size_coordinates(working_directory):
    y, x = np.mgrid[:400, :600]
    blob_image = Image.fromarray(
        (255 * np.exp(-((x - 200) ** 2 + (y - 120) ** 2) / 800)).astype("u1")
    )
    exif = Image.Exif()
    exif[0x0112] = 6
    blob_image.transpose(Image.Transpose.ROTATE_90).save("rotated.jpg", exif=exif, quality=98)
    for image, max_side, tolerance in ((blob_image, 1024, 0.1), ("rotated.jpg", 100, 0.8)):
        [keypoints] = fx.SIFT(max_side=max_side).keypoints(image)
        assert np.abs(keypoints.points - [200, 120]).max(axis=1).min() < tolerance


def test_image_without_keypoints_returns_zeros_and_warns():
    blank_images = [Image.new("L", size) for size in ((50, 50), (1, 1))]
    with pytest.warns(UserWarning, match="2 of 6 images have no keypoints"):
        features = fx.SIFT(4).fit_transform([*TEXTURES, *blank_images])
    np.testing.assert_allclose(np.linalg.norm(features, axis=1), [1, 1, 1, 1, 0, 0], atol=1e-6)
    with pytest.raises(ValueError, match="0 keypoints in all"):
        fx.SIFT().fit(blank_images)


def test_keypoints_recover_graffiti_homography(data_directory):
    source_keypoints, target_keypoints = fx.SIFT().keypoints(
        [data_directory / "graffiti/graf1.png", data_directory / "graffiti/graf3.png"]
    )
    knn_matches = cv2.BFMatcher().knnMatch(
        source_keypoints.descriptors, target_keypoints.descriptors, k=2
    )
    matches = np.array(
        [
            (best_match.queryIdx, best_match.trainIdx)
            for best_match, second_match in knn_matches
            if best_match.distance < 0.75 * second_match.distance
        ]
    )
    homography, _ = cv2.findHomography(
        source_keypoints.points[matches[:, 0]],
        target_keypoints.points[matches[:, 1]],
        cv2.RANSAC,
        2,
    )
    file_storage = cv2.FileStorage(
        str(data_directory / "graffiti/H1to3p.xml"), cv2.FILE_STORAGE_READ
    )
    corners = np.array([[[0, 0], [799, 0], [799, 639], [0, 639]]], float)
    actual, expected = (
        cv2.perspectiveTransform(corners, matrix)
        for matrix in (homography, file_storage.getNode("H13").mat())
    )
    assert np.linalg.norm(actual - expected, axis=2).max() < 3


def test_commands_accept_sift_model(run_cli, working_directory, monkeypatch):
    (working_directory / "photos").mkdir()
    for index, image in enumerate([*TEXTURES, Image.new("L", (50, 50))]):
        image.save(f"photos/{index}.png")
    (working_directory / "photos/broken.png").write_text("text")
    assert "broken.png: not an image" in run_cli(
        "fit", "sift", "photos", "--n-words", 3, "--out", "sift"
    )
    output = run_cli("embed", "photos", "--model", "sift", "--out", "e.parquet")
    assert "5 embedded" in output
    assert "1 of 5 images has no keypoints" in output
    expected = fx.load("sift").transform(TEXTURES)
    np.testing.assert_array_equal(fx.read("e.parquet").collect().values[:4], expected)
    run_cli("fit", "pca", "e.parquet", "--n-components", 2, "--out", "pca")
    assert "no keypoints" in run_cli("transform", "pca", "photos", "--out", "f.csv")
    actual = pd.read_csv("f.csv")[["pca0", "pca1"]][:4]
    np.testing.assert_allclose(actual, fx.load("pca").transform(expected), atol=1e-5)
    run_cli(
        "fit", "sift", "photos", "--n-words", 3, "--random-state", 1, "--out", "sift", "--overwrite"
    )
    assert "other words" in run_cli(
        "embed", "photos", "--model", "sift", "--out", "e.parquet", fails=True
    )
    assert "fx embed --model" in run_cli("transform", "pca", "photos", "--out", "g.csv", fails=True)
    assert "fx transform" in run_cli(
        "embed", "photos", "--model", "pca", "--out", "x.npy", fails=True
    )
