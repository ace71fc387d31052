"""Taps for a program that is lowered already, by a flow that builds its own partitioner."""

from executorch.exir import EdgeProgramManager
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from torch.export import ExportedProgram

from ettap import _upstream
from ettap.errors import EttapError, first_line
from ettap.partitioner_wrappers.tapping import TappingPartitioner
from ettap.passes.selectors import Predicate, Selector
from ettap.passes.snapshot import open_delegates

__all__ = ["tap"]

_CAPTURE = (
    "Let ettap watch the export instead: `ettap diagnose -- python export.py`, or "
    "`with ettap.capture() as captured:` around it and then ettap.diagnose(captured)."
)


@_upstream.exclusive()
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
            f"lowering and to_executorch(). {_CAPTURE}"
        )
    if method is not None and method not in edge.methods:
        raise EttapError(f"No method {method!r}. There are: {', '.join(sorted(edge.methods))}.")
    programs, partitioners = {}, {}
    for name in _upstream.methods_in_order(edge):
        programs[name], as_before = reopened(edge.exported_program(name))
        partitioners[name] = TappingPartitioner(as_before, taps if method in (None, name) else None)
    opened = _upstream.edge_manager(programs, _upstream.constant_methods_of(edge))
    return opened.to_backend(partitioners)


def reopened(program: ExportedProgram) -> tuple[ExportedProgram, Partitioner]:
    """A copy without delegates, and the partitioner that makes the same delegates of it again."""
    if any("spec" in node.meta for node in program.graph.nodes):
        raise EttapError(
            f"to_executorch() has already rewritten this program's graphs in place. {_CAPTURE}"
        )
    try:
        opened, delegates = open_delegates(program)
    except Exception as error:
        raise EttapError(
            f"The delegates of this program cannot be opened again ({first_line(error)}), as "
            f"happens when its graph was changed after partitioning. {_CAPTURE}"
        ) from error
    return opened, _AsBefore(delegates)


class WholeModule(Partitioner):  # type: ignore[misc]
    """A partitioner that delegates a whole program, as `to_backend(id, program, specs)` does."""

    def __init__(self, spec: DelegationSpec) -> None:
        super().__init__()
        self.delegation_spec = spec

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        inputs = set(exported_program.graph_signature.user_inputs)
        for node in exported_program.graph.nodes:
            if node.op != "output" and node.name not in inputs:
                node.meta["delegation_tag"] = "whole"
        return PartitionResult(exported_program, {"whole": self.delegation_spec})


class _AsBefore(Partitioner):  # type: ignore[misc]
    """A partitioner that gives each node back to the delegate that it was taken out of."""

    def __init__(self, delegates: list[tuple[DelegationSpec, set[int]]]) -> None:
        super().__init__()
        self._delegates = delegates
        self.delegation_spec = delegates[0][0] if delegates else None

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        nodes, specs = list(exported_program.graph.nodes), {}
        for index, (spec, positions) in enumerate(self._delegates):
            specs[tag := f"tag{index}"] = spec
            for position in positions:
                nodes[position].meta["delegation_tag"] = tag
        return PartitionResult(exported_program, specs)
