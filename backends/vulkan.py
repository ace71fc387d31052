"""Vulkan. It lowers anywhere; the executorch wheel's runtime does not have it."""

from collections.abc import Sequence
from typing import Any

from executorch.exir.backend.partitioner import Partitioner

from ettap.backends import xnnpack
from ettap.backends.base import Arithmetic, Backend, Payload, Step, standard_script
from ettap.backends.generic import BATCH_NORMS, CLAMPS
from ettap.passes.graph.fusion import Fusion, FusionRules

_MOVES = (
    "clone",
    "view_copy",
    "squeeze",
    "quantize_per_tensor",
    "_to_copy",
    "_to_dim_order_copy",
    "prepack",
)

_FUSION = FusionRules(
    pairs=(
        Fusion({"convolution", "linear"}, BATCH_NORMS),
        Fusion({"convolution", "linear", "addmm", "add"} | BATCH_NORMS, CLAMPS),
        Fusion({"view_copy"}, {"view_copy"}),
        Fusion({"silu"}, {"mul"}),
    ),
    rebuilt={"linear", "rms_norm", "silu", "pixel_shuffle"},
    # A tap on a dequantize node can be rewired to the value from before quantization.
    quantized_tap="quantize",
)


def _partitioner(quantized: bool) -> Partitioner:
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

    return VulkanPartitioner()


def _weight_quantizer() -> Any:
    from executorch.backends.vulkan.quantizer.vulkan_quantizer import (
        VulkanQuantizer,
        get_symmetric_quantization_config,
    )

    return VulkanQuantizer().set_global(get_symmetric_quantization_config(weight_bits=8))


def _arithmetic(compile_specs: Sequence[Any]) -> Arithmetic:
    half = any(spec.key == "force_fp16" and any(spec.value) for spec in compile_specs)
    return Arithmetic("float16" if half else None)


def _read_payload(lowered: Any) -> Payload:
    from executorch.backends.vulkan.serialization.vulkan_graph_serialize import (
        extract_vk_flatbuffer,
        flatbuffer_to_vk_graph,
    )

    graph = flatbuffer_to_vk_graph(extract_vk_flatbuffer(lowered.processed_bytes))
    steps = [
        # The last argument is the result, or the list of them.
        Step(
            op.name,
            op.args[:1],
            getattr(graph.values[op.args[-1]].value, "items", op.args[-1:]),
            any(word in op.name for word in _MOVES),
        )
        for op in graph.chain
    ]
    return Payload(steps, graph.output_ids)


VULKAN = Backend(
    name="vulkan",
    title="Vulkan",
    backend_id="VulkanBackend",
    fusion=_FUSION,
    partitioner=_partitioner,
    script=standard_script(
        "from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner",
        "partitioner = VulkanPartitioner()",
    ),
    # Vulkan's static int8 kernels match the patterns of XNNPACK's quantizer.
    quantizers={"int8": xnnpack.quantizer, "int8_weights": _weight_quantizer},
    arithmetic=_arithmetic,
    read_payload=_read_payload,
    runtime_hint="Build ExecuTorch with EXECUTORCH_BUILD_VULKAN=ON, and pass its executor_runner "
    "as runner.",
)
