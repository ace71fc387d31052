"""Faults planted inside a delegate, where ettap cannot see them.

The backend's `preprocess` is handed a changed copy of its graph. The program's own graph, its
weights and the delegate's `original_module` stay right.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from executorch.exir.backend.backend_details import BackendDetails
from executorch.exir.dialects._ops import ops
from torch.export import ExportedProgram
from torch.fx import Node

from ettap.backends import backend_named
from ettap.passes.graph.nodes import is_quantize

aten = ops.edge.aten

# The positions of the weight and the bias.
_WEIGHTED = {
    aten.convolution.default: (1, 2),
    aten.linear.default: (1, 2),
    aten.addmm.default: (2, 0),
}
_SWAPS = {
    aten.add.Tensor: aten.sub.Tensor,
    aten.gelu.default: aten.hardswish.default,
    aten.sigmoid.default: aten.tanh.default,
}


@dataclass
class Fault:
    """One wrong thing in the module `module`. `size` is relative: 0.01 is an error of 1%."""

    module: str
    kind: str = "weight"
    size: float = 0.01
    planted: int = 0

    def plant(self, program: ExportedProgram) -> None:
        for node in program.graph.nodes:
            if module_of(node) == self.module and applies(self.kind, node):
                KINDS[self.kind](program, node, self.size)
                program.graph_module.recompile()
                self.planted += 1
                return


@contextmanager
def planted(*faults: Fault, backend: str = "xnnpack") -> Iterator[None]:
    """Every lowering inside this block has the faults. Not planting one at all is an error."""
    details = backend_details(backend)
    preprocess = details.preprocess_multimethod

    def spoil(programs: dict[str, list[ExportedProgram]], specs: Any) -> Any:
        for fault in faults:
            before = fault.planted
            for program in (program for method in programs.values() for program in method):
                if fault.planted == before:
                    fault.plant(program)
        return preprocess(programs, specs)

    with mock.patch.object(details, "preprocess_multimethod", spoil):
        yield
    assert all(fault.planted for fault in faults), f"No delegate had a place for {faults}"


def backend_details(name: str) -> Any:
    backend = backend_named(name)
    backend.set_up()
    backend.partitioner(False)  # Imports the class.
    return next(c for c in BackendDetails.__subclasses__() if c.__name__ == backend.backend_id)


def module_of(node: Node) -> str | None:
    stack = node.meta.get("nn_module_stack")
    if not stack or node.op != "call_function":
        return None
    return str(list(stack.values())[-1][0]).removeprefix("_export_root.")


def applies(kind: str, node: Node) -> bool:
    if kind == "operator":
        return node.target in _SWAPS
    if kind == "constant":
        return node.target in (aten.hardtanh.default, aten.relu.default)
    return node.target in _WEIGHTED and _operand(node, is_bias=kind == "bias") is not None


def _operand(node: Node, *, is_bias: bool = False) -> Any:
    operand: Any = [*node.args, None][_WEIGHTED[node.target][is_bias]]
    is_transposed = operand is not None and operand.target == aten.permute_copy.default
    return operand.args[0] if is_transposed else operand


def _change(program: ExportedProgram, node: Any, change: Callable[[Any], torch.Tensor]) -> None:
    """Replace the tensor behind a placeholder; of a quantized weight, its scales."""
    folded = rounding = None
    if node.op != "placeholder":
        rounding = next(filter(is_quantize, node.all_input_nodes), None)
        # QNN reads the scales from `meta`, so there the integers are changed instead.
        folded = node.all_input_nodes[0].meta.get("quant_attrs")
        node = node.all_input_nodes[0 if folded else 1]
    target = next(s.target for s in program.graph_signature.input_specs if s.arg.name == node.name)
    store = program.state_dict if target in program.state_dict else program.constants
    old = store[target]
    if folded:
        scales = torch.as_tensor(folded.get("scales", folded.get("scale")))
        scales = scales.reshape(-1, *[1] * (old.dim() - 1))
        new = (
            (change(old * scales) / scales).round().clamp(folded["quant_min"], folded["quant_max"])
        )
    else:
        new = change(old.detach().float())
    new = new.to(old.dtype)
    if rounding:  # Or the backend would only round the same weight to the other scales.
        gains = new / old
        _change(
            program,
            rounding.args[0],
            lambda weight: (weight.movedim(0, -1) * gains).movedim(-1, 0).contiguous(),
        )
    store[target] = torch.nn.Parameter(new, False) if isinstance(old, torch.nn.Parameter) else new


def _weight(program: ExportedProgram, node: Node, size: float) -> None:
    _change(program, _operand(node), lambda weight: weight * (1 + size))


def _channel(program: ExportedProgram, node: Node, size: float) -> None:
    def change(weight: torch.Tensor) -> torch.Tensor:
        strongest = weight.reshape(len(weight), -1).abs().sum(1).argmax()
        return weight.index_put((strongest,), weight[strongest] * (1 + size))

    _change(program, _operand(node), change)


def _bias(program: ExportedProgram, node: Node, size: float) -> None:
    _change(program, _operand(node, is_bias=True), lambda bias: bias + size)


def _operator(program: ExportedProgram, node: Node, size: float) -> None:
    node.target, node.kwargs = _SWAPS[node.target], {}


def _constant(program: ExportedProgram, node: Node, size: float) -> None:
    """The activation's lower bound is `size` in place of 0."""
    upper = node.args[2] if len(node.args) > 2 else 60000.0
    node.target, node.args = aten.hardtanh.default, (node.args[0], size, upper)


KINDS = {
    "weight": _weight,
    "channel": _channel,
    "bias": _bias,
    "operator": _operator,
    "constant": _constant,
}
