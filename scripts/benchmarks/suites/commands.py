"""End-to-end process time of each command, against its baseline script."""

import shutil

from common import ROOT, format_comparison, format_duration, make_metric_row, run_python
from inputs import (
    get_resnet_weights,
    make_correlated_frame,
    make_documents,
    make_labels,
    make_mixed_table,
)
from sklearn.datasets import load_iris

PACKAGES = [
    "scikit-learn",
    "pandas",
    "feature-engine",
    "openTSNE",
    "umap-learn",
    "cleanlab",
    "timm",
]
PEER_SCRIPT = ROOT / "scripts" / "benchmarks" / "peers" / "commands.py"


def time_process(*arguments):
    """Return the minimum time of two runs, which excludes cached compilation."""
    return min(run_python(*arguments)[0] for _ in range(2))


def write_inputs(config, size_label):
    """Write the input files, and return a (path, description) pair for each input kind."""
    directory = config.temp_directory / size_label
    (directory / "photos").mkdir(parents=True)
    is_small = size_label == "Small"
    numeric_table = (
        load_iris(as_frame=True).data if is_small else make_correlated_frame(1_000_000, 40).round(5)
    )
    points = numeric_table if is_small else numeric_table[:10_000]
    mixed_table, labels = make_mixed_table(500 if is_small else 50_000, 30)
    files = {}
    for input_kind, table in (
        ("numbers", numeric_table.assign(label=make_labels(numeric_table))),
        ("fewer numbers", (subset := numeric_table[:100_000]).assign(label=make_labels(subset))),
        ("points", points.assign(label=make_labels(points))),
        ("sheet", mixed_table.assign(label=labels)),
    ):
        table.to_csv(directory / f"{input_kind}.csv", index=False)
        files[input_kind] = directory / f"{input_kind}.csv", f"{len(table):,}×{table.shape[1]}"
    texts = make_documents(500 if is_small else 100_000)
    (directory / "texts.txt").write_text("\n".join(texts))
    image_paths = sorted((config.data_directory / "photos").glob("*/*"))[:: 100 if is_small else 2]
    for image_path in image_paths:
        shutil.copyfile(image_path, directory / "photos" / image_path.name)
    return files | {
        "texts": (directory / "texts.txt", f"{len(texts):,} texts"),
        "photos": (directory / "photos", f"{len(image_paths)} photos"),
        "digits": ("digits", "the digits") if is_small else None,
    }


def run_suite(config):
    yield make_metric_row(
        "`fx --help`", format_duration(time_process("-m", "fx", "--help")), "0.5 s or less"
    )
    import_seconds = time_process("-c", "import torch, sklearn.decomposition")
    yield make_metric_row(
        "Importing torch and scikit-learn, which each command needs",
        format_duration(import_seconds),
    )

    temp_directory, (weights, _) = config.temp_directory, get_resnet_weights(config.temp_directory)
    files = {size_label: write_inputs(config, size_label) for size_label in ("Small", "Large")}
    options = ("--device", config.device, "--overwrite", "--out")
    for size_label in files:
        input_path, model_directory = files[size_label]["numbers"][0], temp_directory / size_label
        run_python(
            "-m",
            "fx",
            "fit",
            "pca",
            input_path,
            "--n-components",
            3,
            *options,
            model_directory / "model",
        )
        run_python(PEER_SCRIPT, "pca", input_path, model_directory / "transform")
        run_python(PEER_SCRIPT, "incremental", input_path, model_directory / "update")
    export_arguments = (
        "export",
        temp_directory / "Small" / "model",
        "--overwrite",
        "--out",
        temp_directory / "a.onnx",
    )
    yield make_metric_row(
        "`fx export` of a table's PCA", format_duration(time_process("-m", "fx", *export_arguments))
    )

    for template, input_kind, output_name in (
        ("fit pca DATA --n-components 3", "numbers", "model"),
        ("fit lda DATA", "numbers", "model"),
        ("fit gain DATA --n-features 3", "fewer numbers", "model"),
        ("fit lsa DATA", "texts", "model"),
        ("transform MODEL DATA", "numbers", "out.csv"),
        ("update MODEL --data DATA", "numbers", "model"),
        ("tsne DATA", "points", "map.png"),
        ("umap DATA", "points", "map.png"),
        ("similar DATA QUERY", "fewer numbers", "out.csv"),
        ("inspect DATA", "points", "findings"),
        ("select DATA --n-features 10", "sheet", "chosen"),
        ("compare DATA --widths 2,8", "sheet", "page.html"),
        ("train DATA --n-components 8", "digits", "run"),
        ("embed DATA --weights WEIGHTS", "photos", "out.parquet"),
    ):
        command = template.partition(" DATA")[0].partition(" MODEL")[0]
        if config.name_filter not in command:
            continue
        job_name, row = command.split()[-1], {"Command": f"`fx {command}`"}
        for size_label in files:
            row |= {f"{size_label} input": "", size_label: ""}
            if files[size_label][input_kind]:
                input_path, row[f"{size_label} input"] = files[size_label][input_kind]
                substitutions = {
                    "DATA": input_path,
                    "MODEL": temp_directory / size_label / "model",
                    "WEIGHTS": weights,
                }
                substitutions["QUERY"] = "row 12"
                fx_arguments = [substitutions.get(token, token) for token in template.split()]
                peer_arguments = [temp_directory / size_label / job_name] * (
                    "MODEL" in template
                ) + [weights] * (job_name == "embed")
                row[size_label] = format_comparison(
                    time_process("-m", "fx", *fx_arguments, *options, temp_directory / output_name),
                    time_process(
                        PEER_SCRIPT, job_name, input_path, temp_directory / "peer", *peer_arguments
                    ),
                )
        yield row
