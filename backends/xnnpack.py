"""XNNPACK: its fusions, its arithmetic and its payload."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from importlib.resources import files
from typing import Any

from executorch.exir.backend.partitioner import Partitioner

from ettap import _upstream
from ettap.backends.base import Arithmetic, Backend, Contents, Payload, Step, standard_script
from ettap.backends.generic import ARITHMETIC, BATCH_NORMS, CLAMPS, POOLS
from ettap.passes.graph.fusion import Fusion, FusionRules

_GEMMS = frozenset({"convolution", "linear", "addmm", "mm"})
_GRANULARITIES = {
    "PerTensorQuant": "per tensor",
    "PerChannelQuant": "per channel",
    "PerChannelGroupQuant": "per group of {group_size}",
}

_FUSION = FusionRules(
    pairs=(
        Fusion(_GEMMS, BATCH_NORMS),
        # Lowering folds relu and hardtanh; the XNNPACK library folds any clamp, and padding.
        Fusion(_GEMMS | BATCH_NORMS | ARITHMETIC | POOLS | CLAMPS, CLAMPS),
        Fusion({"constant_pad_nd"}, {"convolution"}),
    ),
    rebuilt={"linear", "upsample_bilinear2d"},
    quantized_tap="quantize",
)


def _partitioner(quantized: bool) -> Partitioner:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    return XnnpackPartitioner()


def quantizer(**settings: Any) -> Any:
    from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
        XNNPACKQuantizer,
        get_symmetric_quantization_config,
    )

    config = get_symmetric_quantization_config(is_per_channel=True, **settings)
    return XNNPACKQuantizer().set_global(config)


def _arithmetic(compile_specs: Sequence[Any]) -> Arithmetic:
    return Arithmetic(
        wide_products=True,
        # Arm sums fp16 products in fp16, and so does an x86 processor with fp16 instructions.
        varies_by_processor=True,
        requantize_slack=0.125,
        narrow_sums=("avg_pool2d",),  # Its softmax and mean sum in fp32.
        dynamic_scales="row",
        group_scale_dtype="bfloat16",
    )


def _graph_in(payload: bytes) -> dict[str, Any]:
    from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import XNNHeader

    header = XNNHeader.from_bytes(payload[: XNNHeader.EXPECTED_LENGTH])
    return _upstream.flatbuffer_to_dict(
        payload[header.flatbuffer_offset :][: header.flatbuffer_size],
        (files("executorch.backends.xnnpack.serialization") / "schema.fbs").read_bytes(),
    )


def _read_contents(payload: bytes) -> Contents:
    """A weight's name in the program is the digest of its bytes."""
    graph, dtypes, scales, weights = _graph_in(payload), Counter[str](), Counter[str](), set[str]()
    for value in (each["xvalue_union"] for each in graph["xvalues"]):
        tensor = value.get("tensor_value", value)
        dtypes[dtype := tensor.get("datatype", "").removeprefix("xnn_datatype_")] += 1
        if (index := tensor.get("constant_buffer_idx")) and not dtype.endswith("int32"):
            weights.add(graph["constant_data"][index].get("named_key", ""))
            if granularity := _GRANULARITIES.get(value.get("quant_params_type", "")):
                scales[granularity.format(**{"group_size": 0, **value["quant_params"]})] += 1
    operators = Counter(node["xnode_union_type"] for node in graph.get("xnodes", ()))
    float_type = "bfloat16" if "bf16" in dtypes else "float16" if "fp16" in dtypes else "float32"
    return Contents(operators, dtypes, scales, frozenset(weights), float_type)


def _read_payload(lowered: Any) -> Payload:
    graph = _graph_in(lowered.processed_bytes)
    steps = []
    for node in graph.get("xnodes", ()):
        name, fields = node["xnode_union_type"], node["xnode_union"]
        # flatc leaves out a field that is 0, which is a valid id.
        first = fields.get("input_id", fields.get("input1_id", 0))
        written = [
            value
            for key, value in fields.items()
            if key.startswith("output_") and key.endswith("id")
        ]
        name += "+clamp" if node.get("output_min_max") else ""
        steps.append(Step(name, [first], written or [0], moves=name == "XNNStaticTranspose"))
    tensors = [
        value["xvalue_union"].get("tensor_value", value["xvalue_union"])
        for value in graph["xvalues"]
    ]
    position = {tensor.get("id_out", 0): tensor.get("external_id", 0) for tensor in tensors}
    return Payload(steps, sorted(graph["output_ids"], key=position.__getitem__))


XNNPACK = Backend(
    name="xnnpack",
    title="XNNPACK",
    backend_id="XnnpackBackend",
    fusion=_FUSION,
    partitioner=_partitioner,
    script=standard_script(
        "from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner",
        "partitioner = XnnpackPartitioner()",
    ),
    arithmetic=_arithmetic,
    quantizers={
        "int8": quantizer,
        "dynamic_int8": partial(quantizer, is_dynamic=True),
        "8da4w": partial(quantizer, is_dynamic=True, weight_qmin=-8, weight_qmax=7),
    },
    read_payload=_read_payload,
    read_contents=_read_contents,
    runs_natively=True,
    per_channel_switch="get_symmetric_quantization_config(is_per_channel=True)",
    finer="dynamic_int8",
    group_sizes={"8da4w": 32},
    app_options=("weight_cache_enabled",),
    lowered_by=("executorch.backends.xnnpack",),
)
