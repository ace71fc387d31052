"""A program whose backend cannot run here. Its edge graph, run in PyTorch, stands in for it.

That says nothing of the backend, and lets the export, the passes and the quantization be checked.
"""

from dataclasses import replace

from torch import Tensor

from ettap.backends.base import PORTABLE
from ettap.diagnosis.debugger import MethodDebugger
from ettap.eager.interpreter import Interpreter
from ettap.errors import RuntimeNotInstalledError
from ettap.jobs.builder import Build
from ettap.measure.run import MeasuredRun, measure
from ettap.targets.trace import Trace, TracedCall


def measured_in_pytorch(debugger: MethodDebugger, build: Build) -> MeasuredRun:
    """With the values that the taps would show."""
    manifest = build.record.manifest
    graph = Interpreter(build.record.reference, zeroed=manifest.uninitialized)
    names = {name for _, _, name in manifest.observed()}
    tapped = {node for node in graph.operators if node.name in names}
    calls = [
        TracedCall(
            call,
            {node.name: values[node] for node in tapped if isinstance(values[node], Tensor)},
            graph.outputs_in(values),
        )
        for call, values in zip(debugger.calls, graph.run(debugger.calls, keep=tapped), strict=True)
    ]
    exact = tuple(replace(each, arithmetic=PORTABLE) for each in manifest.instructions)
    record = replace(build.record, manifest=replace(manifest, instructions=exact, packed={}))
    return measure(record, Trace(calls), debugger.job.criteria.tolerance)


def what_is_left(lack: RuntimeNotInstalledError) -> str:
    return (
        f"{lack.backend} was not run, and only what comes before it was checked: the export, the "
        f"graph passes and any quantization. {lack} Or write the tapped program with `ettap lower "
        "MODEL --pte m.pte --etrecord m.etrecord`, run it there, and finish with `ettap analyze`."
    )
