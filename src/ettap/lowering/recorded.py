"""What is kept of an export. Weights are shared with the user's; what may change is copied."""

import copy
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from executorch.exir import ExecutorchProgramManager
from executorch.exir.backend.partitioner import Partitioner
from torch import Tensor, nn
from torch.export import ExportedProgram

from ettap import _upstream
from ettap._upstream import pytree
from ettap.errors import StageError
from ettap.lowering.lowering import Programs
from ettap.model.exported import derived_weights


@dataclass
class Pt2eCalibration:
    """A model's way from `prepare_pt2e` to `convert_pt2e`."""

    graph: Any
    quantizer: Any
    calibration: list[Any] | None = field(default_factory=list)
    """None if it was too much to keep."""
    fold_quantize: bool = True


@dataclass(frozen=True)
class QuantizationOrigin:
    """What is known of a quantized module."""

    in_float: nn.Module
    pt2e: Pt2eCalibration | None = None
    weights: Mapping[str, tuple[str, Tensor]] = field(default_factory=dict)
    """Those that `quantize_` made, by layer, each with the name that it knew the layer by."""


@dataclass(frozen=True)
class Export:
    """One method before lowering."""

    program: ExportedProgram
    module: nn.Module | None = None
    origin: QuantizationOrigin | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The other arguments of `torch.export.export`."""
    buffer_addresses: Mapping[str, int] = field(default_factory=dict)
    """Those of the user's own buffers, of which `program` has copies."""


@dataclass(frozen=True)
class Step:
    """A call of `to_backend`, or else of `transform`."""

    partitioners: Mapping[str, Partitioner] = field(default_factory=dict)
    passes: Any = None
    is_dropped: bool = False
    """Whether the user went on without its result. Passes may still have worked in place."""


@dataclass(frozen=True)
class RecordedLowering:
    """One lowering, as far as it has come."""

    exports: Mapping[str, Export]
    compile_config: Any = None
    passes: tuple[Any, ...] = ()
    """The argument of each `transform` before partitioning."""
    is_by_to_edge: bool = True
    edges: Programs = field(default_factory=dict)
    """As the first partitioner was shown them. There are none if it failed before that."""
    number: int = 0
    """How many lowerings had come that far, with this one."""
    checksum: int = 0
    constant_methods: Any = None
    has_gradients: bool = True
    """Whether they were enabled. A flag of each tensor in the program follows that."""
    steps: tuple[Step, ...] = ()
    backend_config: Any = None
    outcome: ExecutorchProgramManager | StageError | None = None

    @property
    def methods(self) -> list[str]:
        return list(self.edges or self.exports)

    def partitioners(self, method: str) -> list[Partitioner]:
        return [step.partitioners[method] for step in self.steps if method in step.partitioners]


def by_method(given: Any, methods: Iterable[str]) -> dict[str, Any]:
    return dict(given) if isinstance(given, dict) else dict.fromkeys(methods, given)


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta


def _stand_ins(weights: Iterable[Any], state: Iterable[Any]) -> dict[int, Any]:
    """`model.half()` and its like put other data into the same tensor object."""
    shared = {id(t): copy.copy(t) if _is_plain(t) else t for t in weights}
    return shared | {id(t): t.detach().clone() for t in state if _is_plain(t)}


def kept_program(program: ExportedProgram, *, is_functional: bool = False) -> ExportedProgram:
    stored, signature = {**program.state_dict, **program.constants}, program.graph_signature
    written = signature.buffers_to_mutate.values() if is_functional else signature.buffers
    state = [*map(stored.get, written), *pytree.tree_leaves(program.example_inputs)]
    return _upstream.copy_without_weights(program, _stand_ins(stored.values(), state))


def kept_module(
    module: nn.Module, instead: Mapping[int, nn.Module] | None = None
) -> nn.Module | None:
    """With `instead` for the submodules of those ids. None if it cannot be copied."""
    memo = _stand_ins(module.parameters(), module.buffers()) | derived_weights(module)
    try:
        return copy.deepcopy(module, memo | {**(instead or {})})
    except Exception:
        return None


def checksum_of(programs: Sequence[ExportedProgram]) -> int:
    total = 0
    for program in programs:
        for tensor in filter(
            _is_plain, (*program.state_dict.values(), *program.constants.values())
        ):
            flat = tensor.detach().cpu().contiguous().view(-1)
            total = zlib.crc32(flat.view(torch.uint8).numpy() if len(flat) else b"", total)
    return total
