"""fx update"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from fx.cli.common import print_info, run_command
from fx.cli.fit import format_summary
from fx.core.parameters import Count, OpenUnitInterval
from fx.exceptions import FxError
from fx.io.options import ReadOptions
from fx.io.outputs import Inputs, OutputTransaction, make_model_output
from fx.model import load_model
from fx.runtime.distributed import run_on_rank_zero


def main(arguments: Sequence[str]) -> None:
    run_command("update", arguments, run_update)


def run_update(
    models: Sequence[Path],
    *,
    out: Path,
    data: str | None = None,
    sample_weight: str | None = None,
    n_components: Count | OpenUnitInterval | Literal["mle", "parallel"] | None = None,
    device: str = "auto",
    overwrite: bool = False,
    read_options: ReadOptions,
) -> None:
    """Merge models, add rows or change the feature count, using the models' stored moments.

    Args:
        models: Files from fx fit pca, lda, sepcor, merge or vif, all of the same type.
        out: The new model file.
        data: Additional training rows.
        sample_weight: Their column of weights; by default the one that the model was fitted with.
        n_components: Another number of components or of features to select.
        device: The device: auto, cpu or cuda.
        overwrite: Replace the new model file, which may be one of the inputs.
    """
    transaction = OutputTransaction([make_model_output(out)], Inputs(data), overwrite)
    first_model, *other_models = (load_model(path, device) for path in models)
    model = first_model.merged_with(*other_models)
    if data is not None:
        target = model.schema_.target.name if model[-1].needs_labels else None
        weight_column = sample_weight or model.schema_.target.weight_column
        target = read_options.target or target
        read_options = replace(read_options, target=target, sample_weight=weight_column)
        dataset = model.require_all_columns().load_input(data, read_options)
        dataset.log_schema()
        model = model.with_rows(dataset.train.get_local_shard())
        dataset.log_summary()
    if n_components is not None:
        parameter = "n_features" if "n_features" in model[-1].get_params() else "n_components"
        if parameter not in model[-1].get_params():
            raise FxError(f"a {type(model[-1]).__name__} has no width to change: fit it again")
        model = model.refit(**{parameter: n_components})
    with transaction.stage_writes():
        run_on_rank_zero(lambda: model.save(out))
    print_info(f"{format_summary(model[-1])}\nSaved {out}")
