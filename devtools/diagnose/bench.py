"""Lowering and running one model, as often as a diagnosis needs."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from executorch.exir import ExecutorchProgramManager
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram

from ettap import _upstream
from ettap.backends import Backend
from ettap.devtools.diagnose.examination import Examination
from ettap.devtools.diagnose.metrics import Tolerance
from ettap.devtools.diagnose.subject import Subject
from ettap.devtools.record.describe import describe
from ettap.devtools.record.inputs import Call
from ettap.devtools.record.manifest import Manifest
from ettap.devtools.run.results import Outputs
from ettap.devtools.run.session import Session, Target
from ettap.errors import EttapError, EttapWarning, first_line
from ettap.partitioner_wrappers.tapping import TappingPartitioner
from ettap.passes.selectors import Predicate, Selector
from ettap.passes.snapshot import Snapshot


def load_quantized_kernels() -> None:
    """Portable quantize and dequantize kernels are emitted only if their library is loaded."""
    with contextlib.suppress(ImportError):
        import executorch.kernels.quantized  # noqa: F401


@dataclass(frozen=True)
class Lowering:
    """The user's lowering script, as arguments."""

    backend: Backend
    partitioners: Sequence[Partitioner]
    transform_passes: Any = None
    compile_config: Any = None
    backend_config: Any = None


@dataclass(frozen=True)
class TappedBuild:
    program: ExecutorchProgramManager
    manifest: Manifest
    reference: ExportedProgram
    snapshot: Snapshot
    notices: list[str]
    target: Target

    def run(self, *runs: list[Call]) -> list[list[Outputs]]:
        """Each run loads the program afresh, and brings the taps home as outputs."""
        with Session(self.program, "forward", self.target) as session:
            session.learn(self.manifest, self.reference)
            session.expose()
            return [session.call(calls) for calls in runs]


class Bench:
    """Counts its builds. After the first, they start from the edge graph that it left."""

    def __init__(
        self,
        subject: Subject,
        lowering: Lowering,
        target: Target,
        tolerance: Tolerance | None,
        progress: Callable[[str], None],
    ) -> None:
        self.builds = 0
        self.progress = progress
        self._subject = subject
        self._lowering = lowering
        self._target = target
        self._tolerance = tolerance
        self._edge: Snapshot | None = None

    def tapped(self, taps: Selector | Predicate | None) -> TappedBuild:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", EttapWarning)
            program = self._lower(
                [TappingPartitioner(p, taps) for p in self._lowering.partitioners]
            )
        for other in caught:
            if other.category is not EttapWarning:
                warnings.warn_explicit(other.message, other.category, other.filename, other.lineno)
        described = describe(program, "forward")
        # With several partitioners the last snapshot is a graph that was cut up and joined again.
        if self._edge is None and len(self._lowering.partitioners) == 1:
            self._edge = described.snapshot
        notices = [str(item.message) for item in caught if item.category is EttapWarning]
        return TappedBuild(
            program,
            described.manifest,
            described.reference,
            described.snapshot,
            notices,
            self._target,
        )

    def untapped_outputs(self, like: TappedBuild) -> list[Outputs]:
        program = self._lower(list(self._lowering.partitioners))
        with Session(program, "forward", self._target) as session:
            session.learn(like.manifest, like.reference)
            return session.call(self._subject.calls)

    def examine(self, build: TappedBuild, outputs: list[Outputs] | None = None) -> Examination:
        calls = self._subject.calls
        outputs = outputs or build.run(calls)[0]
        taps = [call.taps for call in outputs]
        return Examination(build.manifest, build.reference, calls, taps, outputs, self._tolerance)

    def _lower(self, partitioners: list[Partitioner]) -> ExecutorchProgramManager:
        load_quantized_kernels()
        self.builds += 1
        lowering = self._lowering
        try:
            if self._edge is None:
                edge = lowering.backend.lower(
                    self._subject.exported,
                    partitioners,
                    lowering.transform_passes,
                    copy.copy(lowering.compile_config),
                )
            else:
                edge = _upstream.edge_manager(self._edge.program()).to_backend(partitioners[0])
            return edge.to_executorch(lowering.backend_config)
        except EttapError:
            raise
        except Exception as error:
            raise EttapError(
                f"The model does not lower ({first_line(error)}). Check whether it lowers without "
                "ettap; if it does, choose fewer taps with taps=."
            ) from error
