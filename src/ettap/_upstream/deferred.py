"""A moment at which a partitioner may edit its graph, which `to_backend` does not offer."""

from collections.abc import Callable

from executorch.exir.backend.partitioner import DelegationSpec, PartitionResult
from torch.export import ExportedProgram

__all__ = ["DeferredResult"]


class DeferredResult(PartitionResult):  # type: ignore[misc]
    """A result that edits its graph when `partition_tags` is first read.

    `to_backend` asserts that a partitioner leaves the graph alone, and reads the tags only after
    that check. Upstream does not promise this order, so the manifest checks that each tap arrived.
    The real weights are put in between its first read and its second.
    """

    def __init__(
        self,
        program: ExportedProgram,
        edit: Callable[[], dict[str, DelegationSpec]],
        on_each_read: Callable[[], None],
    ) -> None:
        self.tagged_exported_program = program
        self._edit = edit
        self._on_each_read = on_each_read
        self._specs: dict[str, DelegationSpec] | None = None

    @property
    def partition_tags(self) -> dict[str, DelegationSpec]:
        if self._specs is None:
            self._specs = self._edit()
        self._on_each_read()
        return self._specs
