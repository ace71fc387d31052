"""What all of ettap's partitioners share."""

from collections.abc import Callable
from typing import Any

from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from torch.export import ExportedProgram

from ettap.errors import EttapError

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

    def ops_to_not_decompose(self, ep: ExportedProgram) -> Any:
        return self.inner.ops_to_not_decompose(ep)

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> Any:
        return self.inner.transform_for_pre_decomposition(exported_program)


def unwrapped(partitioner: Partitioner) -> Partitioner:
    """The backend's own."""
    return unwrapped(partitioner.inner) if isinstance(partitioner, Wrapper) else partitioner


class DeferredResult(PartitionResult):  # type: ignore[misc]
    """A result that edits its graph when `partition_tags` is first read.

    `to_backend` asserts that a partitioner leaves the graph alone, and reads the tags only after
    that check. Upstream does not promise this order, so the manifest checks that each tap arrived.
    """

    def __init__(
        self,
        program: ExportedProgram,
        edit: Callable[[], Specs],
        on_each_read: Callable[[], None] = lambda: None,
    ) -> None:
        self.tagged_exported_program = program
        self._edit = edit
        self._on_each_read = on_each_read
        self._specs: Specs | None = None

    @property
    def partition_tags(self) -> Specs:
        if self._specs is None:
            self._specs = self._edit()
        self._on_each_read()
        return self._specs
