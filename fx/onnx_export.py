"""Export of a model to ONNX, which runs without torch or fx."""

import copy
import json
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.pipeline import Pipeline
from torch import Tensor, nn

import fx
from fx.core.extractor import Extractor
from fx.core.schema import Schema, require_same_settings
from fx.embedding.onnx_inputs import INPUTS_BY_MODALITY, Example, ItemInputs, TokenInputs
from fx.embedding.output import read_output, read_output_metadata
from fx.embedding.registry import get_recorded_class, load_input_embedders, restore_embedder
from fx.exceptions import FxError
from fx.formatting import format_label, format_list
from fx.io.datasets import load_dataset
from fx.io.metadata import get_provenance
from fx.io.options import ReadOptions
from fx.io.outputs import Inputs, Output, check_outputs
from fx.model import Model, load_model
from fx.preprocessing.onnx_inputs import TRACED_INPUT, TableInputs
from fx.runtime.devices import use_cpu_by_default
from fx.runtime.files import PathLike, atomic_transaction, write_bytes, write_text
from fx.runtime.optional_dependencies import import_optional
from fx.runtime.suppression import suppress_logs, suppress_warnings
from fx.typing import DataLike, JsonDict

TOLERANCE = 1e-4
"""Maximum difference between ONNX and fx outputs, relative to the largest absolute output."""

_MAX_BYTES = 2_000_000_000  # size limit of a protocol buffer
_EXPORT_LOGGERS = ("torch.onnx", "onnxscript", "onnx_ir")


@dataclass(frozen=True)
class ExportInfo:
    """The inputs and outputs of an ONNX file, and its relative difference from fx on test data.

    `sidecars` describes each file that was written beside it.
    """

    input: str
    outputs: list[str]
    columns: list[str] | None
    difference: float
    categories: list[str] | None = None
    sidecars: dict[Path, str] = field(default_factory=dict)


def export(
    model: Pipeline | Extractor | PathLike,
    path: PathLike,
    *,
    embedder: bool = True,
    overwrite: bool = True,
) -> ExportInfo:
    """Write a fitted extractor, `Model`, `Pipeline` or model file as ONNX, for any batch size.

    Requires the `onnx` extra. `path` is written only if ONNX Runtime reproduces fx's outputs. If
    `embedder` is true, a model fitted on embeddings has its embedder prepended. An output of
    `fx embed` stands for its embedder. For texts, NAME.tokenizer.json is written beside NAME.onnx,
    and an `ImageTextEmbedder` alone also gets its text tower as NAME.text.onnx.
    """
    with _import_onnx_runtime() as runtime, use_cpu_by_default(), torch.no_grad():
        for package in ("onnx", "onnxscript"):
            import_optional(package, "onnx")
        model = _load_model_file(Path(model)) if isinstance(model, str | os.PathLike) else model
        graph, *text_towers = _create_graphs(_copy_exportable_steps(model, embedder))
        tokenizer = [graph, *text_towers][-1].tokenizer
        path = Path(path)
        text_path, tokenizer_path = map(path.with_suffix, (".text.onnx", ".tokenizer.json"))
        outputs = [Output(path), *[Output(text_path, _is_fx_onnx)] * len(text_towers)]
        outputs += [Output(tokenizer_path, lambda _: _is_fx_onnx(path))] * (tokenizer is not None)
        check_outputs(outputs, Inputs(None), overwrite=overwrite)
        with atomic_transaction():
            info = _write_graph(graph, path, runtime)
            for text_tower in text_towers:
                text_info = _write_graph(text_tower, text_path, runtime)
                info.sidecars[text_path] = f"the text tower, with input {text_info.input}"
                info = replace(info, difference=max(info.difference, text_info.difference))
            if tokenizer is not None:
                write_text(tokenizer_path, tokenizer.to_str())
                info.sidecars[tokenizer_path] = "the tokenizer"
    return info


def _load_model_file(path: Path) -> Extractor | Model:
    metadata = read_output_metadata(path) if path.suffix.lower() in (".parquet", ".npy") else {}
    if "batch_format" in metadata or (path.is_dir() and any(path.glob("*.parquet"))):
        provenance = load_dataset(path, ReadOptions()).schema.provenance
    else:
        provenance = get_provenance(read_output(path)[0] if metadata else {})
    if not provenance.embedder:
        return load_model(path, "cpu")
    schema = Schema(provenance=provenance)
    embedder = restore_embedder(schema, "cpu")
    require_same_settings(embedder.settings_, schema, "new items")
    return embedder


def _is_fx_onnx(path: Path) -> bool:
    """Return whether `path` starts with the serialized producer name that `export` sets."""
    with suppress(OSError), path.open("rb") as file:
        return b"\x12\x02fx" in file.read(8)
    return False


