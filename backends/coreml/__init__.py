"""Apple's Core ML. It lowers on Linux too, where what its converter writes is simulated."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram

from ettap.backends.base import Backend, Simulation, standard_script
from ettap.backends.coreml import settings
from ettap.backends.coreml.fusion import FUSION
from ettap.backends.coreml.payload import read_function, read_payload
from ettap.backends.coreml.simulator import Simulator
from ettap.errors import EttapError
from ettap.passes.graph.nodes import mutates_buffers, op_name

_FROM_IOS_18 = {"dequantize_affine", "dequantize_codebook"}


def _set_up() -> None:
    if find_spec("coremltools") is None:
        raise EttapError("Core ML needs coremltools. Install ettap's `coreml` extra.")


def _partitioner(target: str = "iOS17") -> Partitioner:
    """iOS 17 is the first target with quantized activations."""
    import coremltools
    from executorch.backends.apple.coreml.compiler import CoreMLBackend
    from executorch.backends.apple.coreml.partition import CoreMLPartitioner

    specs = CoreMLBackend.generate_compile_specs(
        minimum_deployment_target=coremltools.target[target]
    )
    return CoreMLPartitioner(compile_specs=specs)


def _partitioner_for(programs: Sequence[ExportedProgram]) -> Partitioner:
    """State, and weights that are compressed in groups, need iOS 18."""
    used = {op_name(node) for program in programs for node in program.graph.nodes}
    is_new = any(map(mutates_buffers, programs)) or not used.isdisjoint(_FROM_IOS_18)
    return _partitioner("iOS18") if is_new else _partitioner()


def _quantizer() -> Any:
    from coremltools.optimize.torch.quantization import LinearQuantizerConfig
    from executorch.backends.apple.coreml.quantizer import CoreMLQuantizer

    settings = {"activation_dtype": torch.quint8, "weight_dtype": torch.qint8}
    settings |= {"quantization_scheme": "symmetric", "weight_per_channel": True}  # type: ignore[dict-item]
    return CoreMLQuantizer(LinearQuantizerConfig.from_dict({"global_config": settings}))


def _simulator(payload: bytes, named: Callable[[str], bytes]) -> Simulation:
    return Simulator(read_function(payload, named))


CORE_ML = Backend(
    name="coreml",
    title="Core ML",
    backend_id="CoreMLBackend",
    fusion=FUSION,
    set_up=_set_up,
    partitioner=lambda quantized: _partitioner(),
    partitioner_for=_partitioner_for,
    script=standard_script(
        "from coremltools import target",
        "from executorch.backends.apple.coreml.compiler import CoreMLBackend",
        "from executorch.backends.apple.coreml.partition import CoreMLPartitioner",
        "specs = CoreMLBackend.generate_compile_specs(minimum_deployment_target=target.iOS17)",
        "partitioner = CoreMLPartitioner(compile_specs=specs)",
    ),
    quantizers={"int8": _quantizer},
    annotates_slowly=True,
    arithmetic=settings.arithmetic,
    read_payload=read_payload,
    simulator=_simulator,
    converter=settings.CONVERTER,
    runs_natively=True,
    has_etdump=False,
    has_steady_payload=False,
    lowered_by=("executorch.backends.apple.coreml", "coremltools.converters.mil"),
    lost_state_hint="Core ML starts its states as zeros. "
    "Pass take_over_mutable_buffer=False to its partitioner.",
    runtime_hint="Run on macOS, or pass a runner that reaches a Mac or an iPhone.",
)
