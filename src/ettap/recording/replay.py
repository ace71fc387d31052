"""A recorded lowering, made again with other partitioners."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import torch
from executorch.exir import EdgeProgramManager, ExecutorchProgramManager, to_edge
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram

from ettap import _upstream
from ettap.backends import backend_of
from ettap.backends.base import standard_lowering
from ettap.errors import StageError
from ettap.lowering.background import Aside
from ettap.lowering.lowering import (
    Lowering,
    NoDelegate,
    Programs,
    fresh_config,
    lowering_stage,
)
from ettap.lowering.recorded import RecordedLowering, Step
from ettap.partitioner_wrappers.relowering import reopened
from ettap.partitioner_wrappers.tapping import TappingPartitioner
from ettap.passes.graph.nodes import is_delegate_call

Partitioners = Mapping[str, Sequence[Partitioner]]


def replayable(recording: RecordedLowering) -> RecordedLowering:
    """Delegates that were made out of sight are opened, and each method has a partitioner."""
    edges, first = dict(recording.edges), dict[str, Partitioner]()
    for name in recording.methods:
        if name in edges and any(map(is_delegate_call, edges[name].graph.nodes)):
            edges[name], first[name] = reopened(edges[name])
        elif not recording.partitioners(name):
            first[name] = NoDelegate()

    def untapped(step: Step) -> Step:
        given = step.partitioners.items()
        inner = {name: p.inner if isinstance(p, TappingPartitioner) else p for name, p in given}
        return replace(step, partitioners=inner)

    steps = (*[Step(first)] * bool(first), *map(untapped, recording.steps))
    return replace(recording, edges=edges, steps=steps)


@contextlib.contextmanager
def _as_recorded(recording: RecordedLowering) -> Iterator[None]:
    """The partitioners passed the user's own validation, or else the user had turned that off."""
    gradients = torch.set_grad_enabled(recording.has_gradients)
    with gradients, lowering_stage(), _upstream.validation_disabled():
        yield


def replayed(
    recording: RecordedLowering, edges: Programs, partitioners: Partitioners
) -> EdgeProgramManager:
    """The steps from partitioning on, for the methods in `edges`."""
    with _as_recorded(recording):
        copies = {name: _upstream.copy_without_weights(edge) for name, edge in edges.items()}
        manager = _upstream.edge_manager(copies, recording.constant_methods)
    return continued(manager, recording, partitioners)


def continued(
    manager: EdgeProgramManager, recording: RecordedLowering, partitioners: Partitioners
) -> EdgeProgramManager:
    names = _upstream.methods_in_order(manager)
    left = {name: iter(partitioners[name]) for name in names}
    with _as_recorded(recording):
        for step in recording.steps:
            if chosen := {name: next(left[name]) for name in names if name in step.partitioners}:
                call = partial(manager.to_backend, chosen)
                is_plain = recording.is_by_to_edge
                manager = call() if is_plain else _upstream.to_edge_transform_and_lower(call)
            elif step.passes is not None:
                result = manager.transform(step.passes)
                manager = manager if step.is_dropped else result
    return manager


@dataclass(frozen=True, kw_only=True)
class Replay(Lowering):
    """Of one method. The model starts from its recorded edge graph, and others from the start."""

    recording: RecordedLowering
    method: str
    exported: ExportedProgram
    ahead: Callable[[int], Aside | None] | None = None
    """Given a budget: the tapped build that was made while the recording was."""

    @staticmethod
    def of(recording: RecordedLowering, method: str, exported: ExportedProgram) -> "Replay":
        partitioners = recording.partitioners(method)
        backend = backend_of([each for each in partitioners if not isinstance(each, NoDelegate)])
        passes = [one for given in recording.passes for one in _listed(given, method)]
        return Replay(
            backend,
            partitioners,
            passes if backend.lower is standard_lowering else None,  # Such a flow brings its own.
            recording.compile_config,
            recording.backend_config,
            recording=recording,
            method=method,
            exported=exported,
        )

    @property
    def _is_as_recorded(self) -> bool:
        is_same = list(self.partitioners) == self.recording.partitioners(self.method)
        return is_same and self.backend_config is self.recording.backend_config

    @property
    def own_build(self) -> ExecutorchProgramManager | StageError | None:
        return self.recording.outcome if self._is_as_recorded else None

    @property
    def has_lowered(self) -> bool:
        return self._is_as_recorded and not isinstance(self.recording.outcome, StageError)

    def starts_from(self, programs: Programs) -> Programs:
        edge = self._has_edge_of(programs) and self.recording.edges[self.method]
        return {self.method: edge} if edge else programs

    def tapped_already(self, programs: Programs, tap_budget: int) -> Aside | None:
        is_same = self.own_build and self._has_edge_of(programs)
        return self.ahead(tap_budget) if self.ahead and is_same else None

    def as_arguments(self) -> Lowering:
        return Lowering(*(getattr(self, field.name) for field in fields(Lowering)))

    def for_a_worker(self) -> Lowering:
        edges = {name: edge for name, edge in self.recording.edges.items() if name == self.method}
        recording = replace(self.recording, exports={}, passes=(), edges=edges, outcome=None)
        return replace(self, recording=recording, ahead=None)

    def for_another(self, program: ExportedProgram) -> Lowering:
        edges = {self.method: self.before_partitioning(self.method, program)}
        recording = replace(self.recording, edges=edges, outcome=None)
        return replace(self, recording=recording, exported=program)

    def _has_edge_of(self, programs: Programs) -> bool:
        return bool(self.recording.edges) and programs.get(self.method) is self.exported

    def before_partitioning(self, method: str, program: ExportedProgram) -> ExportedProgram:
        if self._has_edge_of({method: program}):
            return _upstream.copy_without_weights(self.recording.edges[method])
        if self.recording.is_by_to_edge:
            edge: ExportedProgram = self._to_edge({method: program})[method]
            return edge
        return self.as_arguments().before_partitioning(method, program)

    def edge(self, programs: Programs) -> EdgeProgramManager:
        if self._has_edge_of(programs):
            return self._partitioned({self.method: self.recording.edges[self.method]})
        if self.recording.is_by_to_edge:
            return self._partitioned(self._to_edge(programs))
        return super().edge(programs)

    def from_edge(self, graphs: Programs) -> ExecutorchProgramManager:
        return self.emitted(self._partitioned(graphs))

    def emitted(self, edge: EdgeProgramManager) -> ExecutorchProgramManager:
        with _as_recorded(self.recording):
            return edge.to_executorch(fresh_config(self.backend_config))

    def _partitioned(self, graphs: Programs) -> EdgeProgramManager:
        return replayed(self.recording, graphs, {self.method: self.partitioners})

    def _to_edge(self, programs: Programs) -> Programs:
        with lowering_stage():
            edge = to_edge(dict(programs), compile_config=copy.copy(self.compile_config))
            edge = edge.transform(self.transform_passes) if self.transform_passes else edge
        return {name: edge.exported_program(name) for name in programs}


def _listed(passes: Any, method: str) -> list[Any]:
    passes = passes.get(method, ()) if isinstance(passes, dict) else passes
    return list(passes) if isinstance(passes, Sequence) else [passes]