def _write_graph(graph: "_ExportGraph", path: Path, runtime: ModuleType) -> ExportInfo:
    """Write `graph` to `path` if ONNX Runtime reproduces fx's outputs, or else raise FxError."""
    trace_input, *test_inputs = graph.make_example_batches()
    onnx_bytes = _serialize_graph(graph, graph.to_tensors(trace_input))
    session = runtime.InferenceSession(onnx_bytes, providers=["CPUExecutionProvider"])
    outputs = [session.run(None, graph.make_feed(x)) for x in test_inputs]
    difference = max(map(graph.measure_difference, outputs, test_inputs))
    if not difference <= TOLERANCE:
        raise FxError(
            f"the ONNX file differs from fx by {difference:.1e} of the largest value, so {path} "
            "was not written. A custom module may branch on its input's values or size"
        )
    write_bytes(path, onnx_bytes)
    feed = graph.make_feed(trace_input)
    dtypes = {name: "strings" if x.dtype == object else x.dtype.name for name, x in feed.items()}
    input_spec = "; ".join(
        f"{node.name}, {dtypes[node.name]} of shape ({', '.join(map(str, node.shape))})"
        for node in session.get_inputs()
    )
    input_spec += graph.note
    return ExportInfo(input_spec, graph.output_names, graph.columns, difference, graph.categories)


def _copy_exportable_steps(model: Extractor | Pipeline, with_embedder: bool) -> list[Any]:
    """Return CPU copies of the steps, or raise FxError if one cannot be exported."""
    steps = [step for _, step in model.steps] if hasattr(model, "steps") else [model]
    for step in steps:
        name = type(step).__name__
        if not isinstance(step, Extractor):
            raise FxError(f"{name} cannot be exported: it is not an fx step")
        if reason := step.get_export_error():
            raise FxError(f"{name} cannot be exported: {reason}. Serve it with fx.load")
    schema = steps[0].schema_
    if with_embedder and schema.provenance.embedder and not schema.modality:
        if (embedder_type := get_recorded_class(schema)).not_exportable:
            raise FxError(
                f"{embedder_type.__name__}, the embedder of this model, cannot be exported: "
                "export the rest with --no-embedder, or embedder=False"
            )
        steps = [*load_input_embedders(steps[0], "cpu"), *steps]
    copies = [copy.deepcopy(step).to("cpu").eval() for step in steps]
    for step in copies:
        step.ensure_ready()
        if step.schema_.modality:
            step.precision = "float32"
    return copies


def _create_graphs(steps: list[Any]) -> list["_ExportGraph"]:
    """Return the graph of `steps`, and then that of the text tower if they have one."""
    if not (modality := steps[0].schema_.modality):
        return [_RowGraph(steps)]
    graphs: list[_ExportGraph] = [_ItemGraph(steps, INPUTS_BY_MODALITY[modality](steps[0]))]
    if len(steps) == 1 and hasattr(steps[0], "transform_texts"):
        graphs.append(_ItemGraph(steps, TokenInputs(steps[0])))
    return graphs


class _ExportGraph(nn.Module):
    """The module to trace. `axes` names the dynamic axes of each input."""

    axes: dict[str, dict[int, str]]
    columns: list[str] | None = None
    categories: list[str] | None = None
    table: TableInputs | None = None
    tokenizer: Any = None
    note = ""  # It completes the description of the inputs.

    def __init__(self, steps: list[Any]) -> None:
        super().__init__()
        self.model = Model.of(*steps)
        self.is_classifier = isinstance(steps[-1], fx.LDA)
        self.output_names = ["features", "probabilities"][: 1 + self.is_classifier]
        self.metadata: JsonDict = {"features": self.model.get_feature_names_out().tolist()}
        if self.is_classifier:
            self.metadata["classes"] = [*map(format_label, steps[-1].classes_)]

    def make_example_batches(self) -> list[Example]:
        """Return batches of several sizes: the first for tracing, the others for verification."""
        raise NotImplementedError

    def to_tensors(self, example: Example) -> tuple[Tensor, ...]:
        """Return the arguments of `forward`."""
        raise NotImplementedError

    def compute_reference(self, example: Example) -> list[np.ndarray]:
        """Return reference outputs from `transform`, which shares little code with `forward`."""
        raise NotImplementedError

    def make_feed(self, example: Example) -> dict[str, np.ndarray]:
        return dict(zip(self.axes, map(Tensor.numpy, self.to_tensors(example)), strict=True))

    def measure_difference(self, outputs: list[np.ndarray], x: Example) -> float:
        """Return the maximum relative difference of `outputs` from the expected outputs for `x`."""
        with suppress_warnings():  # The input is synthetic.
            pairs = zip(outputs, self.compute_reference(x), strict=True)
        errors = [np.abs(y - target).max() / (np.abs(target).max() or 1) for y, target in pairs]
        return float(np.nan_to_num(np.max(errors), nan=np.inf))

    def _forward_steps(self, x: Tensor, start: int) -> tuple[Tensor, ...]:
        step_input = x
        for step in [*self.model][start:]:
            step_input, x = x, step.forward_selected_columns(x)
        if not self.is_classifier:
            return (x.float(),)
        lda = self.model[-1]
        return x.float(), (lda.log_odds(step_input) / lda.temperature_).softmax(dim=1).float()

    def _transform_steps(self, X: DataLike, start: int) -> list[np.ndarray]:
        step_input = X
        for step in [*self.model][start:]:
            step_input, X = X, step.transform(X)
        outputs = [X, self.model[-1].predict_proba(step_input)] if self.is_classifier else [X]
        return [*map(np.asarray, outputs)]


