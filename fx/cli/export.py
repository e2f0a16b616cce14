"""fx export"""

from collections.abc import Sequence
from pathlib import Path

from fx.cli.common import print_info
from fx.cli.options import parse_arguments
from fx.formatting import format_list
from fx.io.outputs import Inputs, OutputTransaction, make_outputs
from fx.onnx_export import export


def main(arguments: Sequence[str]) -> None:
    run_export(**parse_arguments("export", arguments, run_export))


def run_export(model: Path, *, out: Path, embedder: bool = True, overwrite: bool = False) -> None:
    """Write a model as an ONNX file, after checking that its output matches fx.

    For texts, the tokenizer is written beside it, and for CLIP and SigLIP also the text tower.

    Args:
        model: A file from fx fit, fx select or fx train, or from save in Python; or an output of
            fx embed, for its embedder.
        out: The .onnx file.
        embedder: If the model was fitted on embeddings, prepend their embedder.
        overwrite: Replace the files.
    """
    transaction = OutputTransaction(make_outputs(out, (".onnx",)), Inputs(None, model), overwrite)
    with transaction.stage_writes():
        report = export(model, out, embedder=embedder, overwrite=overwrite)
    column_suffix = f", the columns {format_list(report.columns)}" if report.columns else ""
    if report.categories:
        column_suffix += f", the categories {format_list(report.categories)}"
    parity_note = f"differs from fx by {report.difference:.0e} of the largest value"
    parity_note = parity_note if report.difference else "equals fx"
    print_info(f"Input: {report.input}{column_suffix}")
    print_info(f"Output: {' and '.join(report.outputs)}. It {parity_note}\nSaved {out}")
    for path, description in report.sidecars.items():
        print_info(f"Saved {path}: {description}")
