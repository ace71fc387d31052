"""The user's lowering script, as arguments."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from executorch.exir import (
    EdgeCompileConfig,
    EdgeProgramManager,
    ExecutorchBackendConfig,
    ExecutorchProgramManager,
)
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram

from ettap import _upstream
from ettap.backends import Backend, backend_of
from ettap.devtools.run.target import Target
from ettap.errors import EttapError, StageError, first_line, innermost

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

    def edge(self, programs: Programs) -> EdgeProgramManager:
        with _lowering():
            return self.backend.lower(
                dict(programs),
                list(self.partitioners),
                self.transform_passes,
                copy.copy(self.compile_config),
            )

    def program(self, programs: Programs) -> ExecutorchProgramManager:
        return self._emitted(self.edge(programs))

    def from_edge(self, graphs: Programs) -> ExecutorchProgramManager:
        """Only the steps from partitioning on."""
        with _lowering():
            edge = _upstream.edge_manager(dict(graphs))
            for partitioner in self.partitioners:
                edge = edge.to_backend(partitioner)
        return self._emitted(edge)

    def _emitted(self, edge: EdgeProgramManager) -> ExecutorchProgramManager:
        with _lowering():
            return edge.to_executorch(self.backend_config)


@contextlib.contextmanager
def _lowering() -> Iterator[None]:
    # Portable quantize and dequantize kernels are emitted only if their library is loaded.
    with contextlib.suppress(ImportError):
        import executorch.kernels.quantized  # noqa: F401
    try:
        yield
    except EttapError:
        raise
    except Exception as error:
        cause = innermost(error)
        said = f"{type(cause).__name__}: {str(cause).strip()[:_LONGEST_MESSAGE]}"
        raise StageError(
            f"The model does not lower ({first_line(error)}).", "lowering", said
        ) from error
