"""Arm's three backends. Each lowers to TOSA first, so they share their rules."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram

from ettap.backends.arm import emulation, tosa_graph, vela, vgf_file
from ettap.backends.arm.reference_model import ReferenceModel
from ettap.backends.arm.rules import ARITHMETIC, FUSION
from ettap.backends.base import Backend, standard_script
from ettap.errors import EttapError
from ettap.passes.graph.nodes import all_operators, is_quantization, is_tensor

_FLOAT, _INTEGER = "TOSA-1.0+FP", "TOSA-1.0+INT+int4+int16"
_TOSA_TOOLS = ("tosa_serializer", "tosa_reference_model", "ml_dtypes")
_DEFAULT_CHIP = "ethos-u85-256"


def _require(title: str, extra: str, *modules: str) -> None:
    if missing := [name for name in (*_TOSA_TOOLS, *modules) if find_spec(name) is None]:
        raise EttapError(
            f"{title} needs Arm's tools, and {missing[0]} is missing. "
            f"Install ettap's `{extra}` extra."
        )


def _int8(quantizer: Any) -> Any:
    from executorch.backends.arm.quantizer import get_symmetric_quantization_config

    quantizer.set_global(get_symmetric_quantization_config(is_per_channel=True))
    return quantizer


def _tosa_spec(quantized: bool) -> Any:
    TOSA.set_up()
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec

    return TosaCompileSpec(_INTEGER if quantized else _FLOAT)


def _tosa_partitioner(quantized: bool) -> Partitioner:
    spec = _tosa_spec(quantized)
    from executorch.backends.arm.tosa.partitioner import TOSAPartitioner

    return TOSAPartitioner(spec)


def _tosa_quantizer() -> Any:
    spec = _tosa_spec(quantized=True)
    from executorch.backends.arm.quantizer import TOSAQuantizer

    return _int8(TOSAQuantizer(spec))


TOSA = Backend(
    name="tosa",
    title="TOSA",
    backend_id="TOSABackend",
    fusion=FUSION,
    set_up=partial(_require, "TOSA", "tosa"),
    partitioner=_tosa_partitioner,
    script=standard_script(
        "from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec",
        "from executorch.backends.arm.tosa.partitioner import TOSAPartitioner",
        f'spec = TosaCompileSpec("{_INTEGER}" if quantized else "{_FLOAT}")',
        "partitioner = TOSAPartitioner(spec)",
    ),
    quantizers={"int8": _tosa_quantizer},
    arithmetic=lambda compile_specs: ARITHMETIC,
    read_payload=lambda lowered: tosa_graph.payload_of(lowered.processed_bytes),
    simulator=lambda payload, named: ReferenceModel(payload),
    runtime_hint="TOSA is a format, and no runtime has it. Choose vgf, which runs the same graph.",
)


def _vgf_partitioner(quantized: bool) -> Partitioner:
    """The default spec has both the float and the integer profile."""
    VGF.set_up()
    from executorch.backends.arm.vgf import VgfCompileSpec, VgfPartitioner

    return VgfPartitioner(VgfCompileSpec())


def _vgf_quantizer() -> Any:
    VGF.set_up()
    from executorch.backends.arm.quantizer import VgfQuantizer
    from executorch.backends.arm.vgf import VgfCompileSpec

    return _int8(VgfQuantizer(VgfCompileSpec()))


VGF = Backend(
    name="vgf",
    title="VGF",
    backend_id="VgfBackend",
    # Of two outputs that hold one value, only one is written.
    fusion=replace(FUSION, merges_outputs=True),
    set_up=partial(_require, "VGF", "vgf", "model_converter"),
    partitioner=_vgf_partitioner,
    script=standard_script(
        "from executorch.backends.arm.vgf import VgfCompileSpec, VgfPartitioner",
        "partitioner = VgfPartitioner(VgfCompileSpec())",
    ),
    script_set_up=emulation.SCRIPT_SET_UP,
    quantizers={"int8": _vgf_quantizer},
    arithmetic=lambda compile_specs: ARITHMETIC,
    read_payload=lambda lowered: vgf_file.payload_of(lowered.processed_bytes),
    runtime_variables=emulation.variables,
    runtime_hint=emulation.HINT,
)


def _ethos_u_spec(chip: str) -> Any:
    ETHOS_U.set_up()
    from executorch.backends.arm.ethosu import EthosUCompileSpec

    return EthosUCompileSpec(chip)


def _ethos_u_partitioner(chip: str, quantized: bool) -> Partitioner:
    spec = _ethos_u_spec(chip)
    from executorch.backends.arm.ethosu import EthosUPartitioner

    return EthosUPartitioner(spec)


def _ethos_u_partitioner_for(chip: str, programs: Sequence[ExportedProgram]) -> Partitioner:
    """It would leave a float model to the portable kernels, and their verdict would mislead."""
    nodes = [node for program in programs for node in all_operators(program.graph_module)]
    has_floats = any(is_tensor(node) and node.meta["val"].is_floating_point() for node in nodes)
    if has_floats and not any(map(is_quantization, nodes)):
        raise EttapError(
            'Ethos-U computes only in integers, and this model is in float. Pass quantize="int8" '
            "(--quantize int8), or choose vgf or tosa, which have float."
        )
    return _ethos_u_partitioner(chip, quantized=True)


def _ethos_u_quantizer(chip: str) -> Any:
    spec = _ethos_u_spec(chip)
    from executorch.backends.arm.quantizer import EthosUQuantizer

    return _int8(EthosUQuantizer(spec))


def _ethos_u(chip: str) -> Backend:
    return replace(
        TOSA,
        name="ethos-u",
        title="Ethos-U",
        backend_id="EthosUBackend",
        set_up=partial(_require, "Ethos-U", "ethos-u", "ethosu"),
        partitioner=partial(_ethos_u_partitioner, chip),
        partitioner_for=partial(_ethos_u_partitioner_for, chip),
        script=standard_script(
            "from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner",
            f'partitioner = EthosUPartitioner(EthosUCompileSpec("{chip}"))',
        ),
        quantizers={"int8": partial(_ethos_u_quantizer, chip)},
        has_float=False,
        read_payload=lambda lowered: tosa_graph.payload_of(vela.source_of(lowered)),
        compiled_from=vela.source_of,
        for_chip=lambda name: _ethos_u(vela.checked_chip(name)),
        runtime_hint="Pass a runner that reaches a board or a Corstone FVP.",
    )


ETHOS_U = _ethos_u(_DEFAULT_CHIP)
