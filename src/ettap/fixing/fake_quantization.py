"""A float graph as a function, in which any value can be quantized at any reader."""

import operator
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ettap._upstream import pytree
from ettap.etrecord.inputs import Call
from ettap.measure.scoring import Run

Spot = tuple[str, str]
"""A value, and the node that reads it; or "" for all of them."""
FakeQuantizer = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class StaticQuantizer:
    """A fake quantizer with a fixed scale and zero point."""

    scale: float
    zero: int
    least: int
    most: int

    def __call__(self, value: Tensor) -> Tensor:
        steps = (value * (1 / self.scale)).round_()
        return steps.clamp_(self.least - self.zero, self.most - self.zero).mul_(self.scale)


@dataclass(frozen=True)
class DynamicQuantizer:
    """A fake quantizer with a range of its own for each call, or for each row."""

    steps: int
    by_row: bool

    def __call__(self, value: Tensor) -> Tensor:
        dims = [-1] if self.by_row else list(range(value.dim()))
        low, high = value.amin(dims, True).clamp_(max=0), value.amax(dims, True).clamp_(min=0)
        scale = ((high - low) / self.steps).clamp_(min=torch.finfo(value.dtype).tiny)
        return (value / scale).round_().mul_(scale)


@dataclass(frozen=True)
class FloatCast:
    """A fake quantizer that rounds to a narrower float type."""

    dtype: torch.dtype

    def __call__(self, value: Tensor) -> Tensor:
        return value.to(self.dtype).to(value.dtype)


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """A weight, as it is after quantization."""

    value: Tensor
    size: int
    """In bytes."""

    def __call__(self, value: Tensor) -> Tensor:
        return self.value

    def __repr__(self) -> str:
        return f"{self.size} bytes that sum to {float(self.value.sum()):.6g}"


@dataclass(frozen=True)
class FakeQuantizedGraph:
    """A picklable float graph with hooks for fake quantization."""

    source: str
    names: Mapping[str, Any]
    """The globals of that source."""
    attributes: Sequence[Any]
    buffers: Set[int]
    """The positions of those attributes that a call may write to."""

    @staticmethod
    def of(module: GraphModule, spots: Set[Spot]) -> "FakeQuantizedGraph":
        graph, twins = Graph(), dict[Node, Node]()
        at, held = graph.placeholder("at"), module.graph.find_nodes(op="get_attr")
        for node in (*held, *module.graph.find_nodes(op="placeholder")):
            twins[node] = graph.placeholder(f"given_{len(twins)}")

        def through(value: Node, spot: Spot) -> Node:
            return graph.call_method("__call__", (at, *spot, value)) if spot in spots else value

        twins = {node: through(twin, (node.name, "")) for node, twin in twins.items()}
        for node in module.graph.nodes:
            if node.op in ("call_function", "call_method", "output"):
                read = {n: through(twins[n], (n.name, node.name)) for n in node.all_input_nodes}
                twins[node] = through(graph.node_copy(node, read.__getitem__), (node.name, ""))
        code = graph.python_code("self")
        buffers = dict(module.named_buffers(remove_duplicate=False))
        return FakeQuantizedGraph(
            code.src,
            code.globals,
            [operator.attrgetter(str(node.target))(module) for node in held],
            {index for index, node in enumerate(held) if node.target in buffers},
        )

    def start(self, rounders: Mapping[Spot, FakeQuantizer] | None = None) -> Run:
        state = [x.clone() if i in self.buffers else x for i, x in enumerate(self.attributes)]

        exec(_compiled(self.source), names := dict(self.names))

        def at(name: str, reader: str, value: Any) -> Any:
            if rounders is None or (rounder := rounders.get((name, reader))) is None:
                return value
            is_float = isinstance(value, Tensor) and value.is_floating_point() and value.numel()
            return rounder(value) if is_float else value

        @torch.no_grad()
        def one(call: Call) -> list[Any]:
            inputs = pytree.tree_map_only(Tensor, Tensor.clone, list(call))
            outputs = pytree.tree_leaves(names["forward"](None, at, *state, *inputs))
            return list(pytree.tree_map_only(Tensor, Tensor.clone, outputs))

        return lambda calls: list(map(one, calls))


@lru_cache(maxsize=1)
def _compiled(source: str) -> Any:
    return compile(source, "<network>", "exec")
