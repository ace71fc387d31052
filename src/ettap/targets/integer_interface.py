"""Inputs and outputs that are floats in a method's graph, and quantized integers in its program.

Qualcomm's flow retypes them in `to_executorch`, and its app quantizes with the graph's own scales.
ettap does the same at a program's door, so that all other code sees floats.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from executorch.exir import schema
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from ettap.etrecord.inputs import Call, inputs_and_outputs, slots_of_plan
from ettap.passes.graph.nodes import is_dequantize, is_quantize, is_tensor
from ettap.passes.graph.qparams import Grid, grid_of


def grid_for(node: Any, dtype: torch.dtype | None) -> Grid | None:
    """The graph's own grid for a float value that a program holds as integers of this dtype."""
    is_float = isinstance(node, Node) and is_tensor(node) and node.meta["val"].is_floating_point()
    if not is_float or dtype not in (torch.int8, torch.uint8, torch.int16, torch.uint16):
        return None
    limits = torch.iinfo(dtype)
    for each in [node] if is_dequantize(node) else filter(is_quantize, node.users):
        grid = grid_of(each)
        if grid and limits.min <= grid.quant_min and grid.quant_max <= limits.max:
            return grid._replace(dtype=dtype)
    return None


def as_float(value: Any, node: Any) -> Any:
    """A program's value for `node`. It is unchanged unless it stands for a float as an integer."""
    if not isinstance(value, Tensor) or (grid := grid_for(node, value.dtype)) is None:
        return value
    return ((value.float() - grid.zero_point) * grid.scale).to(node.meta["val"].dtype)


def as_integers(value: Tensor, grid: Grid) -> Tensor:
    steps = torch.round(value.float() * (1.0 / grid.scale)) + grid.zero_point
    return steps.clamp(grid.quant_min, grid.quant_max).to(grid.dtype)


@dataclass(frozen=True)
class IntegerInterface:
    """A method's inputs and outputs in its graph, and their dtypes in its program."""

    inputs: Sequence[tuple[Any, torch.dtype | None]] = ()
    outputs: Sequence[tuple[Any, torch.dtype | None]] = ()

    @staticmethod
    def of(plan: schema.ExecutionPlan, graph: ExportedProgram) -> "IntegerInterface":
        inputs, outputs = inputs_and_outputs(graph)
        # Updated inputs come before a method's own outputs.
        own = slots_of_plan(plan, of_outputs=True)[-len(outputs) :]
        return IntegerInterface(
            list(zip(inputs, (slot.dtype for slot in slots_of_plan(plan)), strict=False)),
            list(zip(outputs, (slot.dtype for slot in own), strict=False)),
        )

    def encoded(self, call: Call) -> Call:
        return _encoded(call, self.inputs)

    def as_returned(self, outputs: Sequence[Any]) -> list[Any]:
        return _encoded(outputs, self.outputs)

    def decoded(self, outputs: Sequence[Any]) -> list[Any]:
        nodes = [None] * (len(outputs) - len(self.outputs)) + [node for node, _ in self.outputs]
        return list(map(as_float, outputs, nodes))

    def unexplained(self) -> str:
        """The first input or output that has another dtype, and no scale in the graph."""
        for side, pairs in (("input", self.inputs), ("output", self.outputs)):
            for index, (node, dtype) in enumerate(pairs):
                own = getattr(getattr(node, "meta", {}).get("val"), "dtype", None)
                if own and dtype and own != dtype and not grid_for(node, dtype):
                    return f"{side} {index} is {dtype} there and {own} in its graph"
        return ""


def _encoded(values: Sequence[Any], places: Sequence[tuple[Any, torch.dtype | None]]) -> list[Any]:
    grids = {index: grid_for(*place) for index, place in enumerate(places)}
    return [
        as_integers(x, grid) if (grid := grids.get(index)) and x.is_floating_point() else x
        for index, x in enumerate(values)
    ]
