import os
import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars
import pytest
from PIL import Image

import fx
from fx.embedding.output import read_output
from fx.embedding.registry import restore_embedder


@pytest.fixture
def run_embed(run_cli, weights):
    def run_command(
        *arguments, images="photos", output_file="out.parquet", precision="float32", **options
    ):
        return run_cli(
            "embed",
            images,
            "--out",
            output_file,
            "--weights",
            weights,
            "--layer",
            "layer1",
            "--precision",
            precision,
            *arguments,
            **options,
        )

    return run_command


def read_embeddings(path):
    batch = fx.read(path).collect()
    return dict(zip(batch.ids["path"], np.asarray(batch.values).tolist(), strict=True))


def test_embedded_and_skipped_counts_sum_to_total(
    run_embed, make_image_files, weights, working_directory
):
    paths = make_image_files(4)
    Image.open(paths[0]).resize((400, 400)).save("complete.jpg")
    (working_directory / "photos/a/001half.jpg").write_bytes(
        (working_directory / "complete.jpg").read_bytes()[:3000]
    )
    (working_directory / "photos/a/empty.png").touch()
    (working_directory / "photos/=text.jpg").write_text("text")
    assert "Found 7 images: 4 embedded (4 now, 0 before), 3 skipped" in run_embed()
    skip_reasons = pd.read_csv("out.skipped.csv").set_index("path")["reason"]
    assert "truncated" in skip_reasons["a/001half.jpg"]
    assert "empty" in skip_reasons["a/empty.png"]
    assert len(skip_reasons) == 3
    table = pd.read_parquet("out.parquet")
    expected = fx.ResNet50Embedder(weights, layer="layer1").transform("photos/" + table["path"])
    np.testing.assert_allclose(np.stack(table["embedding"]), expected, atol=1e-2)
    assert table["label"].tolist() == list("aabb")
    assert polars.read_parquet("out.parquet")["embedding"].to_numpy().shape == (4, 256)
    assert "cannot read" in run_embed("--strict", output_file="strict.parquet", fails=True)
    assert not Path("strict.parquet").exists()


@pytest.mark.parametrize("output_name", ["out.parquet", "out.npy"])
def test_rerun_embeds_only_changed_files(output_name, run_embed, make_image_files):
    touched_path, changed_path, removed_path, _ = make_image_files(4)
    run_embed(output_file=output_name)
    initial_rows, mtime = read_embeddings(output_name), Path(output_name).stat().st_mtime_ns
    assert "(0 now, 4 before)" in run_embed(output_file=output_name)
    assert Path(output_name).stat().st_mtime_ns == mtime
    os.utime(touched_path, (1, 1)), removed_path.replace(changed_path), make_image_files(1, start=4)
    output = run_embed(output_file=output_name)
    assert "(2 now, 2 before)" in output
    assert "gone: 1, kept" in output
    assert (
        read_embeddings(output_name)["b/001.png"]
        == read_embeddings(output_name)["a/002.png"]
        == initial_rows["a/002.png"]
    )
    run_embed("--prune", output_file=output_name), run_embed(output_file="fresh.parquet")
    assert read_embeddings(output_name) == read_embeddings("fresh.parquet")
    assert not list(Path().glob(".*"))


def test_mismatched_settings_or_dataset_are_rejected(
    run_embed, make_image_files, working_directory
):
    make_image_files(2), make_image_files(2, start=5, directory="others"), run_embed()
    shutil.copy("photos/a/000.png", "others/a"), shutil.copy("others/b/005.png", "others/b/001.png")
    original_bytes = (working_directory / "out.parquet").read_bytes()
    assert "other pooling" in run_embed("--pooling", "max", fails=True)
    assert "holds other images" in run_embed(images="others", fails=True)
    pd.DataFrame({"a": [1]}).to_parquet("mine.parquet")
    assert "did not write it" in run_embed(output_file="mine.parquet", fails=True)
    assert (working_directory / "out.parquet").read_bytes() == original_bytes
    (working_directory / "photos").rename("moved")
    assert "(0 now, 2 before)" in run_embed(images="moved")
    assert "(2 now" in run_embed("--pooling", "max", "--overwrite", images="moved")


def test_glob_root_is_stable_when_files_are_added(run_embed, make_image_files):
    make_image_files(1), run_embed(images="photos/*/*.png"), make_image_files(1, start=1)
    assert "(1 now, 1 before)" in run_embed(images="photos/*/*.png")
    assert list(read_embeddings("out.parquet")) == ["a/000.png", "b/001.png"]


