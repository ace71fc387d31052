"""One method, lowered with taps."""

import contextlib
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from executorch.exir import ExecutorchProgramManager
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner
from torch.export import ExportedProgram
from torch.fx import Node

from ettap.errors import EttapWarning
from ettap.etrecord.describe import describe, snapshot_of
from ettap.etrecord.facts import LoweredProgram
from ettap.etrecord.manifest import Record
from ettap.etrecord.pte import stored
from ettap.etrecord.twins import merged_taps
from ettap.lowering.lowering import Lowering
from ettap.partitioner_wrappers.tapping import IN_BRANCHES, TappingPartitioner
from ettap.passes.selectors import Predicate, Selector
from ettap.passes.snapshot import Snapshot
from ettap.passes.thinning import DEFAULT_BUDGET


@dataclass(frozen=True)
class TapRequest:
    """Which taps a build is to have."""

    taps: Selector | Predicate | None = None
    budget: int = DEFAULT_BUDGET
    twins: Mapping[Hashable, str] = field(default_factory=dict)
    """Those that the backend makes one output with another, and so are left out."""
    refused: Set[str] = frozenset()
    """Those with which the backend fails, by the names of their nodes."""

    def on(self, lowering: Lowering) -> Lowering:
        wrappers = [_RequestedTapping(each, self) for each in lowering.partitioners]
        return replace(lowering, partitioners=wrappers)


@dataclass(frozen=True)
class TappedProgram:
    """A program with taps, and its description. The sets are those of its `Snapshot`."""

    program: LoweredProgram
    record: Record
    asked: Set[str]
    settled: Set[str]
    spared: Set[str]
    budget: int
    notices: Sequence[str] = ()
    """What the wrapper had to say of its taps."""
    branch_specs: Mapping[str, DelegationSpec] = field(default_factory=dict)
    twins: Mapping[Hashable, str] = field(default_factory=dict)
    """For `TapRequest.twins`."""
    has_new_twins: bool = False
    """If so, a runtime may bind its outputs wrongly, and it has to be built again without them."""

    @staticmethod
    def of(
        program: ExecutorchProgramManager, method: str, request: TapRequest, notices: Sequence[str]
    ) -> "TappedProgram":
        record, snapshot = describe(program, method), snapshot_of(program, method)
        assert snapshot is not None
        merged = merged_taps(program, record)
        twins = {_twin_key(n): merged[n.name] for n in snapshot.graph.nodes if n.name in merged}
        return TappedProgram(
            *(program, record, snapshot.asked, snapshot.settled, snapshot.spared, request.budget),
            notices,
            snapshot.branch_specs,
            twins={**request.twins, **twins},
            has_new_twins=not twins.keys() <= request.twins.keys(),
        )

    def stored(self) -> "TappedProgram":
        return replace(self, program=stored(self.program))


def tapped_program(
    lowering: Lowering, method: str, exported: ExportedProgram, request: TapRequest
) -> TappedProgram:
    with tap_notices(notices := list[str]()):
        program = request.on(lowering).program({method: exported})
    return TappedProgram.of(program, method, request, notices)


@contextlib.contextmanager
def tap_notices(notices: list[str]) -> Iterator[None]:
    """The wrapper's warnings are added to the list, in place of being shown."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", EttapWarning)
        yield
    for item in caught:
        if item.category is not EttapWarning:
            warnings.warn_explicit(item.message, item.category, item.filename, item.lineno)
        elif str(item.message) != IN_BRANCHES:
            notices.append(str(item.message))


class _RequestedTapping(TappingPartitioner):
    """A tapping partitioner that leaves out the taps which earlier builds have ruled out."""

    def __init__(self, inner: Partitioner, request: TapRequest) -> None:
        super().__init__(inner, request.taps, tap_budget=request.budget)
        self._twins, self._refused = request.twins, request.refused

    def bears(self, tap: Node) -> bool:
        return tap.name not in self._refused

    def twins_in(
        self, taps: list[Node], snapshot: Snapshot, tags: dict[Node, str]
    ) -> dict[str, str]:
        """Only those that a payload has shown to be one. The first stays, unless one leaves."""
        nodes = {node.name: node for node in snapshot.graph.nodes}
        chosen, keepers, found = set(taps), dict[Node, Node](), {}
        for tap in taps:
            root = tap
            while name := self._twins.get(_twin_key(root)):
                root = nodes[name]
            leaves = any(user.name not in snapshot.settled for user in root.users)
            keeper = keepers.setdefault(root, root if leaves or root in chosen else tap)
            if keeper is not tap:
                found[tap.name] = keeper.name
        return found


def _twin_key(node: Node) -> Hashable:
    """Each of several partitioners has its own snapshot, and their nodes share names."""
    return node.name, str(getattr(node.meta.get("val"), "shape", "")), len(node.graph.nodes)
