"""A stretch in the user's terms."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.fx import Node

from ettap import _upstream
from ettap.devtools.report.findings import Culprit, Kind
from ettap.passes.nodes import (
    is_dequantize,
    is_dynamic_quantization,
    is_quantization,
    is_quantize,
    module_of,
    op_name,
    source_of,
)
from ettap.passes.restore_quantization import edge_name
from ettap.passes.stretches import is_epilogue, is_move, is_product, main_operator, weight_of

_FLOAT_NAMES = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
}


@dataclass(frozen=True)
class Stretch:
    nodes: tuple[Node, ...]
    """In an order that runs, the weights' path included. The last is the observed value."""
    layers: tuple[Node, ...]
    """The operators that a user would know, without plumbing."""
    main: Node

    @staticmethod
    def of(nodes: Sequence[Node], ignored: Set[Node]) -> "Stretch":
        own = [node for node in nodes if node not in ignored] or nodes
        main = main_operator(own)
        return Stretch(tuple(nodes), tuple(filter(weight_of, own)) or (main,), main)

    @property
    def end(self) -> Node:
        return self.nodes[-1]

    @cached_property
    def inputs(self) -> list[Node]:
        inside = set(self.nodes)
        return [n for node in self.nodes for n in node.all_input_nodes if n not in inside]

    @property
    def place(self) -> str:
        return module_of(self.main) or self.main.name

    @property
    def ops(self) -> tuple[str, ...]:
        return tuple(map(op_name, self.layers))

    @property
    def has_grid_between_products(self) -> bool:
        """Whether it has several, and goes on computing after it has quantized one's result."""
        computed, rounded = set[Node](), set[Node]()
        for node in self.nodes:
            if is_product(node) or computed.intersection(node.all_input_nodes):
                computed.add(node)
                is_grid = is_quantize(node) and not is_dynamic_quantization(node)
                if is_grid or rounded.intersection(node.all_input_nodes):
                    rounded.add(node)
        several = sum(map(is_product, self.layers)) > 1
        return several and any(weight_of(node) > 2 for node in rounded)

    def is_unclear(self, *, count_moves: bool = True) -> bool:
        """Whether it holds more than one layer and the batch norm or activation that follows it."""
        main = self.layers.index(self.main) if self.main in self.layers else 0
        return any(
            module_of(node) != module_of(self.main) and not (index > main and is_epilogue(node))
            for index, node in enumerate(self.layers)
            if count_moves or not is_move(node)
        )

    def precision(self, float_type: torch.dtype) -> str:
        """Such as "fp16", "int8" or "dynamic int8, int4 weights"."""
        name = _FLOAT_NAMES.get(float_type) or str(float_type).removeprefix("torch.")
        grids = [node for node in self.nodes if is_quantization(node)]
        if any(map(is_dynamic_quantization, grids)):
            name = "dynamic int8"
        elif grids:
            held = (n.all_input_nodes[0] if is_dequantize(n) else n for n in grids)
            sizes = {node.meta["val"].dtype.itemsize for node in held}
            name = f"int{8 * max(sizes - {4} or sizes)}"  # A bias is int32 whatever the rest is.
        four_bits = any(-8 in node.args and 7 in node.args for node in grids)
        return name + (", int4 weights" if four_bits else "")

    def culprit(self, kind: Kind, problem: str, local_sqnr: float, **details: Any) -> Culprit:
        return Culprit(
            kind=kind,
            module=module_of(self.main),
            modules=tuple(dict.fromkeys(map(module_of, (*self.layers, self.main)))),
            ops=self.ops,
            source=source_of(self.main),
            local_sqnr=local_sqnr,
            problem=problem,
            node=self.end.name,
            nodes=tuple(map(edge_name, self.layers)),
            arguments=tuple(map(call_text, self.layers)),
            **details,
        )


def call_text(node: Node) -> str:
    names = [*_upstream.argument_names(node.target), *map(str, range(len(node.args)))]
    arguments = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    return f"{op_name(node)}({', '.join(f'{k}={_text(v)}' for k, v in arguments.items())})"


def _text(argument: Any) -> str:
    if isinstance(argument, list | tuple):
        return f"[{', '.join(map(_text, argument))}]"
    value = argument.meta.get("val", argument.name) if isinstance(argument, Node) else argument
    if isinstance(value, torch.Tensor):
        return str(value.dtype).removeprefix("torch.") + _text(list(value.shape))
    return str(value)
