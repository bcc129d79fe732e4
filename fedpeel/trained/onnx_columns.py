"""The part of an ONNX graph that turns a table's raw columns into the network's input."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpeel import data
from fedpeel.data.preparation import Column, Preparation
from fedpeel.randomness import stream

_MISSING = -2


def add_columns(model: Any, preparation: Preparation) -> None:
    """Replace the model's one input by an input for each column, with the column's name.

    A number is a float64, with NaN for a missing value. A category is a string, which may be empty.
    """
    from onnx import TensorProto, compose, helper

    compose.add_prefix(model, "network/", rename_outputs=False, inplace=True)
    graph, steps = model.graph, _Steps()
    parts = []
    for column in preparation.columns:
        codes = [code for name, code in preparation.missing if name == column.name]
        is_number = column.kind == "number"
        values, missing = steps.number(column, codes) if is_number else steps.category(column)
        for part in (values, missing) if column.flag_missing else (values,):
            parts.append(steps.add("Cast", part, to=TensorProto.FLOAT))
    joined = helper.make_node("Concat", parts, [graph.input[0].name], axis=1)
    nodes = [*steps.nodes, joined, *graph.node]
    del graph.node[:], graph.input[:]
    graph.node.extend(nodes)
    kinds = {"number": TensorProto.DOUBLE, "category": TensorProto.STRING}
    graph.input.extend(
        helper.make_tensor_value_info(column.name, kinds[column.kind], ["samples"])
        for column in preparation.columns
    )
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))


def random_rows(
    preparation: Preparation, count: int
) -> tuple[dict[str, NDArray[Any]], NDArray[Any]]:
    """Return random raw columns with some missing values, and what `prepare` makes of them."""
    rng, columns = stream(0, "export", count), {}
    for column in preparation.columns:
        if column.kind == "number":
            values = column.mean + column.scale * rng.normal(size=count)
            columns[column.name] = np.where(rng.random(count) < 0.2, np.nan, values)
        else:
            columns[column.name] = rng.choice(np.array(["", *column.positions], object), count)
    rows = [{name: columns[name].item(at) for name in columns} for at in range(count)]
    return columns, data.prepare(preparation, rows)


class _Steps:
    def __init__(self) -> None:
        self.nodes: list[Any] = []

    def add(self, operator: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        """Add a node, and return the name of its output. An array is a constant input."""
        from onnx import helper, numpy_helper

        names = [
            at if isinstance(at, str) else self.add("Constant", value=numpy_helper.from_array(at))
            for at in inputs
        ]
        output = f"columns/{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def number(self, column: Column, codes: list[float]) -> tuple[str, str]:
        """Return the names of the standardised values, and of whether each is missing."""
        given = self.add("Unsqueeze", column.name, np.array([1]))
        missing = self.add("Not", self.add("Equal", given, given))
        for code in codes:
            missing = self.add("Or", missing, self.add("Equal", given, np.array(code)))
        centred = self.add("Sub", given, np.array(column.mean))
        scaled = self.add("Div", centred, np.array(column.scale))
        return self.add("Where", missing, np.array(0.0), scaled), missing

    def category(self, column: Column) -> tuple[str, str]:
        """Return the names of the one-hot values, and of whether each is missing."""
        positions = {"": _MISSING}
        for name, at in column.positions.items():
            if len(name) > 2 or name == "no":  # shorter codes keep their case
                positions |= dict.fromkeys((name.upper(), name.title(), name.capitalize()), at)
        positions |= column.positions
        codes = self.add(
            "LabelEncoder",
            self.add("Unsqueeze", column.name, np.array([1])),
            domain="ai.onnx.ml",
            keys_strings=list(positions),
            values_int64s=list(positions.values()),
            default_int64=-1,
        )
        one_hot = self.add("Equal", codes, np.arange(len(column.categories)))
        return one_hot, self.add("Equal", codes, np.array(_MISSING))
