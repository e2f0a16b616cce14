"""Out-of-core fitting and multi-process embedding."""

import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import (
    format_duration,
    make_metric_row,
    make_speed_row,
    measure_min_time,
    profile_python,
    run_python,
    time_call,
)
from sklearn.decomposition import IncrementalPCA

import fx

PACKAGES = ["pyarrow", "scikit-learn"]
ROW_COUNT, FEATURE_COUNT = 125_000, 500  # 0.25 GB in float32
EMBED_SCRIPT = """
import sys, time
from pathlib import Path
from fx.cli.embed import main
from fx.runtime.distributed import gather_results, join_process_group, get_rank
with join_process_group():
    start = gather_results(time.time)[0]
    main(sys.argv[1:])
    if get_rank() == 0:
        print("seconds", time.time() - start)
"""


def write_parquet(path, x, labels, repeat_count):
    vectors = pa.FixedSizeListArray.from_arrays(x.ravel(), FEATURE_COUNT)
    table = pa.table({"label": labels, "embedding": vectors})
    with pq.ParquetWriter(path, table.schema, use_dictionary=False) as writer:
        for _ in range(repeat_count):
            writer.write_table(table)


def run_suite(config):
    rng, device, temp_directory = np.random.default_rng(0), config.device, config.temp_directory
    labels = rng.integers(10, size=ROW_COUNT)
    x = rng.standard_normal((ROW_COUNT, FEATURE_COUNT), np.float32) / np.sqrt(
        np.arange(1, FEATURE_COUNT + 1, dtype="f4")
    )
    x += rng.normal(5, 0.1, (10, FEATURE_COUNT)).astype("f4")[labels]
    exact_variances = np.linalg.eigvalsh(np.cov(x.T, dtype="f8", ddof=0))[::-1][:50]
    files = {size_gb: temp_directory / f"{size_gb}.parquet" for size_gb in (1, 10)}
    for size_gb, path in files.items():
        write_parquet(path, x, labels, 4 * size_gb)

    for method, n_components in (("pca", 50), ("lda", 9)):
        options = (
            "--n-components",
            n_components,
            "--device",
            device,
            "--overwrite",
            "--out",
            temp_directory / method,
        )
        small_usage, large_usage = (
            profile_python("-m", "fx", "fit", method, path, *options) for path in files.values()
        )
        measurement = (
            f"{small_usage.memory_gb:.2f} GB at 1 GB, {large_usage.memory_gb:.2f} GB at 10 GB"
        )
        measurement += f" ({format_duration(large_usage.seconds)})"
        yield make_metric_row(
            f"Peak private memory of `fx fit {method}` on Parquet",
            measurement,
            "under 1.5 GB, within 10%",
        )
    error = np.abs(fx.load(temp_directory / "pca").explained_variance_ / exact_variances - 1).max()
    yield make_metric_row("That PCA of 10 GB against a float64 reference", f"{error:.0e}", "1e-4")
    files[10].unlink()

    x_large, model = np.tile(x, (4, 1)), fx.PCA(50, device=device)
    np.save(temp_directory / "1.npy", x_large)
    fit_seconds = measure_min_time(lambda: model.fit(x_large))
    peer_seconds = time_call(
        lambda: IncrementalPCA(50).fit(np.load(temp_directory / "1.npy", mmap_mode="r"))
    )[0]
    readers = {
        "npy": lambda: np.load(temp_directory / "1.npy"),
        "parquet": lambda: sum(len(batch) for batch in pq.ParquetFile(files[1]).iter_batches(8192)),
    }
    for file_format, reader in readers.items():
        path = temp_directory / f"1.{file_format}"
        fx_seconds = measure_min_time(lambda path=path: model.fit(fx.read(path)))
        read_seconds = measure_min_time(reader)
        workload, note = (
            f"PCA-50 of 1 GB of {file_format}",
            f"reading {format_duration(read_seconds)}, in memory {format_duration(fit_seconds)}",
        )
        yield make_speed_row(
            workload,
            fx_seconds,
            "the slower of reading and fitting",
            max(read_seconds, fit_seconds),
            "0.8x",
            note,
        )
        yield make_speed_row(
            workload, fx_seconds, "`IncrementalPCA` on the npy", peer_seconds, "10x"
        )

    if device != "cpu":  # The remaining benchmark compares CPU cores.
        return
    for copy_index in range(3):
        shutil.copytree(
            config.data_directory / "photos",
            temp_directory / "photos" / str(copy_index),
            copy_function=shutil.copyfile,
        )
    (temp_directory / "embed.py").write_text(EMBED_SCRIPT)
    timings = []
    for process_count in (1, 2):
        torchrun_arguments = (
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr",
            "127.0.0.1",
            "--nproc-per-node",
            process_count,
        )
        job_arguments = (
            temp_directory / "embed.py",
            temp_directory / "photos",
            "--device",
            device,
            "--out",
            temp_directory / f"e{process_count}.parquet",
        )
        # Without LOKY_MAX_CPU_COUNT, a single process would use every core.
        thread_limits = {"OMP_NUM_THREADS": "1", "LOKY_MAX_CPU_COUNT": str(process_count)}
        stdout = run_python(*torchrun_arguments, *job_arguments, env=os.environ | thread_limits)[1]
        timings.append(float(stdout.split()[-1]))
    workload = "`fx embed` of 1,200 photos by two single-threaded processes, imports aside"
    yield make_speed_row(workload, timings[1], "one such process", timings[0], "1.8x")