def test_path_table_preserves_order_and_metadata(run_embed, make_image_files, working_directory):
    make_image_files(3)
    relative_paths = ["b/001.png", "a/missing.png", "a/000.png", "b/001.png"]
    pd.DataFrame(
        {"sku": ["007", "8", "9", "10"], "file": relative_paths, "kind": list("xyzx")}
    ).to_csv("photos/list.csv", index=False)
    assert "3 embedded" in run_embed("--target", "kind", images="photos/list.csv")
    table = pd.read_parquet("out.parquet")[["path", "label", "sku"]]
    assert table.to_numpy().tolist() == [
        [relative_paths[0], "x", "007"],
        [relative_paths[2], "z", "9"],
        [relative_paths[0], "x", "10"],
    ]


def test_temporarily_unreadable_image_keeps_its_row(run_embed, make_image_files):
    path = make_image_files(3)[0]
    run_embed()
    initial_rows, original_bytes = read_embeddings("out.parquet"), path.read_bytes()
    path.write_bytes(original_bytes[:40])
    assert "keep their earlier rows: 1" in run_embed("--prune")
    assert read_embeddings("out.parquet") == initial_rows
    path.write_bytes(original_bytes)
    assert "(0 now, 3 before)" in run_embed()
    assert not Path("out.skipped.csv").exists()


@pytest.mark.parametrize("mount_state", ["missing", "empty directory", "dangling symlink"])
def test_prune_keeps_rows_of_possibly_unmounted_directory(
    mount_state, run_embed, make_image_files, working_directory
):
    first_path, *_ = make_image_files(4)
    run_embed(), first_path.unlink(), shutil.rmtree("photos/b")
    if mount_state == "empty directory":
        (working_directory / "photos/b").mkdir()
    elif mount_state == "dangling symlink":
        (working_directory / "photos/b").symlink_to(working_directory / "drive")
    assert "--prune-folders" in run_embed("--prune")
    assert list(read_embeddings("out.parquet")) == ["a/002.png", "b/001.png", "b/003.png"]
    run_embed("--prune-folders")
    assert list(read_embeddings("out.parquet")) == ["a/002.png"]


def test_sidecar_files_and_logs_do_not_overwrite_inputs(
    run_embed, make_image_files, working_directory
):
    make_image_files(2)
    (working_directory / "e.skipped.csv").write_text(
        '"path","reason"\n"photos/a/000.png","was locked"\n'
    )
    assert "is the input too" in run_embed(
        images="e.skipped.csv", output_file="e.parquet", fails=True
    )
    (working_directory / "mine.skipped.csv").write_text("my own list")
    assert "fx did not write it" in run_embed("--overwrite", output_file="mine.parquet", fails=True)
    for input_path in ("photos", "photos/**/*.png"):
        assert "among the inputs" in run_embed(
            "--logdir", "photos/runs", images=input_path, fails=True
        )
    assert {path.name for path in working_directory.iterdir()} == {
        "photos",
        "e.skipped.csv",
        "mine.skipped.csv",
    }
    run_embed(
        output_file="photos/beside.parquet"
    )  # Later runs must not treat this file as an input.
    assert "(0 now, 2 before)" in run_embed(output_file="photos/beside.parquet")


def test_npy_output_is_unmapped_before_replacement(
    run_embed, make_image_files, working_directory, monkeypatch
):
    make_image_files(2), run_embed(output_file="out.npy"), make_image_files(1, start=2)
    original_unlink, mapped_states = Path.unlink, []

    def record_mapping_and_unlink(path, **options):
        if path.name == "out.npy":
            mapped_states.append(str(path) in Path("/proc/self/maps").read_text())
        original_unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", record_mapping_and_unlink)
    assert "(1 now, 2 before)" in run_embed(output_file="out.npy")
    assert mapped_states == [False]


