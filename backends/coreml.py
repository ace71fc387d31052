"""Apple's Core ML. It lowers on Linux too, and runs only on Apple's systems."""

import json
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from executorch.exir.backend.partitioner import Partitioner

from ettap.backends.base import Arithmetic, Backend, Payload, Step, standard_script
from ettap.backends.generic import ARITHMETIC, BATCH_NORMS, GENERIC_FUSION, RESHAPES
from ettap.errors import EttapError
from ettap.passes.graph.fusion import Fusion, FusionRules
from ettap.passes.graph.stretches import PRODUCTS

_MOVES = {"cast", "identity", "quantize", "dequantize"}

# What coremltools' graph passes merge. Apple's compiler may fuse more, out of sight.
_FUSION = FusionRules(
    pairs=(
        *GENERIC_FUSION.pairs,
        Fusion(PRODUCTS | BATCH_NORMS | ARITHMETIC, ARITHMETIC, with_constant=True),
        Fusion(RESHAPES, RESHAPES | {"bmm", "matmul"}),
    ),
    rebuilt=GENERIC_FUSION.rebuilt,
)


def _set_up() -> None:
    if find_spec("coremltools") is None:
        raise EttapError("Core ML needs coremltools. Install ettap's `coreml` extra.")


def _partitioner(quantized: bool) -> Partitioner:
    import coremltools
    from executorch.backends.apple.coreml.compiler import CoreMLBackend
    from executorch.backends.apple.coreml.partition import CoreMLPartitioner

    # iOS 17 is the first target with quantized activations.
    specs = CoreMLBackend.generate_compile_specs(minimum_deployment_target=coremltools.target.iOS17)
    return CoreMLPartitioner(compile_specs=specs)


def _quantizer() -> Any:
    from coremltools.optimize.torch.quantization import LinearQuantizerConfig
    from executorch.backends.apple.coreml.quantizer import CoreMLQuantizer

    settings = {"activation_dtype": torch.quint8, "weight_dtype": torch.qint8}
    settings |= {"quantization_scheme": "symmetric", "weight_per_channel": True}  # type: ignore[dict-item]
    return CoreMLQuantizer(LinearQuantizerConfig.from_dict({"global_config": settings}))


def _arithmetic(compile_specs: Sequence[Any]) -> Arithmetic:
    options = {spec.key: spec.value for spec in compile_specs}
    return Arithmetic(None if options.get("model_compute_precision") == b"float32" else "float16")


def mil_function(lowered: Any) -> tuple[Any, dict[str, Any]]:
    """The payload's MIL function, and its metadata with the order of inputs and outputs."""
    import coremltools
    from coremltools.converters.mil.frontend.milproto.load import load
    from executorch.backends.apple.coreml import executorchcoreml

    with tempfile.TemporaryDirectory() as name:
        executorchcoreml.unflatten_directory_contents(lowered.processed_bytes, name)
        folder = Path(name, "lowered_module")
        model = coremltools.models.MLModel(str(folder / "model.mlpackage"), skip_model_load=True)
        spec = model.get_spec()
        program = load(spec, spec.specificationVersion, model.weights_dir)
        return program.functions["main"], json.loads((folder / "metadata.json").read_text())


def _read_payload(lowered: Any) -> Payload:
    function, metadata = mil_function(lowered)
    steps = [
        Step(
            op.op_type,
            [getattr(op.inputs.get("x", op.inputs.get("input")), "name", None)],
            [value.name for value in op.outputs],
            op.op_type in _MOVES,
        )
        for op in function.operations
        if op.op_type != "const"
    ]
    return Payload(steps, metadata["outputNames"])


CORE_ML = Backend(
    name="coreml",
    title="Core ML",
    backend_id="CoreMLBackend",
    fusion=_FUSION,
    set_up=_set_up,
    partitioner=_partitioner,
    script=standard_script(
        "from coremltools import target",
        "from executorch.backends.apple.coreml.compiler import CoreMLBackend",
        "from executorch.backends.apple.coreml.partition import CoreMLPartitioner",
        "specs = CoreMLBackend.generate_compile_specs(minimum_deployment_target=target.iOS17)",
        "partitioner = CoreMLPartitioner(compile_specs=specs)",
    ),
    quantizers={"int8": _quantizer},
    arithmetic=_arithmetic,
    read_payload=_read_payload,
    runtime_hint="Run on macOS, or pass a runner that reaches a Mac or an iPhone.",
)
