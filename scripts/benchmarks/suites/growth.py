"""Time and peak memory of each command at a base input size and at ten times that size."""

import shutil

import numpy as np
import soundfile
from common import format_duration, profile_python
from inputs import make_correlated_frame, make_documents, make_labels, make_mixed_table, write_jpegs
from sklearn.datasets import dump_svmlight_file

PACKAGES = ["pyarrow", "numba"]
JOBS = (  # command, input name, base row count, output name
    ("fit pca --n-components 3", "table.csv", 200_000, "model"),
    ("fit pca --n-components 3", "table.jsonl", 50_000, "model"),
    ("fit pca --n-components 3", "table.arff", 20_000, "model"),
    ("fit pca --n-components 3", "table.libsvm", 50_000, "model"),
    ("fit lsa", "texts.txt", 30_000, "model"),
    ("select --n-features 10", "sheet.csv", 30_000, "chosen"),
    ("train --n-components 8 --max-epochs 2", "table.csv", 30_000, "run"),
    ("umap", "table.csv", 20_000, "map.html"),
    ("inspect", "table.csv", 20_000, "findings"),
    ("embed", "texts.txt", 300, "out.parquet"),
    ("embed", "sounds", 2000, "out.parquet"),
    ("fit sift", "photos", 100, "model"),
)


def write_input(path, row_count):
    if not path.suffix:
        path.mkdir()
        noise = np.random.default_rng(0).normal(size=row_count + 16_000) / 5
        if path.name == "photos":
            return write_jpegs(path, row_count)
        for index in range(row_count):
            soundfile.write(path / f"{index}.wav", noise[index : index + 16_000], 16_000)
    elif path.suffix == ".txt":
        path.write_text("\n".join(make_documents(row_count)))
    elif path.stem == "sheet":
        mixed_table, labels = make_mixed_table(row_count, 30)
        mixed_table.assign(label=labels).to_csv(path, index=False)
    else:
        x = make_correlated_frame(row_count, 20).round(4)
        table = x.assign(label=make_labels(x))
        if path.suffix == ".libsvm":
            dump_svmlight_file(x, table.label, str(path))
        elif path.suffix == ".jsonl":
            table.to_json(path, orient="records", lines=True)
        elif path.suffix == ".arff":
            header = "".join(f"@attribute {name} numeric\n" for name in table)
            path.write_text(
                f"@relation a\n{header}@data\n{table.to_csv(header=False, index=False)}"
            )
        else:
            table.to_csv(path, index=False)


def run_suite(config):
    for command_line, input_name, base_row_count, output_name in JOBS:
        if config.name_filter not in f"{command_line} {input_name}":
            continue
        command = command_line.partition(" --")[0]
        row = {"Command": f"`fx {command}`", "Input": input_name, "Rows": f"{base_row_count:,}"}
        for heading, row_count in (
            ("At that size", base_row_count),
            ("At ten times", 10 * base_row_count),
        ):
            (directory := config.temp_directory / "job").mkdir()
            write_input(directory / input_name, row_count)
            arguments = (
                directory / input_name,
                "--device",
                config.device,
                "--out",
                directory / output_name,
            )
            usage = profile_python("-m", "fx", *command_line.split(), *arguments)
            row[heading] = f"{format_duration(usage.seconds)}, {usage.memory_gb:.2f} GB"
            shutil.rmtree(directory)
        yield row