def test_output_records_precision(run_embed, make_image_files, monkeypatch):
    def read_precision(output_name):
        return read_output(Path(output_name))[0]["precision"]

    monkeypatch.setattr("fx.embedding.network_embedder.has_fast_bfloat16", lambda _: True)
    embed_on_cpu = partial(run_embed, "--device", "cpu")
    (
        make_image_files(2),
        embed_on_cpu(output_file="exact.parquet"),
        embed_on_cpu(output_file="quick.parquet", precision="auto"),
    )
    assert read_embeddings("exact.parquet") != read_embeddings("quick.parquet")
    (
        make_image_files(1, start=2),
        embed_on_cpu(output_file="exact.parquet", precision="auto"),
        embed_on_cpu(output_file="fresh.parquet"),
    )
    assert read_embeddings("exact.parquet") == read_embeddings("fresh.parquet")
    assert (read_precision("exact.parquet"), read_precision("quick.parquet")) == (
        ["float32"],
        ["bfloat16"],
    )
    assert "other precision" in embed_on_cpu(output_file="quick.parquet", fails=True)
    monkeypatch.setattr("fx.embedding.network_embedder.has_fast_bfloat16", lambda _: False)
    assert "(1 now, 2 before)" in embed_on_cpu(output_file="quick.parquet", precision="auto")
    assert read_precision("quick.parquet") == ["bfloat16", "float32"]


def test_output_does_not_contain_weights_path(
    run_embed, run_cli, make_image_files, weights, working_directory
):
    make_image_files(4), run_embed(), run_cli("fit", "pca", "out.parquet", "--out", "pca")
    for name in ("out.parquet", "pca"):
        assert str(Path(weights).parent).encode() not in (working_directory / name).read_bytes()
    assert "Saved 4 rows" in run_cli("transform", "pca", "photos", "--out", "features.csv")


FAULT_INJECTION_SCRIPT = """
import os, resource, signal, sys
from fx.cli.main import main
from fx.embedding.journal import Journal

original_add, call_counter = Journal.add_embedding, iter(range(99))

def add_then_fail(self, *arguments, **keywords):
    self.last_commit_time = 0  # Expire the commit interval, so that every row is committed.
    original_add(self, *arguments, **keywords)
    if next(call_counter) == 19 and sys.argv[1] == "kill":
        os.kill(os.getpid(), signal.SIGKILL)

Journal.add_embedding = add_then_fail
if sys.argv[1] == "full":
    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))
sys.exit(main(sys.argv[2:]))
"""


def test_job_resumes_to_identical_output_after_sigkill_or_full_disk(
    run_embed, make_image_files, weights, fork_process, working_directory
):
    make_image_files(40)
    arguments = ("embed", "photos", "--weights", weights, "--layer", "layer1")
    arguments += ("--precision", "float32", "--out")
    killed_process, disk_full_process = (
        fork_process("-c", FAULT_INJECTION_SCRIPT, failure, *arguments, f"{failure}.parquet")
        for failure in ("kill", "full")
    )
    assert killed_process.wait(60) == -signal.SIGKILL
    assert disk_full_process.wait(60) == 1
    assert "Run the same command to continue" in disk_full_process.communicate()[0]
    assert not list(working_directory.glob("*.parquet"))
    run_embed()
    assert "(20 now, 20 before)" in run_embed(output_file="kill.parquet")
    assert " 0 before" not in run_embed(output_file="full.parquet")
    assert len({path.read_bytes() for path in working_directory.glob("*.parquet")}) == 1


@pytest.mark.parametrize("output_name", ["out.parquet", "out.npy"])
def test_downstream_commands_accept_output(
    output_name, run_embed, run_cli, make_image_files, working_directory
):
    make_image_files(12), run_embed("--logdir", "logs", output_file=output_name)
    (
        run_cli("fit", "lda", output_name, "--out", "lda"),
        run_cli("transform", "lda", output_name, "--out", "features.parquet"),
    )
    table = pd.read_parquet("features.parquet")
    assert list(table) == ["path", "label", "lda0"]
    assert table.groupby("label")["lda0"].mean().prod() < 0
    run_cli("transform", "lda", "photos", "--out", "direct.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("direct.parquet"), table, atol=1e-3)
    run_embed("--pooling", "max", output_file="max.parquet")
    assert "other pooling" in run_cli(
        "transform", "lda", "max.parquet", "--out", "x.csv", fails=True
    )
    assert "Test error" in run_cli("train", output_name, "--n-components", 2, "--max-epochs", 1)
    assert (
        (working_directory / "logs/projector/out/metadata.tsv")
        .read_text()
        .startswith("label\tpath\na\ta/000.png")
    )
    assert Image.open("logs/projector/out/sprite.png").size == (256, 256)


def test_saved_embedder_is_restored_with_recorded_precision(weights, make_image_files):
    make_image_files(2)
    fx.ResNet50Embedder(weights, layer="layer2").fit().save("model.safetensors")
    fx.embed_dataset("photos", "out.parquet", model="model.safetensors", precision="float32")
    assert restore_embedder(fx.read("out.parquet").schema, "cpu").precision == "float32"
