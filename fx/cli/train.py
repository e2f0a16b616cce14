"""fx train"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

import fx
from fx.autoencoders.settings import CodeSize
from fx.cli.common import READ_OPTIONS
from fx.cli.options import Option, get_options, parse_arguments, pop_options, read_config
from fx.core.parameters import OpenUnitInterval
from fx.core.serialization import read_step_classes
from fx.exceptions import FxError
from fx.formatting import format_list, format_suggestion
from fx.io.options import ReadOptions
from fx.runs.directory import CONFIG_FILE, MODEL_FILE, find_latest_log_dir
from fx.runs.job import CODE_OPTIONS, MODEL_CLASSES, TrainingJob
from fx.runs.sweep import SWEEP_CONFIG, run_sweep
from fx.typing import JsonDict


def _split_commas(value: object) -> object:
    """Split one comma-separated token, so that DATA may still follow the option."""
    return value if isinstance(value, list) else str(value).split(",")


CodeSizes = Annotated[list[CodeSize], BeforeValidator(_split_commas), Field(min_length=1)]

_EXCLUDED_PARAMETERS = ["log_dir", "warm_start", "n_components", *CODE_OPTIONS]


def main(arguments: Sequence[str]) -> None:
    options = {name: get_options(cls, _EXCLUDED_PARAMETERS) for name, cls in MODEL_CLASSES.items()}
    dense, conv = options["dense"], options["conv"]
    groups = {"model": dense, "conv": conv, "reading": READ_OPTIONS}
    kwargs = parse_arguments("train", arguments, run_train, **groups)
    if kwargs.get("resume") and "out" not in kwargs:
        raise FxError("--resume needs --out, the directory of the run to continue")
    schema = conv | dense | READ_OPTIONS
    schema |= get_options(run_train, ["config", "allow_code", "read_options", "parameters"])
    if "config" in kwargs:
        kwargs = _merge_config(_find_config(kwargs["config"]), schema, kwargs)
    elif kwargs.get("resume"):
        paths = (kwargs["out"] / SWEEP_CONFIG, find_latest_log_dir(kwargs["out"]) / CONFIG_FILE)
        kwargs = next((_merge_config(p, schema, kwargs) for p in paths if p.exists()), kwargs)
    if kwargs.get("init") is not None:
        kwargs["init"] = kwargs["init"] / MODEL_FILE if kwargs["init"].is_dir() else kwargs["init"]
    model_type = kwargs["model"] = kwargs.get("model") or _infer_model_type(kwargs)
    parameters = pop_options(kwargs, options[model_type])
    code_options = () if model_type == "own" else CODE_OPTIONS
    if names := [name for name in (*conv, *dense, *code_options) if kwargs.get(name) is not None]:
        raise FxError(f"{schema[min(names)].flag} does not apply to --model {model_type}")
    pop_options(kwargs, conv | dense)
    read_options = ReadOptions(**pop_options(kwargs, READ_OPTIONS))
    run_train(**kwargs, read_options=read_options, parameters=parameters)


def _merge_config(file: Path, options: dict[str, Option], args: JsonDict) -> JsonDict:
    """Merge `file` with `args`, which take precedence. Code named in `file` needs --allow-code."""
    config = read_config(file, options)
    references = [f"{n}: {config[n]}" for n in CODE_OPTIONS if config.get(n) and n not in args]
    if references and not args.get("allow_code"):
        raise FxError(
            f"{file} names Python code ({', '.join(references)}): if you trust it, add --allow-code"
        )
    return config | args


def _find_config(config: Path) -> Path:
    """Return `config` if it is a file, or else the bundled config with that name."""
    if config.is_file():
        return config
    package = Path(fx.__file__).parent
    # A wheel has the top-level directory inside the package.
    directory = next(filter(Path.is_dir, (package / "configs", package.parent / "configs")))
    presets = {path.stem: path for path in sorted(directory.glob("*.yaml"))}
    if str(config) in presets:
        return presets[str(config)]
    hint = format_suggestion(config.stem, presets) or f"; the recipes are {format_list([*presets])}"
    if config.stem in presets:
        hint = f"; for the bundled recipe, use --config {config.stem}"
    raise FileNotFoundError(f"there is no file {config}{hint}")


def _infer_model_type(options: JsonDict) -> str:
    if options.get("encoder") or options.get("decoder"):
        return "own"
    classes = read_step_classes(options["init"]) if options.get("init") else []
    return next((name for name, cls in MODEL_CLASSES.items() if cls.__name__ in classes), "dense")


def run_train(
    data: str | None = None,
    *,
    model: Literal["dense", "conv", "own"] | None = None,
    n_components: CodeSizes | None = None,
    config: Path | None = None,
    init: Path | None = None,
    clean: str | None = None,
    encoder: str | None = None,
    decoder: str | None = None,
    loss: str | None = None,
    allow_code: bool = False,
    out: Path | None = None,
    test_fraction: OpenUnitInterval = 0.2,
    overwrite: bool = False,
    read_options: ReadOptions,
    parameters: JsonDict,
) -> None:
    """Train an autoencoder, and compare it with PCA on held-out rows.

    Args:
        data: digits, mnist, fashion-mnist, a directory of IDX files or images, a table or an array.
        model: dense, which is the default, or conv.
        n_components: The code size; by default 32, or half the column count for up to 32 columns.
            Several, such as 2,8,32, train one model each and compare them.
        config: A YAML file of these options, or a recipe: mnist_dense, mnist_conv, mnist_2d,
            mnist_features or mnist_vae. Command-line options take precedence.
        init: A trained model, or its run directory, to start from.
        clean: The rows to reconstruct, in the same order, if those of the data are noisy.
        encoder: Your own encoder, as FILE.py:NAME or MODULE:NAME: a module, or a class or function
            that returns one, optionally taking n_components.
        decoder: Your own decoder, in the same form.
        loss: Your own loss for those, such as torch.nn.functional:l1_loss.
        allow_code: Run the encoder, decoder and loss that --config or a resumed run names.
        out: The run directory; by default a new one in runs/.
        test_fraction: The fraction of the rows to test on, if the data has no test split.
        overwrite: Replace the run in that directory, once the new one is complete.
    """
    if data is None:
        raise FxError("name the data to train on, for example: fx train digits")
    if model == "own" and not (encoder and decoder):
        raise FxError("give both --encoder and --decoder")
    specs = {"encoder": encoder, "decoder": decoder, "loss": loss}
    references = {name: spec for name, spec in specs.items() if spec is not None}
    job_args = (parameters, read_options, test_fraction, init, clean, references)
    job = TrainingJob(data, model or "dense", *job_args)
    if len(code_sizes := sorted(set(n_components or ()))) > 1:
        run_sweep(job, code_sizes, out, overwrite)
    else:
        job.run_training(min(code_sizes, default=None), out, overwrite)
