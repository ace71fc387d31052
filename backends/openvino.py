"""Intel's OpenVINO: its fusions, its arithmetic and its payload."""

import io
import sys
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.backend.partitioner import Partitioner

from ettap.backends.base import Arithmetic, Backend, Payload, Step, standard_script
from ettap.backends.generic import (
    ACTIVATIONS,
    ARITHMETIC,
    BATCH_NORMS,
    GENERIC_FUSION,
    RESHAPES,
)
from ettap.errors import EttapError
from ettap.passes.graph.fusion import Fusion, FusionRules
from ettap.passes.graph.stretches import PRODUCTS

_POINTWISE = ACTIVATIONS | ARITHMETIC
_BATCHED = frozenset({"bmm", "matmul"})
_PRECISIONS = {"f32": None, "f16": "float16", "bf16": "bfloat16"}
# The plugin regroups these around any output: a residual sum rides on a convolution only while the
# shortcut's memory may be overwritten. The tests hold them to bitwise equal results instead.
_REGROUPED = frozenset({"Eltwise", "Subgraph", "FakeQuantize"})
_MOVES = {"Input", "Output", "Const", "Reorder", "Convert", "Reshape"}

_FUSION = FusionRules(
    pairs=(
        *GENERIC_FUSION.pairs,
        Fusion(_POINTWISE, _POINTWISE | BATCH_NORMS),
        Fusion(PRODUCTS | BATCH_NORMS, _POINTWISE, with_constant=True),
        # The CPU plugin makes one kernel of attention, with the transposes around it.
        Fusion(RESHAPES | _BATCHED, RESHAPES),
        Fusion(RESHAPES | {"_softmax"}, _BATCHED),
        Fusion(_BATCHED | ARITHMETIC, {"_softmax"} | ARITHMETIC),
    ),
    rebuilt=GENERIC_FUSION.rebuilt,
    # An int8 residual sum is done inside the convolution, and a tap on either side changes bits.
    absorbing={"add"},
)


def _set_up() -> None:
    # Importing openvino or nncf sends a usage event, unless this import fails.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    if missing := [name for name in ("openvino", "nncf") if find_spec(name) is None]:
        raise EttapError(
            f"OpenVINO needs {' and '.join(missing)}. Install ettap's `openvino` extra."
        )


def _partitioner(quantized: bool) -> Partitioner:
    _set_up()
    from executorch.backends.openvino.partitioner import OpenvinoPartitioner

    return OpenvinoPartitioner([CompileSpec("device", b"CPU")])


def _quantizer(mode: str) -> Any:
    _set_up()
    from executorch.backends.openvino.quantizer import OpenVINOQuantizer, QuantizationMode

    return OpenVINOQuantizer(mode=QuantizationMode(mode))


def _arithmetic(compile_specs: Sequence[Any]) -> Arithmetic:
    options = {spec.key: spec.value.decode() for spec in compile_specs}
    default = "f32" if options.get("device", "CPU").startswith("CPU") else "f16"
    dtype = _PRECISIONS[options.get("inference_precision", default)]
    return Arithmetic(
        dtype,
        # It requantizes in that type, and in fp32 as exactly as PyTorch does.
        requantize_slack=0.25 if dtype else 1 / 128,
        fuses_qdq_before=("add", "relu", "hardtanh"),
        quantizes_weights=True,
    )


def _read_payload(lowered: Any) -> Payload:
    """The kernels that the CPU plugin chooses for the payload, on this processor."""
    _set_up()
    import openvino

    blob = io.BytesIO(lowered.processed_bytes)
    compiled = openvino.Core().import_model(blob, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    graph = compiled.get_runtime_model()
    steps = []
    for op in graph.get_ordered_ops():
        kind = op.get_rt_info()["layerType"].astype(str)
        inputs = [value.get_node().get_name() for value in op.input_values()]
        steps.append(Step(kind, inputs or [None], [op.get_name()], kind in _MOVES))
    return Payload(steps, [result.get_name() for result in graph.get_results()], _REGROUPED)


OPENVINO = Backend(
    name="openvino",
    runs_natively=True,
    title="OpenVINO",
    backend_id="OpenvinoBackend",
    has_steady_payload=False,
    fusion=_FUSION,
    set_up=_set_up,
    partitioner=_partitioner,
    script=standard_script(
        "from executorch.backends.openvino.partitioner import OpenvinoPartitioner",
        "from executorch.exir.backend.compile_spec_schema import CompileSpec",
        'partitioner = OpenvinoPartitioner([CompileSpec("device", b"CPU")])',
    ),
    script_set_up='sys.modules["openvino_telemetry"] = None  # Or importing it sends an event.',
    quantizers={
        "int8": partial(_quantizer, "int8_sym"),
        "int8_transformer": partial(_quantizer, "int8_transformer"),
    },
    fold_quantize=False,
    arithmetic=_arithmetic,
    read_payload=_read_payload,
)
