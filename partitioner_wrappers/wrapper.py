"""What all of ettap's partitioners share."""

from collections.abc import Callable
from typing import Any

from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from torch.export import ExportedProgram

from ettap._upstream.deferred import DeferredResult
from ettap.errors import EttapError
from ettap.partitioner_wrappers.registry import registered_rules
from ettap.passes.graph.fusion import FusionRules

Specs = dict[str, DelegationSpec]


class Wrapper(Partitioner):  # type: ignore[misc]
    """A partitioner around another, which is asked everything that the wrapper does not decide."""

    def __init__(self, inner: Partitioner) -> None:
        if not isinstance(inner, Partitioner):
            name = type(self).__name__
            raise EttapError(
                f"{name} wraps one Partitioner instance, not {inner!r}. Write "
                f"{name}(XnnpackPartitioner(), ...), and wrap each one of a list by itself."
            )
        super().__init__(getattr(inner, "spec", {}))
        self.inner = inner

    def rules_for(self, backend_id: str) -> FusionRules:
        """What the backend fuses. A subclass may know better than its file in `ettap.backends`."""
        return registered_rules(backend_id)

    def ops_to_not_decompose(self, ep: ExportedProgram) -> Any:
        return self.inner.ops_to_not_decompose(ep)

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> Any:
        return self.inner.transform_for_pre_decomposition(exported_program)


def unwrapped(partitioner: Partitioner) -> Partitioner:
    """The backend's own."""
    return unwrapped(partitioner.inner) if isinstance(partitioner, Wrapper) else partitioner


def amended(
    result: PartitionResult,
    edit: Callable[[ExportedProgram, Specs], Specs],
    with_weights: Callable[[ExportedProgram], None] = lambda program: None,
) -> PartitionResult:
    """`result`, as `edit` leaves it once `to_backend` has checked that the graph is unchanged.

    `with_weights` is called after that, the last time with real weights in place of the fake ones.
    """
    program = result.tagged_exported_program
    return DeferredResult(
        program, lambda: edit(program, result.partition_tags), lambda: with_weights(program)
    )


def is_amended(result: PartitionResult) -> bool:
    return isinstance(result, DeferredResult)
