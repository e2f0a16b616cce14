"""Precision and recall of `fx inspect` on the flower images, with injected errors."""

import contextlib
import io
import shutil

import numpy as np
import pandas as pd
from common import make_metric_row, time_call
from PIL import Image, ImageEnhance, ImageOps

from fx.cli.main import main

PACKAGES = ["cleanlab", "cleanvision"]
DINOV2 = "timm/vit_small_patch14_dinov2.lvd142m"
DUPLICATE_COUNT, LABEL_ERROR_COUNT = 120, 20


def crop_random_margins(image, rng):
    left, top, right, bottom = rng.uniform(0, 0.08, 4) * np.tile(image.size, 2)
    return image.crop((left, top, image.width - right, image.height - bottom))


AUGMENTATIONS = {
    "resized": lambda image, rng: ImageOps.scale(image, rng.uniform(0.3, 0.7)),
    "recompressed": lambda image, rng: image,
    "brightened": lambda image, rng: ImageEnhance.Brightness(image).enhance(rng.uniform(1.1, 1.4)),
    "mirrored": lambda image, rng: ImageOps.mirror(image),
    "cropped": crop_random_margins,
}


def write_duplicates(image_directory, directory, seed):
    """Copy the images, and add duplicates named "SOURCE+KIND" with one or all augmentations."""
    shutil.copytree(image_directory, directory, copy_function=shutil.copyfile)
    rng, files, augmentation_names = (
        np.random.default_rng(seed),
        sorted(directory.glob("*/*")),
        [*AUGMENTATIONS, "all"],
    )
    for index, file in enumerate(rng.choice(files, DUPLICATE_COUNT, replace=False)):
        duplicate_kind, image = (
            augmentation_names[index % len(augmentation_names)],
            Image.open(file).convert("RGB"),
        )
        for augment in (
            AUGMENTATIONS.values() if duplicate_kind == "all" else [AUGMENTATIONS[duplicate_kind]]
        ):
            image = augment(image, rng)
        quality = int(rng.integers(15, 40)) if duplicate_kind in ("recompressed", "all") else 90
        file.parent.chmod(0o755)
        image.save(file.with_name(f"{file.stem}+{duplicate_kind}.jpg"), quality=quality)
    return directory


def run_fx(*arguments):
    with contextlib.redirect_stdout(io.StringIO()):
        assert main([*map(str, arguments), "--overwrite"]) == 0


def format_scores(groups):
    """Format the recall and pairwise precision of the duplicate `groups`."""
    group_stems = [
        [str(path).rpartition("/")[2].removesuffix(".jpg") for path in paths] for paths in groups
    ]
    pairs = {(a, b) for group in group_stems for a in group for b in group if a < b}
    true_positive_count = sum(a.partition("+")[0] == b.partition("+")[0] for a, b in pairs)
    precision = true_positive_count / max(len(pairs), 1)
    return f"{true_positive_count / DUPLICATE_COUNT:.1%} found, {precision:.1%} precision"


def run_suite(config, seed=1):
    import cleanlab
    import cleanvision

    temp_directory, image_directory = config.temp_directory, config.data_directory / "photos"
    directory, output_directory = (
        write_duplicates(image_directory, temp_directory / "photos", seed),
        temp_directory / "found",
    )
    seconds = time_call(
        lambda: run_fx("inspect", directory, "--out", output_directory, "--device", config.device)
    )[0]
    groups = pd.read_csv(output_directory / "duplicates.csv").groupby("group")["path"].agg(list)
    workload = f"{DUPLICATE_COUNT} edited copies among the flowers"
    yield make_metric_row(
        f"{workload}: `fx inspect`", f"{format_scores(groups)}, in {seconds:.0f} s", "90%, 95%"
    )

    with contextlib.redirect_stdout(io.StringIO()):
        imagelab = cleanvision.Imagelab(str(directory))
        imagelab.find_issues({"exact_duplicates": {}, "near_duplicates": {}})
    duplicate_sets = [
        members
        for duplicate_kind in ("exact", "near")
        for members in imagelab.info[f"{duplicate_kind}_duplicates"]["sets"]
    ]
    yield make_metric_row(
        "The same: cleanlab's CleanVision, by perceptual hashes", format_scores(duplicate_sets)
    )

    run_fx("embed", directory, "--weights", DINOV2, "--out", temp_directory / "copies.parquet")
    table = pd.read_parquet(temp_directory / "copies.parquet")
    with contextlib.redirect_stdout(io.StringIO()):
        datalab = cleanlab.Datalab(table[["label"]], label_name="label")
        datalab.find_issues(
            features=np.stack(table["embedding"]), issue_types={"near_duplicate": {}}
        )
    near_duplicates = datalab.get_issues("near_duplicate")["near_duplicate_sets"]
    duplicate_sets = [
        table["path"].iloc[[row_index, match]]
        for row_index, matches in near_duplicates.items()
        for match in matches
    ]
    yield make_metric_row(
        "The same: cleanlab's Datalab, on DINOv2's features", format_scores(duplicate_sets)
    )

    table, hit_counts = table[~table["path"].str.contains("+", regex=False)], []
    x, (codes, classes) = np.stack(table["embedding"]), pd.factorize(table["label"])
    for trial in range(5):
        rng, labels = np.random.default_rng([seed, trial]), codes.copy()
        error_indices = rng.choice(len(codes), LABEL_ERROR_COUNT, replace=False)
        labels[error_indices] = (
            labels[error_indices] + rng.integers(1, len(classes), LABEL_ERROR_COUNT)
        ) % len(classes)
        np.savez(temp_directory / "changed.npz", X=x, y=labels)
        run_fx(
            "inspect",
            temp_directory / "changed.npz",
            "--metric",
            "cosine",
            "--out",
            output_directory,
        )
        hit_counts.append(
            pd.read_csv(output_directory / "suspects.csv")["row"][:LABEL_ERROR_COUNT]
            .isin(error_indices)
            .sum()
        )
    description = (
        f"{LABEL_ERROR_COUNT} changed labels among the top {LABEL_ERROR_COUNT} suspects, "
        "with DINOv2, in five trials"
    )
    yield make_metric_row(description, ", ".join(map(str, hit_counts)), "16")
