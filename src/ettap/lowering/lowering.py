"""The one way to a build: a recorded lowering, made again with other partitioners or graphs."""

import contextlib
import copy
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from executorch.exir import EdgeProgramManager, ExecutorchProgramManager, to_edge
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram
from torch.fx.passes.infra.pass_manager import PassManager

from ettap import _upstream
from ettap._files import space_checked
from ettap._logs import logs_hidden
from ettap.backends import Backend, backend_of, backend_of_kernel
from ettap.backends.base import standard_lowering
from ettap.errors import CannotLowerError, EttapError, StageError
from ettap.etrecord.facts import LoweredProgram
from ettap.lowering.failure import does_not_lower
from ettap.lowering.recorded import Programs, RecordedLowering, Step
from ettap.partitioner_wrappers.relowering import reopened
from ettap.partitioner_wrappers.tapping import TappingPartitioner
from ettap.partitioner_wrappers.wrapper import Wrapper
from ettap.passes.graph.nodes import is_delegate_call, qualified_name
from ettap.targets.runtime import load_kernels
from ettap.targets.target import Target

Partitioners = Mapping[str, Sequence[Partitioner]]
"""By the name of the method."""


@dataclass(frozen=True)
class Lowering:
    """How one method is lowered.

    The recorded model starts from the graph that its first partitioner was shown, and takes the
    recorded steps. Any other graph, such as a part of that model, starts from the beginning.
    """

    backend: Backend
    partitioners: Sequence[Partitioner]
    transform_passes: Any = None
    compile_config: Any = None
    backend_config: Any = None
    recorded: RecordedLowering | None = None
    method: str = "forward"
    exported: ExportedProgram | None = None
    """The program that the recorded edge graph was made of."""

    @staticmethod
    def of(recorded: RecordedLowering, method: str, exported: ExportedProgram) -> "Lowering":
        """`recorded` must be `replayable`."""
        partitioners = recorded.partitioners(method)
        backend = backend_of([each for each in partitioners if not isinstance(each, NoDelegate)])
        passes = [one for given in recorded.passes for one in _listed(given, method)]
        configs = recorded.compile_config, recorded.backend_config
        return Lowering(backend, partitioners, passes or None, *configs, recorded, method, exported)

    @staticmethod
    def by_default(backend: Backend, partitioners: Sequence[Partitioner]) -> "Lowering":
        """With the passes and the config that go with the backend's default partitioner."""
        passes = list(backend.passes()) or None
        return Lowering(backend, partitioners, passes, backend.compile_config())

    def is_simulated_on(self, target: Target) -> bool:
        return any(backend_of(each).backend_id in target.simulated for each in self.partitioners)

    @property
    def is_as_recorded(self) -> bool:
        if self.recorded is None:
            return False
        is_same = list(self.partitioners) == self.recorded.partitioners(self.method)
        return is_same and self.backend_config is self.recorded.backend_config

    @property
    def own_build(self) -> LoweredProgram | StageError | None:
        """What the user got from exactly this lowering, if ettap saw that."""
        return self.recorded.outcome if self.recorded and self.is_as_recorded else None

    @property
    def has_lowered(self) -> bool:
        """Whether ettap saw exactly these steps being taken, and none failed."""
        was_seen = self.is_as_recorded and bool(self.recorded and self.recorded.number)
        return was_seen and not isinstance(self.own_build, StageError)

    @property
    def obstacle(self) -> str:
        """Why nothing can be lowered, if so."""
        return self.recorded.obstacle if self.recorded else ""

    @property
    def modules(self) -> list[str] | None:
        """Those that lower for its backends, if each backend can tell."""
        used = (backend_of(p) for p in self.partitioners if not isinstance(p, NoDelegate))
        homes = [backend.lowered_by for backend in (self.backend, *used)]
        return None if None in homes else sorted({name for each in homes for name in each or ()})

    def as_arguments(self) -> "Lowering":
        """For other graphs than the model's: one call of the backend's flow, and no later step."""
        recorded = self.recorded and replace(self.recorded, edges={}, outcome=None, number=0)
        recorded = recorded and replace(recorded, is_by_to_edge=False, steps=(), tapped={})
        return replace(self, recorded=recorded, exported=None)

    def for_a_worker(self) -> "Lowering":
        """Without what no build needs."""
        if self.recorded is None:
            return self
        edges = {name: edge for name, edge in self.recorded.edges.items() if name == self.method}
        empty: Any = {"exports": {}, "passes": (), "calls": {}, "tapped": {}, "outcome": None}
        return replace(self, recorded=replace(self.recorded, edges=edges, **empty))

    def for_another(self, program: ExportedProgram) -> "Lowering":
        """For the model after it was quantized otherwise."""
        assert self.recorded is not None
        edges = {self.method: self.before_partitioning(self.method, program)}
        recorded = replace(
            self.recorded, edges=edges, outcome=None, tapped={}, has_other_edges=True
        )
        return replace(self, recorded=recorded, exported=program)

    def recorded_edge(self, program: ExportedProgram | None) -> ExportedProgram | None:
        is_recorded = self.recorded and program is self.exported
        return self.recorded.edges.get(self.method) if self.recorded and is_recorded else None

    def before_partitioning(self, method: str, program: ExportedProgram) -> ExportedProgram:
        """The graph that the partitioners are shown."""
        if (edge := self.recorded_edge(program)) is not None:
            return _upstream.copy_without_weights(edge)
        if self.recorded and self.recorded.is_by_to_edge:
            with self._stage():
                made = to_edge({method: program}, compile_config=copy.copy(self.compile_config))
                made = made.transform(self.transform_passes) if self.transform_passes else made
        else:
            idle = list(map(_IdlePartitioner, self.partitioners))
            made = replace(self, partitioners=idle).edge({method: program})
        graph: ExportedProgram = made.exported_program(method)
        return graph

    def edge(self, programs: Programs) -> EdgeProgramManager:
        """All steps but `to_executorch`."""
        edge = self.recorded_edge(programs.get(self.method))
        if edge is not None:
            return self.partitioned({self.method: edge})
        if self.recorded and self.recorded.is_by_to_edge:
            return self.partitioned(
                {n: self.before_partitioning(n, p) for n, p in programs.items()}
            )
        with self._stage():
            return self.backend.lower(
                {name: _upstream.with_own_tables(each) for name, each in programs.items()},
                list(self.partitioners),
                self.transform_passes,
                copy.copy(self.compile_config),
            )

    def program(self, programs: Programs) -> ExecutorchProgramManager:
        return self.emitted(self.edge(programs))

    def from_edge(self, graphs: Programs) -> ExecutorchProgramManager:
        """Only the steps from partitioning on."""
        return self.emitted(self.partitioned(graphs))

    def partitioned(
        self, graphs: Programs, partitioners: Partitioners | None = None
    ) -> EdgeProgramManager:
        """By default each of the edge graphs gets this lowering's partitioners."""
        constants = self.recorded.constant_methods if self.recorded else None
        with self._stage():
            copies = {name: _upstream.copy_without_weights(edge) for name, edge in graphs.items()}
            manager = _upstream.edge_manager(copies, constants)
        return self.continued(manager, partitioners)

    def continued(
        self, manager: EdgeProgramManager, partitioners: Partitioners | None = None
    ) -> EdgeProgramManager:
        """The recorded steps, from where `manager` is.

        The partitioners have passed the user's own validation, or else that was turned off. XNNPACK
        would warn that calling `to_backend` is outdated.
        """
        names = _upstream.methods_in_order(manager)
        left = {n: iter(partitioners[n] if partitioners else self.partitioners) for n in names}
        steps = self.recorded.steps if self.recorded else ()
        with self._stage(), _upstream.validation_disabled(), logs_hidden(logging.WARNING):
            for step in steps or [Step(dict.fromkeys(names, p)) for p in self.partitioners]:
                if chosen := {n: next(left[n]) for n in names if n in step.partitioners}:
                    call = partial(manager.to_backend, chosen)
                    is_plain = self.recorded and self.recorded.is_by_to_edge
                    manager = call() if is_plain else _upstream.to_edge_transform_and_lower(call)
                elif step.passes is not None:
                    result = manager.transform(step.passes)
                    manager = manager if step.is_dropped else result
        return manager

    def emitted(self, edge: EdgeProgramManager) -> ExecutorchProgramManager:
        with self._stage():
            for name in edge.methods:
                self.backend.before_emitting(edge.exported_program(name))
            return edge.to_executorch(fresh_config(self.backend_config))

    @contextlib.contextmanager
    def _stage(self) -> Iterator[None]:
        if self.obstacle:
            raise CannotLowerError(f"It would take a further build. {self.obstacle}")
        surroundings = self.recorded.surroundings() if self.recorded else contextlib.nullcontext()
        with lowering_stage(), surroundings:
            yield


