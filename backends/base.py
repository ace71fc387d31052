"""The shape of a backend's file. docs/backend-teams.md explains how to write one."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
from executorch.exir import EdgeProgramManager, to_edge_transform_and_lower
from executorch.exir.backend.partitioner import Partitioner
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from ettap.passes.graph.fusion import FusionRules
from ettap.passes.graph.qparams import Grid

ANY_OPERATOR = "*"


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
    """Whether on Arm it sums fp16 products in fp16, and flushes. The target is probed."""
    flushes: bool = False
    """Whether subnormal fp16 operands and results may become zero."""
    has_spirv_functions: bool = False
    """Whether its fp16 log, exp, pow and division may be as inexact as Vulkan allows."""
    fuses_qdq_before: tuple[str, ...] = ()
    """Operators that it may fuse with the layer before, without the Q/DQ pair between them.
    With `ANY_OPERATOR` it drops every pair that no integer kernel needs, even at a tap."""
    skips_rescaled_moves: bool = False
    """Whether it may leave out a Q/DQ pair that gives moved data another scale on its way."""
    quantizes_weights: bool = False
    """Whether it rounds float weights to integers itself, and so may break a tie otherwise."""
    dynamic_scales: Literal["own", "row", "graph"] = "own"
    """Its scales for dynamic quantization: unknown, one for each row, or as the graph says."""
    group_scale_dtype: str | None = None
    """The type in which it stores the scales of weights that are quantized in groups: a float
    type, or "uint4" for 1 to 16 sixteenths of the largest scale in a row."""
    is_known: bool = True
    """If False, `dtype` is measured on the run, or else the user is asked for it."""
    state_dtype: str | None = None
    """The float type in which it keeps the mutable buffers that it takes over."""
    weight_bits: int | None = None
    """If its converter is asked to compress float weights: to how many bits."""
    interpolated: tuple[str, ...] = ()
    """Functions whose results for 16-bit integers it interpolates in a table of 513 entries."""
    int16_sum_unit: int = 0
    """To how many of its smallest units a weighted sum of 16-bit activations is rounded."""
    integer_gates: tuple[str, ...] = ()
    """Operators, such as hardswish, whose bounds of -3 and 3 it rounds to their input's steps."""
    integer_slack: int = 0
    """How far a kernel that puts out integers may be from its reference implementation."""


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


@dataclass(frozen=True)
class Contents:
    """What the bytes of a payload tell, for the comparison of two programs."""

    operators: Counter[str]
    dtypes: Counter[str]
    """Of all its tensors."""
    scales: Counter[str]
    """Its quantized weights, by granularity: "per channel"."""
    weights: frozenset[str]
    """A digest of each weight that calibration does not change."""
    float_type: str = "float32"

    @staticmethod
    def joined(parts: Sequence["Contents"]) -> "Contents":
        def summed(name: str) -> Counter[str]:
            return sum((getattr(part, name) for part in parts), Counter())

        return Contents(
            summed("operators"),
            summed("dtypes"),
            summed("scales"),
            weights=frozenset[str]().union(*(part.weights for part in parts)),
            # The narrower a type, the earlier its name sorts.
            float_type=min((part.float_type for part in parts), default="float32"),
        )


@dataclass(frozen=True)
class Interior:
    """What a simulator has seen between one output of a delegate and the outputs before it."""

    operators: tuple[str, ...] = ()
    overflow: str = ""
    """The first inner value that its type cannot hold, and its range, in words."""
    underflow: str = ""
    peak: float = 0.0
    """The largest magnitude of an inner fp16 value."""


class Simulation(Protocol):
    """A loaded payload. Each operator is computed in fp32, and then rounded to its own type."""

    input_count: int

    def reset(self) -> None:
        """Forget the state, as a new load does."""

    def run(
        self, inputs: Sequence[Tensor], *, watch: bool
    ) -> Sequence[tuple[Tensor | bytes, Interior | None]]:
        """Raises `NotSimulatedError`, as loading does, for anything that it would have to guess.

        Bytes are a result's memory, for a backend whose runtime copies that whatever the layout.
        """


CompileSpecs = Sequence[Any]
Compression = Literal["per_block", "int8", "none"]


@dataclass(frozen=True, kw_only=True)
class Converter:
    """How compile specs steer a backend's converter. Each function is given the present ones."""

    passes: Callable[[CompileSpecs], list[str]]
    with_passes: Callable[[CompileSpecs, Sequence[str]], CompileSpecs]
    narrowing_pass: str
    """The pass that brings in fp16. What it spoils is a matter of precision."""
    in_fp32: Callable[[CompileSpecs], CompileSpecs]
    cpu_only: Callable[[CompileSpecs], CompileSpecs]
    compressions: Callable[[CompileSpecs], Mapping[Compression, CompileSpecs]] = lambda specs: {}
    """If the specs have weights quantized: each gentler way, with the smallest result first."""

    def uncompressed(self, specs: CompileSpecs) -> CompileSpecs:
        return self.compressions(specs).get("none", specs)


@dataclass(frozen=True)
class Kernels:
    """A library of kernels that a backend's passes put into the graph, in place of a delegate."""

    namespace: str
    """Of its operators. Their implementations in Python stand in for it, where it is missing."""
    arithmetic: Arithmetic
    """How those differ from the quantized layers that they replace."""


