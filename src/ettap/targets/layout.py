"""Which of a program's outputs are its own, and which were added to bring values home."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from ettap.etrecord.inputs import Call, shape_at
from ettap.etrecord.manifest import Manifest
from ettap.targets.raw import digest_of
from ettap.targets.results import Outputs
from ettap.targets.tensor_file import LazyTensors


@dataclass(frozen=True)
class OutputLayout:
    """The outputs that `expose_taps` has added to a program, in its order. By default, none."""

    taps: Sequence[str] = ()
    buffers: Sequence[str] = ()
    program_sha256: str = ""

    @staticmethod
    def of(manifest: Manifest) -> "OutputLayout":
        taps = [name for _, _, name in manifest.observed()]
        taps += [read.node for read in manifest.late_reads]
        return OutputLayout(taps, list(manifest.state), manifest.program_sha256)

    def outputs(self, values: Sequence[Callable[[], Any]], call: Call) -> Outputs:
        own = len(values) - len(self.taps) - 2 * len(self.buffers)
        rest = iter(values[own:])
        return Outputs(
            (read() for read in values[:own]),
            LazyTensors({name: next(rest) for name in self.taps}),
            self.program_sha256,
            LazyTensors({name: next(rest) for name in self.buffers}),
            written=LazyTensors({name: next(rest) for name in self.buffers}),
            inputs_sha256=digest_of(call),
        )

    def shapes_at(self, graph: ExportedProgram, call: Call) -> list[Sequence[int] | None]:
        by_name = {node.name: node for node in graph.graph.nodes}
        results = zip(
            graph.graph.output_node().args[0], graph.graph_signature.output_specs, strict=True
        )
        returned: list[Any] = [n for n, spec in results if spec.kind != OutputKind.BUFFER_MUTATION]
        taps, buffers = (by_name[name] for name in self.taps), [None] * 2 * len(self.buffers)
        return shape_at(graph, call, [*returned, *taps, *buffers])
