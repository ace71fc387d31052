"""A stretch in the user's terms, and who computes it."""

import math
from collections import Counter
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.fx import Graph, Node

from ettap.backends import backend_for, backend_of_kernel
from ettap.eager.interpreter import Interpreter
from ettap.etrecord.manifest import Instruction, Manifest
from ettap.passes.graph.nodes import (
    all_operators,
    arguments_of,
    branches_of,
    class_of,
    has_several_outputs,
    is_call,
    is_control_flow,
    is_dequantize,
    is_dynamic_quantization,
    is_quantization,
    is_tensor,
    module_of,
    op_name,
    source_of,
)
from ettap.passes.graph.stretches import Stretch, calculates, computes, is_move, main_operator
from ettap.passes.restore_quantization import edge_name
from ettap.passes.snapshot import BRANCH_TAG
from ettap.report.types import Culprit, Kind

EARLY_PASS = "a graph pass or decomposition, before any backend sees it"
_OPERATORS_BY_MODULE = WeakKeyDictionary[Graph, Counter[str]]()
_FLOAT_NAMES = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
}


@dataclass(frozen=True)
class InstructionMap:
    """Which instruction computes each node. One that has none was replaced by a graph pass."""

    graph: Interpreter
    instructions: Mapping[Node, Instruction] = field(default_factory=dict)
    late_reads: Mapping[str, str] | None = None
    """The operator that each is taken from. None for a graph that has not been partitioned."""
    held: Set[str] = frozenset()
    """The mutable buffers that a delegate has taken over, or whose bytes it reads as integers."""
    rewriter: str = EARLY_PASS
    """Who has changed a graph that has not been partitioned."""

    @staticmethod
    def of(graph: Interpreter, manifest: Manifest) -> "InstructionMap":
        by_name = {name: item for item in manifest.instructions for name in item.nodes}
        instructions = {n: by_name[n.name] for n in graph.operators if n.name in by_name}
        late = {read.node: read.origin for read in manifest.late_reads}
        packed = {name for name, (_, new) in graph.mutable.items() if new.name in manifest.packed}
        return InstructionMap(graph, instructions, late, manifest.held.keys() | packed)

    def holds(self, buffer: Node) -> bool:
        return any(self.graph.mutable[name][0] is buffer for name in self.held)

    @cached_property
    def ignored(self) -> Set[Node]:
        """Weights, portable views and arithmetic on sizes run no kernel that could be at fault."""
        return self.graph.constants | {
            node
            for node in self.graph.operators
            if node not in self.instructions
            and (is_move(node) or not (is_tensor(node) or has_several_outputs(node)))
        }

    @cached_property
    def tables(self) -> Set[Node]:
        """The constants that the runtime calculates, such as the cosines of fixed positions."""
        return {
            node for node in self.instructions.keys() & self.graph.constants if calculates(node)
        }

    @property
    def has_delegates(self) -> bool:
        return any(self.runtime_of(node) != "portable" for node in self.instructions) or any(
            _has_delegates(node) for node in self.graph.operators if is_control_flow(node)
        )

    def are_apart(self, value: Node, reader: Node) -> bool:
        """Whether `reader` is in another instruction, and so gets the very tensor of the tap."""
        first, second = self.instructions.get(value), self.instructions.get(reader)
        return first is not None and second is not None and first is not second

    def runtime_of(self, node: Node) -> str:
        """A backend's id, or "portable"."""
        if (item := self.instructions.get(node)) and item.kind == "delegate":
            return item.name
        library = item and backend_of_kernel(item.name)
        return library.backend_id if library else "portable"

    def suspect(self, stretch: Stretch) -> Culprit:
        if self.late_reads is None:
            return culprit_of(stretch, "pass", computed_by=self.rewriter)
        if flow := next(filter(is_control_flow, stretch.layers), None):
            who = f"something inside its {op_name(flow)}, where there are no taps"
            kind: Kind = "backend" if _has_delegates(flow) else "kernel"
            return culprit_of(stretch, kind, computed_by=who)
        gone = [n for n in stretch.layers if computes(n) and n not in self.instructions]
        late = [self.late_reads[n.name] for n in stretch.nodes if n.name in self.late_reads]
        item = self.instructions.get(stretch.main) or self.instructions.get(stretch.end)
        if gone or late or item is None:
            who = "a graph pass after partitioning"
            who += f", which takes its value from {late[0]}" if late else ""
            main = main_operator(gone) if gone else stretch.main
            return culprit_of(replace(stretch, main=main), "pass", computed_by=who)
        if item.kind == "kernel":
            whose = "" if backend_of_kernel(item.name) else "portable "
            return culprit_of(stretch, "kernel", computed_by=f"the {whose}kernel {item.name}")
        return culprit_of(stretch, "backend", computed_by=backend_for(item.name).title)


