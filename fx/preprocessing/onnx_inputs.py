"""The ONNX inputs of a table with categories or dates.

torch cannot trace strings. So the traced graph takes category indices as the last columns of its
numbers, and operators that look up these indices are added to it afterward.
"""

from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from fx.formatting import replace_surrogates
from fx.preprocessing.table_preparation import TablePreparation

TRACED_INPUT = "indexed_rows"
_UNSEEN_CATEGORY = "(an unseen category)"


class TableInputs:
    """The inputs `rows`, with numbers and then dates as Unix time, and `categories`, of strings."""

    def __init__(self, preparation: TablePreparation) -> None:
        schema = preparation.schema_
        self.date_names = schema.get_columns("date")
        self.category_names = schema.get_columns("category")
        self.numeric_names = [*schema.get_columns("number"), *self.date_names]
        self.spellings = [preparation.list_spellings(name) for name in self.category_names]

    @classmethod
    def from_step(cls, step: object) -> "TableInputs | None":
        """Return the inputs of a model's first `step`, or None if they are only numbers."""
        if not isinstance(step, TablePreparation):
            return None
        step.forget_training_rows()
        return cls(step) if step.schema_.get_columns("date", "category") else None

    def make_feed(self, x: Tensor) -> dict[str, np.ndarray]:
        """Convert traced rows `x` to the inputs of the ONNX file."""
        numbers, indices = np.hsplit(x.numpy(), [len(self.numeric_names)])
        strings = np.empty(indices.shape, object)
        for column, spellings in enumerate(self.spellings):
            examples = {index: spelling for spelling, index in spellings.items()}
            strings[:, column] = [examples.get(i, _UNSEEN_CATEGORY) for i in indices[:, column]]
        inputs = {"rows": np.ascontiguousarray(numbers), "categories": strings}
        return {name: values for name, values in inputs.items() if values.shape[1]}

    def make_frame(self, x: Tensor) -> pd.DataFrame:
        """Convert traced rows `x` to the input of `transform`."""
        feed = self.make_feed(x)
        columns = dict(zip(self.numeric_names, feed.get("rows", np.empty(0)).T, strict=True))
        columns |= dict(
            zip(self.category_names, feed.get("categories", np.empty(0)).T, strict=True)
        )
        dates = {name: pd.to_datetime(columns[name], unit="s") for name in self.date_names}
        return pd.DataFrame(columns | dates)

    def replace_input(self, model: Any) -> None:
        """Replace the input `TRACED_INPUT` of the ONNX `model` with these inputs."""
        from onnx import TensorProto, helper

        dtype = model.graph.input.pop().type.tensor_type.elem_type
        nodes, blocks = [], ["rows"] if self.numeric_names else []
        for name, element_type, columns in (
            ("rows", dtype, self.numeric_names),
            ("categories", TensorProto.STRING, self.category_names),
        ):
            if columns:
                shape = ("batch", len(columns))
                model.graph.input.append(helper.make_tensor_value_info(name, element_type, shape))
        for column, spellings in enumerate(self.spellings):
            position, strings, indices, block = (f"categories.{column}.{i}" for i in range(4))
            lookup = {replace_surrogates(spelling): index for spelling, index in spellings.items()}
            table: dict[str, Any] = {"keys_strings": [*lookup], "values_int64s": [*lookup.values()]}
            nodes += [
                helper.make_node("Constant", [], [position], value_ints=[column]),
                helper.make_node("Gather", ["categories", position], [strings], axis=1),
                helper.make_node(
                    "LabelEncoder",
                    [strings],
                    [indices],
                    domain="ai.onnx.ml",
                    default_int64=-1,
                    **table,
                ),
                helper.make_node("Cast", [indices], [block], to=dtype),
            ]
            blocks.append(block)
        nodes.append(helper.make_node("Concat", blocks, [TRACED_INPUT], axis=1))
        for node in reversed(nodes):
            model.graph.node.insert(0, node)
        model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
