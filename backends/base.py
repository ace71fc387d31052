"""The shape of a backend's file. docs/backend-teams.md explains how to write one."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from executorch.exir import EdgeProgramManager, to_edge_transform_and_lower
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torch.fx import Node

from ettap.passes.graph.fusion import FusionRules
from ettap.passes.restore_quantization import Grid


@dataclass(frozen=True)
class Arithmetic:
    """How a backend computes. By default every sum is narrow, and no shortcut is excused."""

    dtype: str | None = None
    """The float type that it computes in, such as "float16", if not that of the graph."""
    wide_products: bool = False
    """Whether convolutions and matrix products sum in fp32, whatever their inputs are."""
    requantize_slack: float = 1.0
    """How far, in steps, a value may be off before it is rounded to an integer."""
    approximation: float = 0.0
    """The relative error of its sigmoid, gelu and the like, if that is more than rounding."""
    int8_slack: float | None = None
    """Stands for all the above in a stretch of 8-bit weighted layers and `int8_operators` alone."""
    int8_operators: tuple[str, ...] = ()
    narrow_sums: tuple[str, ...] | None = None
    """The other operators that sum in their own type, and not in fp32. None: any may."""
    varies_by_processor: bool = False
    """Whether `wide_products` is known only of the machine that lowered."""
    fuses_qdq_before: tuple[str, ...] = ()
    """Operators that it may fuse with the layer before, without the Q/DQ pair between them."""
    quantizes_weights: bool = False
    """Whether it rounds float weights to integers itself, and so may break a tie otherwise."""
    dynamic_scales: Literal["own", "row", "graph"] = "own"
    """Its scales for dynamic quantization: unknown, one for each row, or as the graph says."""
    group_scale_dtype: str | None = None
    """The float type to which it rounds the scales of weights that are quantized in groups."""
    is_known: bool = True
    """If False, `dtype` is measured on the run, or else the user is asked for it."""


PORTABLE = Arithmetic(
    wide_products=True, requantize_slack=0.125, narrow_sums=(), dynamic_scales="graph"
)
"""Of ExecuTorch's own kernels, and of PyTorch's."""


@dataclass(frozen=True)
class Step:
    """One operator of a payload, and the values that it reads and writes."""

    name: str
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    moves: bool = False
    """Whether it only changes a layout or a dtype, as is needed to bring a tap out."""


@dataclass(frozen=True)
class Payload:
    """What a delegate's compiled form holds."""

    steps: Sequence[Step]
    outputs: Sequence[Hashable]
    """In the order of the delegate's outputs."""
    regrouped: frozenset[str] = frozenset()
    """Operators whose number no choice of taps can keep."""

    def operators(self) -> list[str]:
        """The operators that compute, which taps must leave as they are."""
        names = (step.name for step in self.steps if not step.moves)
        return sorted(name for name in names if name not in self.regrouped)

    def writer(self, value: Hashable) -> str | None:
        """The computing operator that `value` comes from; None for an input that was moved."""
        step = next((step for step in self.steps if value in step.outputs), None)
        if step is None or not step.moves:
            return step.name if step else None
        return self.writer(step.inputs[0])


def standard_lowering(
    programs: dict[str, ExportedProgram], partitioners: list[Partitioner], passes: Any, config: Any
) -> EdgeProgramManager:
    return to_edge_transform_and_lower(
        programs, transform_passes=passes, partitioner=partitioners, compile_config=config
    )


def standard_script(*lines: str) -> str:
    """For `Backend.script`, from the lines that make `partitioner`."""
    return "\n    ".join(
        [
            "def lower(program, quantized):",
            "from executorch.exir import to_edge_transform_and_lower",
            *lines,
            "edge = to_edge_transform_and_lower(program, partitioner=[partitioner])",
            "return edge.to_executorch()",
        ]
    )


@dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    """What users type: `backend="xnnpack"`."""
    title: str
    """What reports call it."""
    backend_id: str
    """The name of its `BackendDetails` class, as a `DelegationSpec` has it."""
    fusion: FusionRules
    set_up: Callable[[], None] = lambda: None
    """Makes its SDK usable in this process, or raises an `EttapError` that says how to get it."""
    partitioner: Callable[[bool], Partitioner] | None = None
    """The default partitioner, given whether the model is quantized."""
    lower: Callable[..., EdgeProgramManager] = standard_lowering
    """Its flow, given each method's program, the partitioners, the passes and compile config."""
    script: str | None = None
    """Python that defines `lower(program, quantized)` for a repro. The default is to pickle."""
    script_set_up: str = ""
    """What a repro must do first, as `set_up` does. It may use `os`, `sys` and `torch`."""
    quantizers: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    """A PT2E quantizer for each value of `quantize=` that it supports."""
    fold_quantize: bool = True
    """For `convert_pt2e`."""
    arithmetic: Callable[[Sequence[Any]], Arithmetic] = lambda specs: Arithmetic(is_known=False)
    folded_grid: Callable[[Node], Grid | None] | None = None
    """If its passes fold quantize and dequantize nodes away: what they left in a node's `meta`."""
    read_payload: Callable[[Any], Payload] | None = None
    """Given a `LoweredBackendModule`."""
    runtime_hint: str = (
        "Build ExecuTorch with this backend, and pass its executor_runner as runner."
    )
    """How to run it where the installed runtime does not have it."""
    reader_grid: Callable[[Node, Node], Grid | None] | None = None
    """With `folded_grid`: the second Q/DQ pair, if any, that a value passes for this reader."""
    group_sizes: Mapping[str, int] = field(default_factory=dict)
    """The recipes that give a module's linear layers int4 weights, in groups of this size."""
