"""The recording of a model that was given with options: ettap lowers it as a script would."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig
from torch.export import ExportedProgram

from ettap.errors import EttapError, StageError
from ettap.etrecord.facts import LoweredProgram
from ettap.lowering.background import BackgroundBuild, is_worth_it
from ettap.lowering.lowering import Lowering, replayable
from ettap.lowering.recorded import Export, Programs, RecordedLowering, Step
from ettap.lowering.tapped import TapRequest
from ettap.recording.exports import Exports
from ettap.recording.watcher import Watcher


def planned_lowering(programs: Programs, lowering: Lowering) -> RecordedLowering:
    """The steps of a stock lowering, none of which is taken yet."""
    _check_types(lowering)
    return RecordedLowering(
        {name: Export(program) for name, program in programs.items()},
        lowering.compile_config,
        () if lowering.transform_passes is None else (lowering.transform_passes,),
        is_by_to_edge=False,
        steps=tuple(Step(dict.fromkeys(programs, each)) for each in lowering.partitioners),
        backend_config=lowering.backend_config,
    )


def watched_lowering(
    planned: RecordedLowering, lowering: Lowering, request: TapRequest, stack: contextlib.ExitStack
) -> tuple[RecordedLowering, BackgroundBuild | None]:
    """Take those steps. Meanwhile a worker may make the tapped builds; it ends with `stack`."""
    programs = {name: export.program for name, export in planned.exports.items()}
    outcome: LoweredProgram | StageError
    with (watcher := _StockWatcher(planned, request, stack)).watching():
        try:
            outcome = lowering.program(programs)
        except StageError as error:
            outcome = error
    return replace(watcher.recorded, outcome=outcome), watcher.background


class _GivenPrograms(Exports):
    """In place of `Exports`, where the exported programs are at hand and need no copy."""

    def hooks(self) -> dict[str, Any]:
        return {}

    def behind(self, program: ExportedProgram) -> Export:
        return Export(program)


class _StockWatcher(Watcher):
    """Adds the edge graphs to a lowering whose steps are known beforehand."""

    def __init__(
        self, planned: RecordedLowering, request: TapRequest, stack: contextlib.ExitStack
    ) -> None:
        super().__init__(_GivenPrograms())
        self.recorded, self._request, self._stack = planned, request, stack
        self.background: BackgroundBuild | None = None

    def shown(self, recording: RecordedLowering) -> None:
        if self.recorded.edges:
            return
        self.recorded = replace(self.recorded, edges=recording.edges, number=1)
        if is_worth_it(begun := replayable(self.recorded)):
            build = BackgroundBuild(begun, self._request, in_a_fork=False)
            self.background = self._stack.enter_context(build)
            build.tell(replace(begun, steps=()))


def _check_types(lowering: Lowering) -> None:
    """A wrong type would fail in every build, and look like a fault of the model's."""
    kinds = {"compile_config": EdgeCompileConfig, "backend_config": ExecutorchBackendConfig}
    for name, kind in kinds.items():
        if not isinstance(given := getattr(lowering, name), kind | None):
            raise EttapError(f"{name}= is an executorch.exir.{kind.__name__}; got {given!r}.")
    passes = lowering.transform_passes
    for each in passes.values() if isinstance(passes, Mapping) else [passes or ()]:
        if not (all(map(callable, each)) if isinstance(each, Sequence) else callable(each)):
            raise EttapError(f"transform_passes= is a list of graph passes; got {passes!r}.")
