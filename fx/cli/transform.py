"""fx transform"""

from collections.abc import Sequence
from pathlib import Path

from fx.cli.common import print_info, run_command
from fx.feature_writer import write_features
from fx.formatting import pluralize
from fx.io.datasets import Split
from fx.io.discovery import Location
from fx.io.options import ReadOptions
from fx.io.outputs import Inputs, OutputTransaction, make_outputs
from fx.io.writers import SUFFIXES
from fx.model import load_model
from fx.runs.user_code import load_modules


def main(arguments: Sequence[str]) -> None:
    run_command("transform", arguments, run_transform)


def run_transform(
    model: Path,
    data: str,
    *,
    out: Path,
    split: Split = "all",
    encode: bool = False,
    error: bool = False,
    encoder: str | None = None,
    decoder: str | None = None,
    device: str = "auto",
    overwrite: bool = False,
    read_options: ReadOptions,
) -> None:
    """Apply a saved model to data. Identifiers and labels pass through, and rows keep their order.

    Args:
        model: A file from fx fit, fx train, fx select or model.save.
        data: A dataset name, a table, an array, a directory or a glob.
        out: A .parquet, .csv, .tsv or .npy file.
        split: train, test or all, for data with predefined splits.
        encode: Write selected categorical columns as indicators, not strings, as for .npy.
        error: Add each row's reconstruction_error, a PCA's t2 and anomaly_score, and for a table
            the odd_columns that cause them.
        encoder: For an autoencoder of your own modules, its encoder, as fx train was given it.
        decoder: Its decoder, in the same form.
        device: The device: auto, cpu or cuda.
        overwrite: Replace the output.
    """
    location = Location(data)
    transaction = OutputTransaction(make_outputs(out, SUFFIXES), Inputs(location, model), overwrite)
    references = {"encoder": encoder, "decoder": decoder}
    pipeline = load_model(model, device, **load_modules(references, model))
    dataset = pipeline.load_input(location, read_options)
    dataset.log_schema()
    with transaction.stage_writes():
        source = dataset.get_split(split)
        row_count = write_features(
            pipeline,
            source,
            out,
            encode=encode,
            with_errors=error,
            column_types=dataset.column_types,
        )
    dataset.log_summary()
    print_info(f"Saved {pluralize(row_count, 'row')} in {out}")
