"""The manifest: which node of the reference graph each output of each instruction is."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import pydantic
from torch.export import ExportedProgram

from ettap.backends import Arithmetic, backend_for
from ettap.backends.base import PORTABLE
from ettap.errors import EttapError
from ettap.etrecord.inputs import Call
from ettap.etrecord.instructions import EmittedInstruction
from ettap.passes.graph.fusion import Groups
from ettap.passes.graph.nodes import constant_nodes
from ettap.passes.place_taps import default_placement

FORMAT_VERSION = 5
_ARITHMETIC_OF_VERSION_1 = ("dtype", "wide_products", "requantize_slack", "approximation")


@dataclass(frozen=True, kw_only=True)
class Instruction(EmittedInstruction):
    """An instruction, with the arithmetic of what computes it."""

    arithmetic: Arithmetic


@dataclass(frozen=True)
class LateRead:
    """An argument that a pass after partitioning has taken from another place than the graph's."""

    node: str
    """A copy of the value in the reference, which stands for it as this instruction reads it."""
    instruction: int
    argument: int
    value: int
    """Its index among the plan's values."""
    origin: str
    """The operator that the program takes it from."""


@dataclass(frozen=True)
class Manifest:
    """What ettap adds to an ETRecord: the instructions of one method, and their nodes."""

    method: str
    program_sha256: str
    instructions: tuple[Instruction, ...]
    uninitialized: tuple[str, ...]
    """The mutable buffers whose initial contents are not in the program."""
    handles: dict[str, int]
    """Each operator's debug handle. Names do not all survive serialization; handles do."""
    state: dict[str, int] = field(default_factory=dict)
    """Where the plan keeps each mutable buffer, as an index into its values."""
    late_reads: tuple[LateRead, ...] = ()
    skipped: tuple[str, ...] | None = None
    """The values that default taps would show, and these do not. None in version 1."""
    twins: dict[str, str] = field(default_factory=dict)
    """The values that the backend has made one with an observed value, and the name of that."""
    held: dict[str, str] = field(default_factory=dict)
    """The mutable buffers that a delegate has taken over, and its backend's id."""
    packed: dict[str, str] = field(default_factory=dict)
    """The float tensors in which delegates hand each other integers, and the dtype of those."""

    def observed(self) -> Iterator[tuple[Instruction, int, str]]:
        """Each observed value in the order of the run: its instruction, output index and node."""
        for instruction in self.instructions:
            for index, output in enumerate(instruction.outputs):
                if output.node is not None:
                    yield instruction, index, output.node

    def without(self, names: Container[str]) -> "Manifest":
        """The same program, with these values left unobserved."""

        def hide(item: Instruction) -> Instruction:
            outputs = (replace(o, node=None) if o.node in names else o for o in item.outputs)
            return replace(item, outputs=tuple(outputs))

        hidden = (name for _, _, name in self.observed() if name in names)
        skipped = (*(self.skipped or ()), *hidden)
        return replace(self, instructions=tuple(map(hide, self.instructions)), skipped=skipped)

    def to_dict(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, **asdict(self)}

    @staticmethod
    def from_dict(data: dict[str, Any]) -> "Manifest":
        if (version := data.get("version")) not in range(1, FORMAT_VERSION + 1):
            raise EttapError(
                f"This record has format version {version!r}, and this ettap reads up to "
                f"version {FORMAT_VERSION}. Upgrade ettap."
            )
        manifest = pydantic.TypeAdapter(Manifest).validate_python(data)
        if version == 1:
            return replace(manifest, instructions=tuple(map(_migrated, manifest.instructions)))
        return manifest


@dataclass(frozen=True)
class Record:
    """One method of a tapped program."""

    manifest: Manifest
    reference: ExportedProgram
    """The graph whose nodes the manifest names."""
    calls: Sequence[Call] = ()


def skipped_taps(
    reference: ExportedProgram,
    instructions: Sequence[Instruction],
    compile_specs: Mapping[int, Sequence[Any]],
) -> tuple[str, ...]:
    """The ends of fused groups that the delegates do not put out. The specs are by instruction."""
    nodes = {node.name: node for node in reference.graph.nodes}
    constants = constant_nodes(reference.graph, reference.graph_signature)
    skipped: list[str] = []
    for item in (item for item in instructions if item.kind == "delegate"):
        inside = {nodes[name]: item.name for name in item.nodes if name in nodes}
        rules = backend_for(item.name).fusion
        barred = rules.barred(reference.graph, compile_specs.get(item.id, ()))
        groups = Groups(rules, inside, constants, barred)
        shown = {output.node for output in item.outputs}
        skipped += (n.name for n in default_placement(inside, groups).taps if n.name not in shown)
    return tuple(skipped)


def _migrated(item: Instruction) -> Instruction:
    """Version 1 did not store the rules that it applied to every backend alike."""
    if item.kind == "kernel":
        return replace(item, arithmetic=PORTABLE)
    stored = {name: getattr(item.arithmetic, name) for name in _ARITHMETIC_OF_VERSION_1}
    return replace(item, arithmetic=replace(backend_for(item.name).arithmetic([]), **stored))