class _RowGraph(_ExportGraph):
    """A graph that takes rows of numbers, with only the columns that the model requires."""

    def __init__(self, steps: list[Any]) -> None:
        super().__init__(steps)
        schema, self.table = steps[0].schema_, TableInputs.from_step(steps[0])
        self.axes = {TRACED_INPUT if self.table else "rows": {0: "batch"}}
        self.columns = schema.get_columns("number") + schema.get_columns("date") or None
        self.categories = schema.get_columns("category") or None
        self.metadata |= {"columns": self.columns, "categories": self.categories}
        if getattr(steps[0], "takes_pixels_", False):
            self.metadata["input_range"], self.note = [0, 1], ", pixels in 0 to 1"
        self.input_dtype = self._select_input_dtype()

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return self._forward_steps(x, 0)

    def make_example_batches(self) -> list[Example]:
        generator = torch.Generator().manual_seed(0)
        return [self.model[0].generate_sample_rows(n_rows, generator) for n_rows in (3, 1, 64)]

    def to_tensors(self, example: Example) -> tuple[Tensor, ...]:
        return (example.to(self.input_dtype),)

    def make_feed(self, example: Example) -> dict[str, np.ndarray]:
        [x] = self.to_tensors(example)
        return self.table.make_feed(x) if self.table else super().make_feed(example)

    def compute_reference(self, example: Example) -> list[np.ndarray]:
        if self.table:
            return self._transform_steps(self.table.make_frame(example), 0)
        X = pd.DataFrame(example.numpy(), columns=self.columns) if self.columns else example.numpy()
        return self._transform_steps(X, 0)

    def _select_input_dtype(self) -> torch.dtype:
        """Return float32, or float64 if rounding changes the outputs, as with Unix timestamps."""
        if self.table and self.table.date_names:
            return torch.float64
        x = self.make_example_batches()[-1]
        with suppress_warnings():
            rounding_error = self.measure_difference(self.compute_reference(x.float()), x)
        return torch.float32 if rounding_error <= TOLERANCE / 2 else torch.float64


class _ItemGraph(_ExportGraph):
    """A graph whose first step is an embedder."""

    def __init__(self, steps: list[Any], inputs: ItemInputs) -> None:
        super().__init__(steps)
        self.inputs, self.axes, self.note = inputs, inputs.axes, inputs.note
        self.tokenizer = inputs.tokenizer
        self.metadata |= inputs.metadata

    def forward(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, ...]:
        return self._forward_steps(self.inputs.embed_tensors(x, mask), 1)

    def make_example_batches(self) -> list[Example]:
        return self.inputs.make_examples()

    def to_tensors(self, example: Example) -> tuple[Tensor, ...]:
        return self.inputs.to_tensors(example)

    def compute_reference(self, example: Example) -> list[np.ndarray]:
        return self._transform_steps(self.inputs.compute_reference(example), 1)


def _serialize_graph(graph: _ExportGraph, arguments: tuple[Tensor, ...]) -> bytes:
    try:
        # The exporter warns about its own deprecations and about unused optional packages.
        with suppress_warnings(), suppress_logs(*_EXPORT_LOGGERS, min_level=logging.ERROR):
            program = torch.onnx.export(
                graph.eval(),
                arguments,
                input_names=list(graph.axes),
                output_names=graph.output_names,
                dynamic_shapes=tuple(graph.axes.values()),
                opset_version=18,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        names = format_list([type(step).__name__ for step in graph.model])
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise FxError(f"torch cannot export {names} to ONNX: {cause:.300}") from error
    assert program is not None
    weights = (value.const_value for value in program.model.graph.initializers.values())
    if sum(tensor.nbytes for tensor in weights if tensor is not None) > _MAX_BYTES:
        raise FxError("the model's weights exceed 2 GB, the size limit of an ONNX file")
    proto = program.model_proto
    if graph.table:
        graph.table.replace_input(proto)
    # The exporter records each operator's stack trace, which includes local file paths.
    body = proto.graph
    for element in chain([body], body.node, body.input, body.output, body.value_info):
        element.ClearField("metadata_props")
    proto.producer_name, proto.producer_version = "fx", fx.__version__
    for key, value in graph.metadata.items():
        if value is not None:
            proto.metadata_props.add(key=key, value=json.dumps(value))
    return proto.SerializeToString()


@contextmanager
def _import_onnx_runtime() -> Iterator[ModuleType]:
    """Yield ONNX Runtime without telemetry, which reports usage and stores an identifier."""
    with ExitStack() as stack:
        if "ORT_DISABLE_TELEMETRY" not in os.environ:
            os.environ["ORT_DISABLE_TELEMETRY"] = "1"
            stack.callback(os.environ.pop, "ORT_DISABLE_TELEMETRY")
        runtime = import_optional("onnxruntime", "onnx")
        runtime.disable_telemetry_events()  # required on Windows
        yield runtime
