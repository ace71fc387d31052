"""The user's lowering script, as arguments."""

import contextlib
import copy
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from executorch.exir import (
    EdgeCompileConfig,
    EdgeProgramManager,
    ExecutorchBackendConfig,
    ExecutorchProgramManager,
)
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram

from ettap import _upstream
from ettap._files import space_checked
from ettap._logs import logs_hidden
from ettap.backends import Backend, backend_of
from ettap.errors import EttapError, StageError, first_line, innermost
from ettap.partitioner_wrappers.wrapper import Wrapper
from ettap.targets.runtime import load_kernels
from ettap.targets.target import Target

if TYPE_CHECKING:
    from ettap.lowering.background import Aside

Programs = Mapping[str, ExportedProgram]
"""By the name of the method."""

_LONGEST_MESSAGE = 2000


@dataclass(frozen=True)
class Lowering:
    backend: Backend
    partitioners: Sequence[Partitioner]
    transform_passes: Any = None
    compile_config: Any = None
    backend_config: Any = None

    def __post_init__(self) -> None:
        """A wrong type would fail in every build, and look like a fault of the model's."""
        kinds = {"compile_config": EdgeCompileConfig, "backend_config": ExecutorchBackendConfig}
        for name, kind in kinds.items():
            if not isinstance(given := getattr(self, name), kind | None):
                raise EttapError(f"{name}= is an executorch.exir.{kind.__name__}; got {given!r}.")
        passes = self.transform_passes
        for each in passes.values() if isinstance(passes, Mapping) else [passes or ()]:
            if not (all(map(callable, each)) if isinstance(each, Sequence) else callable(each)):
                raise EttapError(f"transform_passes= is a list of graph passes; got {passes!r}.")

    def is_simulated_on(self, target: Target) -> bool:
        return any(backend_of(each).backend_id in target.simulated for each in self.partitioners)

    @property
    def own_build(self) -> ExecutorchProgramManager | StageError | None:
        """What the user got from exactly this lowering, if ettap saw that."""
        return None

    @property
    def has_lowered(self) -> bool:
        """Whether ettap saw the user's command take exactly these steps, and none failed."""
        return False

    @property
    def modules(self) -> list[str] | None:
        """Those that lower for its backends, if each backend can tell."""
        used = (backend_of(p) for p in self.partitioners if not isinstance(p, NoDelegate))
        homes = [backend.lowered_by for backend in (self.backend, *used)]
        return None if None in homes else sorted({name for each in homes for name in each or ()})

    def starts_from(self, programs: Programs) -> Programs:
        """The graphs that its work on `programs` begins with."""
        return programs

    def tapped_already(self, programs: Programs, tap_budget: int) -> "Aside | None":
        """The build with the default taps, if a worker was set to make it."""
        return None

    def as_arguments(self) -> "Lowering":
        """For other graphs than the model's."""
        return self

    def for_a_worker(self) -> "Lowering":
        """Without what no build needs."""
        return self

    def for_another(self, program: ExportedProgram) -> "Lowering":
        """For the model after it was quantized otherwise."""
        return self

    def before_partitioning(self, method: str, program: ExportedProgram) -> ExportedProgram:
        """The graph that the partitioners are shown."""
        idle = replace(self, partitioners=list(map(_Idle, self.partitioners)))
        edge: ExportedProgram = idle.edge({method: program}).exported_program(method)
        return edge

    def edge(self, programs: Programs) -> EdgeProgramManager:
        with lowering_stage():
            return self.backend.lower(
                {name: _upstream.with_own_tables(each) for name, each in programs.items()},
                list(self.partitioners),
                self.transform_passes,
                copy.copy(self.compile_config),
            )

    def program(self, programs: Programs) -> ExecutorchProgramManager:
        return self.emitted(self.edge(programs))

    def from_edge(self, graphs: Programs) -> ExecutorchProgramManager:
        """Only the steps from partitioning on. XNNPACK would warn that this way is outdated."""
        with lowering_stage(), logs_hidden(logging.WARNING):
            edge = _upstream.edge_manager(dict(graphs))
            for partitioner in self.partitioners:
                edge = _upstream.to_edge_transform_and_lower(partial(edge.to_backend, partitioner))
        return self.emitted(edge)

    def emitted(self, edge: EdgeProgramManager) -> ExecutorchProgramManager:
        with lowering_stage():
            return edge.to_executorch(fresh_config(self.backend_config))


def fresh_config(config: Any) -> Any:
    """A memory planner keeps what it has seen of a program."""
    if config is None:
        return None
    return replace(config, memory_planning_pass=copy.deepcopy(config.memory_planning_pass))


def does_not_lower(error: BaseException) -> StageError:
    cause = innermost(error)
    said = f"{type(cause).__name__}: {str(cause).strip()[:_LONGEST_MESSAGE]}"
    failed = StageError(f"The model does not lower ({first_line(error)}).", "lowering", said)
    failed.__cause__ = error  # Its frames may tell the node.
    return failed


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


class _Idle(Wrapper):
    """Has a graph prepared for `inner`, and delegates none of it."""

    has_partitioned = False

    def ops_to_not_decompose(self, ep: ExportedProgram) -> Any:
        ops, is_supported = self.inner.ops_to_not_decompose(ep)
        return ops, (lambda node: False) if self.has_partitioned else is_supported

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        self.has_partitioned = True
        return PartitionResult(exported_program, {})


class NoDelegate(Partitioner):  # type: ignore[misc]
    """Stands for a lowering to portable kernels alone."""

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        return PartitionResult(exported_program, {})