def culprit_of(
    stretch: Stretch, kind: Kind, problem: str = "", local_sqnr: float = math.nan, **details: Any
) -> Culprit:
    return Culprit(
        kind=kind,
        module=module_of(stretch.main),
        modules=tuple(dict.fromkeys(map(module_of, (*stretch.layers, stretch.main)))),
        ops=tuple(map(op_name, stretch.layers)),
        source=source_of(stretch.main),
        local_sqnr=local_sqnr,
        problem=problem,
        node=stretch.end.name,
        nodes=tuple(map(edge_name, stretch.layers)),
        arguments=tuple(map(call_text, stretch.layers)),
        module_class=class_of(stretch.main),
        operator=_operator_if_needed(stretch.main),
        **details,
    )


def renamed(culprit: Culprit, layer: Node) -> Culprit:
    """The same culprit, under the name of another layer of its stretch."""
    return replace(
        culprit,
        module=module_of(layer),
        module_class=class_of(layer),
        source=source_of(layer),
        operator=_operator_if_needed(layer),
    )


def _operator_if_needed(node: Node) -> str:
    """Its name, unless its module's path says as much."""
    if (counts := _OPERATORS_BY_MODULE.get(node.graph)) is None:
        layers = (each for each in node.graph.nodes if is_call(each) and computes(each))
        counts = _OPERATORS_BY_MODULE[node.graph] = Counter(map(module_of, layers))
    is_alone = module_of(node) and counts[module_of(node)] <= computes(node)
    return "" if is_alone or not is_call(node) else op_name(node)


def precision_of(stretch: Stretch, float_type: torch.dtype) -> str:
    """Such as "fp16", "int8" or "dynamic int8, int4 weights"."""
    name = _FLOAT_NAMES.get(float_type) or str(float_type).removeprefix("torch.")
    pairs = [node for node in stretch.nodes if is_quantization(node)]
    if any(map(is_dynamic_quantization, pairs)):
        name = "dynamic int8"
    elif pairs:
        sizes = set(map(_bytes_used, pairs))
        name = f"int{8 * max(sizes - {4} or sizes)}"  # A bias is int32 whatever the rest is.
    four_bits = any(_range_of(node) in ((-8, 7), (-7, 7)) for node in pairs)
    return name + (", int4 weights" if four_bits else "")


def _range_of(node: Node) -> tuple[Any, Any]:
    given = arguments_of(node)
    return given.get("quant_min"), given.get("quant_max")


def _bytes_used(node: Node) -> int:
    """Unsigned 16-bit values are held in int32."""
    size: int = (node.all_input_nodes[0] if is_dequantize(node) else node).meta["val"].itemsize
    return 2 if _range_of(node) == (0, 2**16 - 1) else size


def call_text(node: Node) -> str:
    arguments = (f"{name}={_text(value)}" for name, value in arguments_of(node).items())
    return f"{op_name(node)}({', '.join(arguments)})"


def _text(argument: Any) -> str:
    if isinstance(argument, list | tuple):
        return f"[{', '.join(map(_text, argument))}]"
    value = argument.meta.get("val", argument.name) if isinstance(argument, Node) else argument
    if isinstance(value, torch.Tensor):
        return str(value.dtype).removeprefix("torch.") + _text(list(value.shape))
    return str(value)


def _has_delegates(control_flow: Node) -> bool:
    inside = (node for branch in branches_of(control_flow) for node in all_operators(branch))
    return any(BRANCH_TAG in node.meta.get("custom", {}) for node in inside)