@dataclass(frozen=True)
class Variant:
    """A way to lower a small language model. What it does not give is the `Backend`'s own."""

    partitioner: Callable[[bool], Partitioner]
    lower: Callable[..., EdgeProgramManager] | None = None
    backend_config: Callable[[], Any] = lambda: None
    model: Literal["attention", "blocks", "state", "methods"] = "attention"
    """The last is the attention as a prefill and a decode method."""
    takes_float: bool = True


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
    """All that ettap knows of one backend."""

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
    partitioner_class: str = ""
    """The name of its partitioner's class, if that has no `delegation_spec` to know it by."""
    registered_as: str = ""
    """The id that a program has for it, if it shares another backend's."""
    passes: Callable[[], Sequence[Any]] = list
    """Those that go with the default partitioner. So does `compile_config`."""
    compile_config: Callable[[], Any] = lambda: None
    kernels: Kernels | None = None
    variants: Mapping[str, Variant] = field(default_factory=dict)
    """The other ways in which its exporters lower a language model. The checks try each."""
    lower: Callable[..., EdgeProgramManager] = standard_lowering
    """Its flow, given each method's program, the partitioners, the passes and compile config."""
    before_emitting: Callable[[ExportedProgram], None] = lambda program: None
    """What its exporters do to each lowered method, in place, before `to_executorch`."""
    compiles_methods_together: bool = False
    """Whether a program's methods share their payloads, and so must be partitioned alike."""
    script: str | None = None
    """Python that defines `lower(program, quantized)` for a repro. The default is to pickle."""
    script_set_up: str = ""
    """What a repro must do first, as `set_up` does. It may use `os`, `sys` and `torch`."""
    libraries: Callable[[CompileSpecs, bool], Sequence[Path]] = lambda specs, android: ()
    """Those that its runtime opens by name, on Android or on this machine. A runner gets them."""
    quantizers: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    """A PT2E quantizer for each value of `quantize=` that it supports."""
    fold_quantize: bool = True
    """For `convert_pt2e`."""
    arithmetic: Callable[[Sequence[Any]], Arithmetic] = lambda specs: Arithmetic(is_known=False)
    folded_grid: Callable[[Node], Grid | None] | None = None
    """If its passes fold quantize and dequantize nodes away: what they left in a node's `meta`."""
    read_payload: Callable[[Any], Payload] | None = None
    """Given a `LoweredBackendModule`."""
    read_contents: Callable[[bytes], Contents] | None = None
    """Given a payload, as a .pte holds it."""
    always_compares_operators: bool = False
    """Whether to read the payloads even if taps leave the outputs bitwise equal."""
    runtime_hint: str = (
        "Build ExecuTorch with this backend, and pass its executor_runner as runner."
    )
    """How to run it where the installed runtime does not have it."""
    is_for_another_machine: bool = False
    """Whether it is normal that its runtime is missing. Otherwise the set-up is at fault."""
    reader_grid: Callable[[Node, Node], Grid | None] | None = None
    """With `folded_grid`: the second Q/DQ pair, if any, that a value passes for this reader."""
    integer_dtype: Callable[[Node], torch.dtype | None] = lambda node: None
    """With `folded_grid`: the dtype of a value that enters and leaves its delegates quantized."""
    group_sizes: Mapping[str, int] = field(default_factory=dict)
    """The recipes that give a module's linear layers int4 weights, in groups of this size."""
    partitioner_for: Callable[[Sequence[ExportedProgram]], Partitioner] | None = None
    """In place of `partitioner`, if the default depends on more: it is given each method."""
    simulator: Callable[[bytes, Callable[[str], bytes]], Simulation] | None = None
    """Loads a payload, given that and a reader of the program's named data."""
    simulator_rounds_once: bool = True
    """False if the simulator is a runtime, which is held to the backend's own `arithmetic`."""
    simulation_note: str = ""
    """For a report: what stood in for its runtime."""
    converter: Converter | None = None
    """With a simulator, this lets a search name the pass at fault."""
    has_etdump: bool = True
    """False if its runtime runs another model when it is asked to log tensors."""
    finer: str | None = None
    """The one of `quantizers` that a layer gets before it is left in float."""
    annotates_slowly: bool = False
    """Whether its quantizers take minutes to annotate a graph, so that checks do without that."""
    lost_state_hint: str | None = None
    """If the buffers that it takes over start as zeros: how to keep their initial values."""
    for_chip: Callable[[str], "Backend"] | None = None
    """Itself, with defaults that compile for the chip that `chip=` names."""
    follows_the_phone: bool = False
    """Whether the default `chip=` is the system on a chip of the phone that runs it."""
    has_float: bool = True
    """False if it takes only quantized models. It is then examined with its "int8" recipe."""
    compiled_from: Callable[[Any], bytes] | None = None
    """If `simulator` cannot read the payload: what it loads instead, given the lowered module."""
    runtime_variables: Callable[[], Mapping[str, str]] = dict
    """The environment in which the installed runtime can run it. Only its own runs get that.
    It may load libraries with `torch.ops.load_library`, or raise a `NoRuntimeError`."""
    app_options: Sequence[str] = ()
    """Its runtime's switches that are off in Python, and on in the builds for Android and iOS."""
    runs_natively: bool = False
    """Whether its runtime computes here as it does in an app, so that its times mean something."""
    per_channel_switch: str = ""
    """How its quantizer is asked for a scale for each channel of a weight."""
    has_steady_payload: bool = True
    """False if two lowerings of one graph give other bytes, as with a random identifier."""
    lowered_by: Sequence[str] | None = None
    """The packages that hold all that lowers for it, its partitioner's first. Only then are
    its builds made beside another, or cached without a recording. None if it calls an SDK."""
