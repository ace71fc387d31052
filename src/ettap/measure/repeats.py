"""What running a program again shows, and the buffers that it starts without."""

from collections.abc import Iterable
from dataclasses import replace

from ettap.backends import backend_for
from ettap.eager.interpreter import Interpreter
from ettap.eager.metrics import same_bits
from ettap.etrecord.manifest import Record
from ettap.measure.evidence import Comparison
from ettap.measure.layers import culprit_of
from ettap.measure.outputs import ExpectedOutputs, Results
from ettap.passes.graph.nodes import module_of
from ettap.passes.graph.stretches import Stretch
from ettap.report.types import Cause
from ettap.targets.trace import TracedCall


def first_difference(record: Record, pairs: Iterable[tuple[TracedCall, TracedCall]]) -> str | None:
    """Where two calls that should be the same are not."""
    for one, other in pairs:
        for node in record.reference.graph.nodes:
            if node.name in one.taps and not same_bits(
                [one.taps[node.name]], [other.taps[node.name]]
            ):
                return module_of(node) or node.name
        if not same_bits(one.outputs or (), other.outputs or ()):
            return "the outputs"
        if not same_bits(list(one.written.values()), list(other.written.values())):
            return "the buffers"
    return None


def initial_state(record: Record, from_zeros: ExpectedOutputs) -> tuple[Comparison, Results]:
    """Do the mutable buffers that start as zeros in the runtime change the outputs?

    Also returns the edge graph's outputs with its own initial values.
    """
    graph = Interpreter(record.reference)
    stored = graph.initial_state()
    names = [name for name in record.manifest.uninitialized if stored[graph.mutable[name][0]].any()]
    if not names:
        return Comparison("state", float("inf")), from_zeros.values
    found = from_zeros.compare("state", results := graph.results(from_zeros.calls))
    if not found.problems:
        return found, results
    message = (
        f"The initial value of the mutable buffer {', '.join(map(repr, names))} is not in the "
        "program, so the runtime starts without it."
    )
    hints = (
        backend_for(record.manifest.held[n]).lost_state_hint
        for n in names
        if n in record.manifest.held
    )
    advice = "".join(f"{hint} " for hint in dict.fromkeys(hints)) + (
        f"Add InitializedMutableBufferPass({names!r}) to the passes of ExecutorchBackendConfig, "
        "and run `ettap diagnose MODEL` again."
    )
    suspects = []
    for name in names:
        readers = [n for n in graph.operators if graph.mutable[name][0] in n.all_input_nodes]
        problem = "reads a buffer that starts as zeros in the runtime"
        stretch = Stretch.of(readers[:1] or [graph.mutable[name][1]])
        suspects.append(culprit_of(stretch, "kernel", problem, found.sqnr, advice=advice))
    cause = Cause("uninitialized_buffer", message, breaks_outputs=True)
    return replace(found, suspects=tuple(suspects), cause=cause), results
