"""Taps for a program that is lowered already, by a flow that builds its own partitioner."""

from executorch.exir import EdgeProgramManager
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from torch.export import ExportedProgram

from ettap import _upstream
from ettap.errors import EttapError
from ettap.partitioner_wrappers.tapping import TappingPartitioner
from ettap.passes.selectors import Predicate, Selector
from ettap.passes.snapshot import open_delegates

__all__ = ["tap"]


def tap(
    edge: EdgeProgramManager, taps: Selector | Predicate | None = None, *, method: str | None = None
) -> EdgeProgramManager:
    """The same lowered program with taps. Each delegate's original graph is lowered again.

    The partitions, backends and compile specs stay as they are, and `edge` is not changed.

    Args:
        edge: What `to_edge_transform_and_lower_to_qnn`, an LLM exporter or any other flow
            returns, before `to_executorch()`.
        taps: As for `TappingPartitioner`.
        method: The one method that `taps` is for; the others get the default taps.
    """
    if not isinstance(edge, EdgeProgramManager):
        raise EttapError(
            f"ettap.tap takes an EdgeProgramManager, not {type(edge).__name__}. Call it between "
            "lowering and to_executorch()."
        )
    if method is not None and method not in edge.methods:
        raise EttapError(f"No method {method!r}. There are: {', '.join(sorted(edge.methods))}.")
    programs, partitioners = {}, {}
    for name in _upstream.methods_in_order(edge):
        programs[name], delegates = open_delegates(edge.exported_program(name))
        chosen = taps if method in (None, name) else None
        partitioners[name] = TappingPartitioner(_AsBefore(delegates), chosen)
    return _upstream.edge_manager(programs, like=edge).to_backend(partitioners)


class _AsBefore(Partitioner):  # type: ignore[misc]
    """Gives each node back to the delegate that it was taken out of."""

    def __init__(self, delegates: list[tuple[DelegationSpec, set[int]]]) -> None:
        super().__init__()
        self._delegates = delegates

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        nodes, specs = list(exported_program.graph.nodes), {}
        for index, (spec, positions) in enumerate(self._delegates):
            specs[tag := f"tag{index}"] = spec
            for position in positions:
                nodes[position].meta["delegation_tag"] = tag
        return PartitionResult(exported_program, specs)
