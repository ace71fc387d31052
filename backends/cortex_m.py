"""Cortex-M. It has no delegate: its passes put in kernels, whose reference is in Python."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from executorch.exir import EdgeProgramManager, to_edge_transform_and_lower
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from torch.export import ExportedProgram

from ettap.backends.base import Arithmetic, Backend, Kernels
from ettap.errors import EttapError, first_line
from ettap.passes.graph.fusion import FusionRules
from ettap.passes.graph.nodes import all_operators, is_quantization

_ID, _DEFAULT_CHIP = "CortexM", "cortex-m55"
_SCRIPT = """
def lower(program, quantized):
    from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
    from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager
    from executorch.exir import to_edge_transform_and_lower

    passes, config = CortexMPassManager(), cortex_m_edge_compile_config()
    edge = to_edge_transform_and_lower(program, transform_passes=passes, compile_config=config)
    return edge.to_executorch()
"""
_PASSES = Arithmetic(
    wide_products=True,
    narrow_sums=(),
    # CMSIS-NN rounds twice as it scales a sum: to 31 bits, and then by a shift.
    int8_slack=0.5,
    int8_operators=("relu", "hardtanh", "clamp"),
    integer_gates=("hardswish",),
)


class NoPartitions(Partitioner):  # type: ignore[misc]
    """A partitioner that delegates nothing, and tells ettap that a lowering is for Cortex-M."""

    delegation_spec = DelegationSpec(_ID, [])

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        return PartitionResult(exported_program, {})


def _set_up() -> None:
    try:
        import executorch.backends.cortex_m.ops.operators
        import executorch.backends.cortex_m.passes.cortex_m_pass_manager  # noqa: F401
    except ImportError as error:
        raise EttapError(
            f"Cortex-M's passes do not import ({first_line(error)}). Install ettap's "
            "`cortex-m` extra. They also need executorch 1.6, or a source build with its CMSIS-NN "
            "bindings."
        ) from error


def _partitioner_for(programs: Sequence[ExportedProgram]) -> Partitioner:
    nodes = (node for program in programs for node in all_operators(program.graph_module))
    if not any(map(is_quantization, nodes)):
        raise EttapError(
            "Cortex-M's kernels take only integers, and this model is in float. Pass "
            'quantize="int8" (--quantize int8).'
        )
    return NoPartitions()


def _lower(
    programs: dict[str, ExportedProgram], partitioners: list[Partitioner], passes: Any, config: Any
) -> EdgeProgramManager:
    """Beside a partitioner, ExecuTorch would decompose the operators that `config` preserves."""
    edge = to_edge_transform_and_lower(programs, transform_passes=passes, compile_config=config)
    for partitioner in partitioners:
        edge = edge.to_backend(partitioner)
    return edge


def _target(chip: str) -> Any:
    _set_up()
    from executorch.backends.cortex_m.target_config import CortexMTargetConfig

    core = chip.strip().lower().removeprefix("cortex").strip("-_ ").replace("+", "plus")
    try:
        return CortexMTargetConfig.from_target_string(f"cortex-{core}")
    except ValueError as error:
        raise EttapError(f"Unknown chip {chip!r} for Cortex-M. {error}.") from error


def _passes(chip: str) -> list[Any]:
    target = _target(chip)
    from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager

    return list(CortexMPassManager(target_config=target).passes)


def _compile_config() -> Any:
    from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config

    return cortex_m_edge_compile_config()


def _quantizer() -> Any:
    _set_up()
    from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer

    return CortexMQuantizer()


def _for_chip(chip: str) -> Backend:
    return replace(CORTEX_M, passes=partial(_passes, _target(chip).target_string))


CORTEX_M = Backend(
    name="cortex-m",
    title="Cortex-M",
    backend_id=_ID,
    fusion=FusionRules(pairs=()),
    set_up=_set_up,
    partitioner=lambda quantized: NoPartitions(),
    partitioner_for=_partitioner_for,
    passes=partial(_passes, _DEFAULT_CHIP),
    compile_config=_compile_config,
    lower=_lower,
    script=_SCRIPT,
    quantizers={"int8": _quantizer},
    has_float=False,
    for_chip=_for_chip,
    kernels=Kernels("cortex_m", _PASSES),
    # ExecuTorch's own tests allow a kernel one step from its reference.
    arithmetic=lambda compile_specs: Arithmetic(wide_products=True, integer_slack=1),
    simulation_note="Cortex-M's kernels ran as ExecuTorch's reference implementations in Python. "
    "The CMSIS-NN kernels on the chip were not run.",
    runtime_hint="Pass a runner that reaches a board or a Corstone FVP.",
)
