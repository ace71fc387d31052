"""What only a program's lowering knows of it, and a program that is stored with those facts."""

import hashlib
import io
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

from executorch.exir import ExecutorchProgramManager, schema
from executorch.exir.error import InternalError
from executorch.exir.memory_planning import Verifier
from torch import Tensor

from ettap._upstream.pte_header import read_pte_head
from ettap.backends import Backend, backend_for
from ettap.errors import first_line
from ettap.passes.graph.nodes import all_operators, is_delegate_call
from ettap.passes.snapshot import lowered_module


@dataclass(frozen=True)
class StoredFacts:
    """The attributes of `LoweringFacts`, as data."""

    delegate_map: dict[Any, Any]
    planned_buffers: list[str]
    overlaps_live_values: bool
    operators: list[str] | str
    compiled_from: dict[str, bytes]


class LoweringFacts:
    """What the lowering of one method can tell, and its .pte cannot. Each is found when asked."""

    def __init__(self, program: ExecutorchProgramManager, method: str) -> None:
        self._emitted = program.exported_program(method)
        self.delegate_map = program.delegate_map[method]
        self.planned_buffers = list(self._emitted.graph_signature.buffers)

    @property
    def overlaps_live_values(self) -> bool:
        """Whether the memory plan is unsound. Lowering checks that only when it logs at DEBUG."""
        graph, signature = self._emitted.graph_module, self._emitted.graph_signature
        try:
            Verifier(graph, False, False, False, signature).verify_storage_reuse()
        except InternalError as error:
            return "storage overlap" in str(error)
        return False

    @property
    def operators(self) -> list[str] | str:
        """Those that the delegates were compiled to; or why their payloads cannot be read."""
        try:
            payloads = [b.read_payload(each) for b, each in self._delegates() if b.read_payload]
        except Exception as error:  # A payload for another device may not open here.
            return first_line(error)
        return [name for payload in payloads for name in payload.operators()]

    @property
    def compiled_from(self) -> dict[str, bytes]:
        """What a simulator loads in place of a payload, by the SHA-256 of that payload."""
        return {
            hashlib.sha256(each.processed_bytes).hexdigest(): backend.compiled_from(each)
            for backend, each in self._delegates()
            if backend.compiled_from
        }

    def _delegates(self) -> list[tuple[Backend, Any]]:
        calls = filter(is_delegate_call, all_operators(self._emitted.graph_module))
        return [(backend_for(each.backend_id), each) for each in map(lowered_module, calls)]

    def stored(self) -> StoredFacts:
        return StoredFacts(**{name: getattr(self, name) for name in StoredFacts.__annotations__})


@dataclass(frozen=True, eq=False)
class StoredProgram:
    """A program apart from its lowering. It is written as an `ExecutorchProgramManager` is."""

    pte: Tensor
    ptd: Tensor | None
    """All its external weights, as one file."""
    facts: dict[str, StoredFacts]
    """By method."""

    @property
    def methods(self) -> set[str]:
        return set(self.facts)

    @property
    def buffer(self) -> bytes:
        return self.pte.numpy().tobytes()

    @cached_property
    def executorch_program(self) -> schema.Program:
        return read_pte_head(io.BytesIO(self.pte.numpy().data))

    def write_to_file(self, file: Any) -> None:
        file.write(self.pte.numpy().data)

    def write_tensor_data_to_file(self, folder: str) -> None:
        if self.ptd is not None:
            Path(folder, "model.ptd").write_bytes(self.ptd.numpy().data)


LoweredProgram: TypeAlias = ExecutorchProgramManager | StoredProgram


def facts_of(program: LoweredProgram, method: str) -> LoweringFacts | StoredFacts:
    is_stored = isinstance(program, StoredProgram)
    return program.facts[method] if is_stored else LoweringFacts(program, method)


def changed_operators(before: Iterable[str], after: Iterable[str]) -> str:
    """Such as "adds 2 mul, drops 1 rms_norm"; empty if they are the same operators."""
    old, new = Counter(before), Counter(after)
    changes = (("adds", new - old), ("drops", old - new))
    return ", ".join(f"{verb} {n} {name}" for verb, ops in changes for name, n in ops.items())
