"""The manifest: which node of the reference graph each output of each instruction is."""

from collections.abc import Container, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import pydantic

from ettap.backends import Arithmetic
from ettap.errors import EttapError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Output:
    node: str | None
    """None if the graph does not use this output, or it is no tensor."""
    dtype: str | None
    dim_order: tuple[int, ...]


@dataclass(frozen=True)
class Instruction:
    id: int
    kind: Literal["delegate", "kernel"]
    name: str
    """The backend's id, or the kernel's operator."""
    nodes: tuple[str, ...]
    """The nodes that it computes."""
    inputs: tuple[int | None, ...]
    """For each argument of a delegate, which input of the method it is, if any."""
    outputs: tuple[Output, ...]
    arithmetic: Arithmetic
    is_list: bool = False
    """Whether the outputs are logged as one list of tensors."""


@dataclass(frozen=True)
class Manifest:
    method: str
    program_sha256: str
    instructions: tuple[Instruction, ...]
    uninitialized: tuple[str, ...]
    """The mutable buffers whose initial contents are not in the program."""
    handles: dict[str, int]
    """Each operator's debug handle. Names do not all survive serialization; handles do."""
    state: dict[str, int] = field(default_factory=dict)
    """Where the plan keeps each mutable buffer, as an index into its values."""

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

        return replace(self, instructions=tuple(map(hide, self.instructions)))

    def to_dict(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, **asdict(self)}

    @staticmethod
    def from_dict(data: dict[str, Any]) -> "Manifest":
        if data.get("version") != FORMAT_VERSION:
            raise EttapError(
                f"This record has format version {data.get('version')!r}, and this ettap reads "
                f"version {FORMAT_VERSION}. Upgrade ettap."
            )
        return pydantic.TypeAdapter(Manifest).validate_python(data)
