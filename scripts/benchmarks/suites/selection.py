"""Speed of the feature selectors and of reading a large CSV file."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
from common import (
    format_duration,
    make_metric_row,
    make_speed_row,
    measure_min_time,
    profile_python,
    time_call,
)
from inputs import make_correlated_frame
from sklearn.feature_selection import mutual_info_classif

import fx

PACKAGES = ["scikit-learn", "statsmodels", "feature-engine", "pandas", "pyarrow"]
CSV_FIT_SCRIPT = """
import sys, time, {imports}
start = time.perf_counter()
if len(sys.argv) > 1:
    {fit}
print(time.perf_counter() - start)
"""


def run_suite(config):
    from feature_engine.selection import DropCorrelatedFeatures
    from statsmodels.stats.outliers_influence import variance_inflation_factor

    device = config.device
    images, labels = config.load_mnist("all")
    pixels = images.reshape(len(images), -1)
    fx_seconds = measure_min_time(
        lambda: fx.information_gain(pixels, labels, discrete_features=True, device=device)
    )
    peer_seconds = time_call(lambda: mutual_info_classif(pixels, labels, discrete_features=True))[0]
    yield make_speed_row(
        "Information gain, 70,000×784", fx_seconds, "`mutual_info_classif`", peer_seconds, "20x"
    )

    x = make_correlated_frame(10_000, 100).to_numpy()
    design_matrix = np.c_[x, np.ones(len(x))]
    peer_seconds = time_call(
        lambda: [variance_inflation_factor(design_matrix, index) for index in range(100)]
    )[0]
    yield make_speed_row(
        "VIFs, 10,000×100",
        measure_min_time(lambda: fx.vif(x, device=device)),
        "statsmodels",
        peer_seconds,
        "500x",
    )

    frame = make_correlated_frame(20_000, 1000)
    fx_seconds = measure_min_time(lambda: fx.CorrelationMerger(device=device).fit(frame))
    peer_seconds = time_call(lambda: DropCorrelatedFeatures(threshold=0.9).fit(frame))[0]
    yield make_speed_row(
        "Correlation pruning, 20,000×1,000", fx_seconds, "feature-engine", peer_seconds, "20x"
    )

    x = make_correlated_frame(10_000, 5000).to_numpy()
    baseline_seconds = measure_min_time(lambda: np.linalg.inv(np.corrcoef(x, rowvar=False)))
    for name, model in (
        ("Merging", fx.CorrelationMerger(1000, max_correlation=0, merge="weighted", device=device)),
        ("Stepwise VIF", fx.VIFSelector(device=device)),
    ):
        seconds = time_call(lambda: model.fit(x))[0]  # noqa: B023
        ratio = seconds / baseline_seconds
        yield make_metric_row(
            f"{name}, 10,000×5,000, down to {len(model.get_feature_names_out()):,} columns",
            f"{format_duration(seconds)}: {ratio:.1f}x one correlation matrix and its inverse",
            "5x or less",
        )

    path = config.temp_directory / "table.csv"
    chunk = pa.Table.from_pandas(make_correlated_frame(50_000, 100).round(6))
    with pa.csv.CSVWriter(path, chunk.schema) as writer:
        while path.stat().st_size < 1e9:
            writer.write_table(chunk)
    peer_code = "sklearn.decomposition.PCA(10).fit(pandas.read_csv(sys.argv[1]))"
    fx_code = f"fx.PCA(10, device={device!r}).fit(fx.read(sys.argv[1]))"
    measurements = []
    for imports, code in (
        ("fx.io.datasets, fx.linear.pca", fx_code),
        ("pandas, sklearn.decomposition", peer_code),
    ):
        script = CSV_FIT_SCRIPT.format(imports=imports, fit=code)
        best_usage = min(
            (profile_python("-c", script, path) for _ in range(3)), key=lambda usage: usage.seconds
        )
        measurements.append(
            (
                float(best_usage.stdout),
                best_usage.memory_gb - profile_python("-c", script).memory_gb,
                best_usage,
            )
        )
    (fx_seconds, fx_memory, fx_usage), (peer_seconds, peer_memory, peer_usage) = measurements
    peer_name, format_memory = (
        "pandas and scikit-learn",
        "private memory {:.2f} GB against {:.2f} GB".format,
    )
    workload, target = "A CSV of 1 GB into PCA", "2x, in a quarter of the memory"
    yield make_speed_row(
        f"{workload}, imports aside",
        fx_seconds,
        peer_name,
        peer_seconds,
        target,
        format_memory(fx_memory, peer_memory),
    )
    note = format_memory(fx_usage.memory_gb, peer_usage.memory_gb)
    yield make_speed_row(
        f"{workload}, whole process", fx_usage.seconds, peer_name, peer_usage.seconds, "", note
    )