def whole_program(
    recorded: RecordedLowering, lowerings: Mapping[str, Lowering]
) -> ExecutorchProgramManager:
    """One program of all the recorded methods, with `lowerings` in place of their own."""
    edges, partitioners = (
        dict(recorded.edges),
        {n: recorded.partitioners(n) for n in recorded.methods},
    )
    for name, own in lowerings.items():
        assert own.exported is not None
        edges[name], partitioners[name] = (
            own.before_partitioning(name, own.exported),
            [*own.partitioners],
        )
    first = next(iter(lowerings.values()))
    return first.emitted(first.partitioned(edges, partitioners))


def replayable(recorded: RecordedLowering) -> RecordedLowering:
    """With a partitioner for each method, without taps, and with no delegate in its edge graphs."""
    edges, first = dict(recorded.edges), dict[str, Partitioner]()
    for name in recorded.methods:
        if name in edges and any(map(is_delegate_call, edges[name].graph.nodes)):
            edges[name], first[name] = reopened(edges[name])  # They were made out of sight.
        elif not recorded.partitioners(name):
            first[name] = _in_place_of_none(edges.get(name))

    def untapped(step: Step) -> Step:
        given = step.partitioners.items()
        inner = {name: p.inner if isinstance(p, TappingPartitioner) else p for name, p in given}
        return replace(step, partitioners=inner)

    steps = (*[Step(first)] * bool(first), *map(untapped, recorded.steps))
    used = (p for step in steps for p in step.partitioners.values())
    # Such a flow, as QNN's, brings its own passes, and they belong to one program.
    flows = (backend for backend in map(backend_of, used) if not backend.kernels)
    has_own_flow = any(backend.lower is not standard_lowering for backend in flows)
    return replace(
        recorded, edges=edges, steps=steps, passes=() if has_own_flow else recorded.passes
    )


