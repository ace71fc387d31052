"""The tapping partitioner of a diagnosis, which knows what its earlier builds have shown."""

from collections.abc import Callable, Hashable, Mapping

from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram
from torch.fx import Node

from ettap import _upstream
from ettap.partitioner_wrappers.tapping import TappingPartitioner
from ettap.partitioner_wrappers.wrapper import amended
from ettap.passes.selectors import Predicate, Selector
from ettap.passes.snapshot import Snapshot, find_snapshot


class BuildersWrapper(TappingPartitioner):
    """Leaves out `twins`, and shows each snapshot to `on_snapshot` once it has real weights."""

    def __init__(
        self,
        inner: Partitioner,
        taps: Selector | Predicate | None,
        tap_budget: int,
        twins: Mapping[Hashable, str],
        on_snapshot: Callable[[Snapshot], None],
    ) -> None:
        super().__init__(inner, taps, tap_budget=tap_budget)
        self._twins, self._on_snapshot = twins, on_snapshot

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        def with_weights(program: ExportedProgram) -> None:
            if snapshot := find_snapshot(program.graph):
                snapshot.adopt_weights(program.state_dict)
                if not any(map(_upstream.is_fake, snapshot.state_dict.values())):
                    self._on_snapshot(snapshot)

        return amended(super().partition(exported_program), lambda _, specs: specs, with_weights)

    def twins_in(self, snapshot: Snapshot, taps: list[Node]) -> dict[str, str]:
        """Of each set of taps that are one, the first stays; or none, if one leaves anyway."""
        nodes = {node.name: node for node in snapshot.graph.nodes}
        chosen, keepers, found = set(taps), dict[Node, Node](), {}
        for tap in taps:
            root = tap
            while name := self._twins.get(twin_key(root)):
                root = nodes[name]
            leaves = any(user.name not in snapshot.settled for user in root.users)
            keeper = keepers.setdefault(root, root if leaves or root in chosen else tap)
            if keeper is not tap:
                found[tap.name] = keeper.name
        return found


def twin_key(node: Node) -> Hashable:
    """A partitioner is not told which method it is given, and methods share their nodes' names."""
    return node.name, str(getattr(node.meta.get("val"), "shape", "")), len(node.graph.nodes)
