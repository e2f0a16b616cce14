"""Training with several code sizes: one run for each, and a summary table and plot."""

import logging
from contextlib import ExitStack
from pathlib import Path

from fx.exceptions import FxError
from fx.formatting import format_tensorboard_hint
from fx.io.manifest import make_recorded_outputs, record_files
from fx.io.outputs import OutputTransaction
from fx.reports.training import build_results_table, format_run_name
from fx.runs.directory import CONFIG_FILE, create_run_dir, invalidate_run
from fx.runs.job import TrainingJob
from fx.runtime.distributed import run_on_rank_zero
from fx.runtime.files import atomic_transaction, write_text

logger = logging.getLogger("fx")

SWEEP_CONFIG, TABLE_FILE, PLOT_FILE = "sweep.yaml", "sweep.csv", "sweep.png"


def run_sweep(job: TrainingJob, code_sizes: list[int], out: Path | None, overwrite: bool) -> None:
    """Run `job` for each of the `code_sizes`, which are distinct and ascending."""
    from fx.viz import plot, style

    if job.init is not None:
        raise FxError("--init keeps the model's width, so it cannot start a sweep")
    if job.parameters.get("devices", 1) > 1:
        raise FxError("start a sweep on several devices with torchrun, not with --devices")
    with ExitStack() as stack:
        job.inputs.check_log_directory(out or Path("runs", job.name), ["events"], "--out")
        directory = run_on_rank_zero(lambda: create_run_dir(out, f"{job.name}-sweep", stack))
        if (directory / CONFIG_FILE).exists():
            raise FileExistsError(f"{directory} holds a run of one width: name another --out")
        outputs = make_recorded_outputs(directory, (SWEEP_CONFIG, TABLE_FILE, PLOT_FILE))
        OutputTransaction(outputs, job.inputs, overwrite or job.parameters.get("resume", False))
        config = job.format_config({"n_components": code_sizes})
        run_dirs = {code_size: directory / format_run_name(code_size) for code_size in code_sizes}

        @atomic_transaction()
        def start_sweep() -> None:
            for run_dir in run_dirs.values() if overwrite else ():
                invalidate_run(run_dir)
            write_text(directory / SWEEP_CONFIG, f"# The options of a sweep by fx train.\n{config}")
            record_files(directory, [SWEEP_CONFIG])

        def save_results() -> None:
            write_text(directory / TABLE_FILE, table.to_csv(index=False))
            style.save_figure(plot.sweep(table), directory / PLOT_FILE)
            record_files(directory, [TABLE_FILE, PLOT_FILE])

        run_on_rank_zero(start_sweep)
        evaluations = [
            job.run_training(code_size, path, overwrite) for code_size, path in run_dirs.items()
        ]
        table = build_results_table(evaluations)
        with OutputTransaction(outputs, job.inputs, overwrite=True).stage_writes():
            run_on_rank_zero(save_results)
    summary = table.drop(columns="measure", errors="ignore")
    logger.info("\n" + summary.to_string(index=False, float_format="{:.4g}".format))
    logger.info(f"Saved {directory / TABLE_FILE} and {directory / PLOT_FILE}")
    logger.info(format_tensorboard_hint(directory))