def _in_place_of_none(edge: ExportedProgram | None) -> Partitioner:
    """A backend without a delegate shows only in its kernels."""
    used = (backend_of_kernel(qualified_name(node)) for node in (edge.graph.nodes if edge else ()))
    backend = next(filter(None, used), None)
    return backend.partitioner(True) if backend and backend.partitioner else NoDelegate()


def fresh_config(config: Any) -> Any:
    """A memory planner keeps what it has seen of a program."""
    if config is None:
        return None
    return replace(config, memory_planning_pass=copy.deepcopy(config.memory_planning_pass))


@contextlib.contextmanager
def lowering_stage() -> Iterator[None]:
    load_kernels()
    try:
        with space_checked():
            yield
    except EttapError:
        raise
    except Exception as error:
        raise does_not_lower(error) from error


class _IdlePartitioner(Wrapper):
    """A partitioner that has a graph prepared for `inner`, and delegates none of it."""

    has_partitioned = False

    def ops_to_not_decompose(self, ep: ExportedProgram) -> Any:
        ops, is_supported = self.inner.ops_to_not_decompose(ep)
        return ops, (lambda node: False) if self.has_partitioned else is_supported

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        self.has_partitioned = True
        return PartitionResult(exported_program, {})


class NoDelegate(Partitioner):  # type: ignore[misc]
    """A partitioner that stands for a lowering to portable kernels alone."""

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        return PartitionResult(exported_program, {})


def _listed(passes: Any, method: str) -> list[Any]:
    passes = passes.get(method, ()) if isinstance(passes, dict) else passes
    if not isinstance(passes, Sequence | PassManager):  # A manager of passes on whole programs.
        passes = getattr(passes, "passes", passes)
    return list(passes) if isinstance(passes, Sequence) else [passes]
