"""One lowering as it was recorded. It shares the user's weights, and copies what may change."""

import contextlib
import copy
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from executorch.exir.backend.partitioner import Partitioner
from torch import Tensor, nn
from torch.export import ExportedProgram

from ettap import _upstream
from ettap._upstream import pytree
from ettap.errors import StageError
from ettap.etrecord.facts import LoweredProgram
from ettap.etrecord.inputs import Call
from ettap.model.exported import derived_weights
from ettap.workers.serializer import is_plain
from ettap.workers.users_code import Patch, patched

if TYPE_CHECKING:
    from ettap.lowering.tapped import TappedProgram

EXPORT_LLM = "executorch.examples.models.llama.export_llama_lib"
QUALCOMM_LLAMA = "executorch.examples.qualcomm.oss_scripts.llama.wrappers.llm_wrappers"
"""The modules in which ExecuTorch's own exporters of language models lower."""
Programs = Mapping[str, ExportedProgram]
"""By the name of the method."""


@dataclass
class Pt2eCalibration:
    """What a model was given between `prepare_pt2e` and `convert_pt2e`."""

    graph: Any
    quantizer: Any
    calibration: list[Any] | None = field(default_factory=list)
    """None if it was too much to keep."""
    fold_quantize: bool = True
    scales: Sequence[float] = ()
    """Those that `convert_pt2e` gave it."""


@dataclass(frozen=True)
class QuantizationOrigin:
    """The float form of a quantized module, and how it was quantized."""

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
    float_program: ExportedProgram | None = None
    """The export of `origin`, once that has been made."""
    module_run: tuple[list[Call], list[list[Any]]] | None = None
    """Calls of the module and its outputs, which stand for it where its code cannot be used."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Step:
    """A call of `to_backend`, or else of `transform`."""

    partitioners: Mapping[str, Partitioner] = field(default_factory=dict)
    passes: Any = None
    is_dropped: bool = False
    """Whether the user went on without its result. Passes may still have worked in place."""


class TorchState(NamedTuple):
    """The global settings of torch that a lowering depends on."""

    has_gradients: bool
    default_dtype: torch.dtype
    autocast: torch.dtype | None

    @staticmethod
    def now() -> "TorchState":
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        return TorchState(torch.is_grad_enabled(), torch.get_default_dtype(), autocast)


@dataclass(frozen=True, eq=False)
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
    torch_state: TorchState = field(default_factory=TorchState.now)
    patches: Sequence[Patch] = ()
    """Those that were in place as it was partitioned."""
    steps: tuple[Step, ...] = ()
    backend_config: Any = None
    outcome: LoweredProgram | StageError | None = None
    """The user's own program, which is the untapped one. None if it was not finished."""
    calls: Mapping[str, Sequence[Call]] = field(default_factory=dict)
    """Those that the runtime was given afterwards, by method. They may be of another program."""
    tapped: Mapping[str, "TappedProgram | StageError"] = field(default_factory=dict)
    """The builds with default taps that the watched process has made."""
    file_digest: str = ""
    """Of the file that it was read from."""
    has_other_edges: bool = False
    """Whether `edges` are no longer those that were recorded."""
    exporter: str = ""
    """The module of a known exporter, if that lowered it."""
    obstacle: str = ""
    """Why it cannot be lowered again, if so."""

    @property
    def methods(self) -> list[str]:
        return list(self.edges or self.exports)

    def partitioners(self, method: str) -> list[Partitioner]:
        return [step.partitioners[method] for step in self.steps if method in step.partitioners]

    @property
    def weights(self) -> list[Tensor]:
        return weights_of(self.edges.values())

    @contextlib.contextmanager
    def surroundings(self) -> Iterator[None]:
        """Puts the patches and torch's settings back as they were."""
        state, before = self.torch_state, torch.get_default_dtype()
        autocast = torch.autocast("cpu", state.autocast, enabled=state.autocast is not None)
        torch.set_default_dtype(state.default_dtype)
        try:
            with torch.set_grad_enabled(state.has_gradients), autocast, patched(self.patches):
                yield
        finally:
            torch.set_default_dtype(before)


def by_method(given: Any, methods: Iterable[str]) -> dict[str, Any]:
    return dict(given) if isinstance(given, dict) else dict.fromkeys(methods, given)


def _stand_ins(weights: Iterable[Any], state: Iterable[Any]) -> dict[int, Any]:
    """`model.half()` and its like put other data into the same tensor object."""
    shared = {id(t): copy.copy(t) if is_plain(t) else t for t in weights}
    return shared | {id(t): t.detach().clone() for t in state if is_plain(t)}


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


def weights_of(programs: Iterable[ExportedProgram]) -> list[Tensor]:
    tables = (table for each in programs for table in (each.state_dict, each.constants))
    return [tensor for table in tables for tensor in table.values() if is_plain(tensor)]


def checksum_of(weights: Iterable[Tensor]) -> int:
    total = 0
    for tensor in weights:
        flat = tensor.detach().contiguous().view(-1)
        total = zlib.crc32(flat.view(torch.uint8).numpy().data if len(flat) else b"", total)
    return total
