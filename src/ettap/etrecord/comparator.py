"""Names and order for the stock Inspector's rows, through its own comparator hook."""

from collections.abc import Iterator
from typing import Any

import torch
from executorch.devtools.inspector.numerical_comparator import (
    L1Comparator,
    MSEComparator,
    NumericalComparatorBase,
    SNRComparator,
)

from ettap import _upstream
from ettap.errors import EttapError, MissingTapError
from ettap.etrecord.etrecord import manifest_of, value_nodes
from ettap.etrecord.inputs import strides_of
from ettap.etrecord.instructions import Output
from ettap.etrecord.manifest import Instruction
from ettap.passes.graph.nodes import module_of, op_name
from ettap.passes.graph.stretches import main_operator, stretch_of

_DISTANCES = {"SNR": SNRComparator, "MSE": MSEComparator, "L1": L1Comparator}


def comparator(distance: str | NumericalComparatorBase = "SNR") -> NumericalComparatorBase:
    """A comparator for `Inspector.calculate_numeric_gap` that names and orders the rows.

    Rows come in the order of the run, each with its own node in `aot_ops` and with the extra
    columns `node`, `module` and `op`. Channels-last tensors are read in their true layout, the
    pieces of a split get rows, and a NaN on one side only gives a gap of NaN.

    Args:
        distance: "SNR", "MSE", "L1", or a comparator whose `element_compare` is used.
    """
    if isinstance(distance, NumericalComparatorBase):
        return _NamingComparator(distance)
    name = str(distance).strip().upper()
    if name not in _DISTANCES:
        raise EttapError(f"Unknown distance {distance!r}. Choose from {', '.join(_DISTANCES)}.")
    return _NamingComparator(_DISTANCES[name]())


class _NamingComparator(NumericalComparatorBase):  # type: ignore[misc]
    """A comparator for the Inspector that names its rows, and puts them in order."""

    def __init__(self, distance: NumericalComparatorBase) -> None:
        super().__init__()
        self._distance = distance
        self.inspector: Any = None

    def element_compare(self, a: Any, b: Any) -> float:
        # The stock distances read NaN as 0, which can make a broken tensor look right.
        if not torch.equal(torch.as_tensor(a).isnan(), torch.as_tensor(b).isnan()):
            return float("nan")
        if isinstance(self._distance, SNRComparator) and torch.equal(a, b):
            return float("inf")  # The stock formula gives 0/0 for two tensors of zeros.
        return float(self._distance.element_compare(a, b))

    def compare(self, mapping: Any, aot_names: Any, runtime_names: Any) -> Any:
        etrecord = _upstream.etrecord_of(self.inspector)
        # An Inspector introduces itself only to a comparator that has none: stay usable.
        self.inspector = None
        manifest = manifest_of(etrecord)
        nodes = value_nodes(etrecord.edge_dialect_program, manifest)
        observed = {nodes[name] for _, _, name in manifest.observed()}
        # Every row of an instruction comes under all of its handles.
        found: dict[int, list[tuple[Any, Any, Any]]] = {}
        for (handles, reference), (runtime_handles, actual) in mapping.items():
            for handle in handles:
                found.setdefault(handle, []).append((runtime_handles, reference, actual))

        rows, named = {}, []
        for instruction in filter(lambda instruction: instruction.nodes, manifest.instructions):
            pairs = found.get(manifest.handles[instruction.nodes[0]], [])
            for output, (runtime_handles, reference, actual) in _pair(instruction, pairs):
                node = nodes[str(output.node)]
                key = ((node.meta["debug_handle"],), reference)
                rows[key] = (runtime_handles, _restride(actual, output))
                named.append((output.node, main_operator(stretch_of(node, observed))))
        table = super().compare(rows, aot_names, runtime_names)
        table.insert(0, "node", [name for name, _ in named])
        table.insert(1, "module", [module_of(layer) for _, layer in named])
        table.insert(2, "op", [op_name(layer) for _, layer in named])
        return table


def _pair(instruction: Instruction, pairs: list[Any]) -> Iterator[tuple[Output, Any]]:
    """The Inspector lists an instruction's outputs last first, and skips the unused ones."""
    outputs = [output for output in instruction.outputs if output.node]
    if instruction.is_list and pairs:
        handles, references, actuals = pairs[0]
        pieces = zip(instruction.outputs, references, actuals, strict=True)
        pairs = [(handles, reference, actual) for out, reference, actual in pieces if out.node][
            ::-1
        ]
    if len(pairs) != len(outputs):
        raise MissingTapError(
            f"The ETDump has {len(pairs)} of the {len(outputs)} outputs of instruction "
            f"{instruction.id} ({instruction.name}). Check that it comes from a run of this "
            "program, with a debug buffer."
        )
    return zip(outputs, reversed(pairs), strict=True)


def _restride(actual: torch.Tensor, output: Output) -> torch.Tensor:
    """The Inspector reads every tensor as if it were contiguous."""
    return actual.as_strided(actual.shape, strides_of(actual.shape, output.dim_order))
