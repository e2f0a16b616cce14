"""A run's metadata, and its row in TensorBoard's HParams tab."""

from dataclasses import dataclass
from pathlib import Path

from fx.autoencoders.settings import DEFAULTS
from fx.typing import JsonDict

_LOSS_TERMS = ("variational", "sparsity", "contrastive", "noise", "masking", "augment")
_PARAMETER_NAMES = (
    *(*_LOSS_TERMS, "kl_weight", "temperature", "optimizer", "learning_rate", "weight_decay"),
    *("batch_size", "precision", "random_state"),
)
_METRIC_NAMES = ("validation", "validation_pca", "test", "test_pca")


@dataclass(frozen=True)
class RunDescription:
    """Run metadata. `shape` is a row's image shape, if any, and `data_range` the white level."""

    hparams: JsonDict
    data_name: str
    shape: tuple[int, ...]
    columns: list[str]
    data_range: float | None
    pca_error: float

    def log_hparams(self, log_dir: Path, last_epoch: int, best_epoch: int, **errors: float) -> None:
        """Log the hyperparameters and the final `errors`, replacing those logged earlier.

        TensorBoard takes its columns from one run, so all runs declare the same ones. It shows the
        first five in sort order, so the most informative names are capitalized.
        """
        from torch.utils.tensorboard.summary import hparams

        from fx.viz.events import replace_events

        params = DEFAULTS | self.hparams
        hparam_values = {
            "Data": self.data_name,
            "Model": "dense" if "hidden" in params else "conv" if "channels" in params else "own",
            "Components": params["n_components"],
            "Terms": ", ".join(name for name in _LOSS_TERMS if params[name]) or "none",
            "Layers": "-".join(map(str, params.get("hidden") or params.get("channels") or ())),
            "epochs_run": last_epoch,
            "epoch_kept": best_epoch,
        }
        hparam_values |= {name: params[name] for name in _PARAMETER_NAMES}
        with replace_events(log_dir, "train") as writer:
            for summary in hparams(hparam_values, {f"final/{name}": 0 for name in _METRIC_NAMES}):
                writer.add_summary(summary)
            for name, error in (errors | {"validation_pca": self.pca_error}).items():
                writer.add_scalar(f"final/{name}", error)
