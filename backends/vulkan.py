"""Vulkan. It lowers anywhere; the executorch wheel's runtime does not have it."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from executorch.exir.backend.partitioner import Partitioner
from torch.fx import Graph, Node

from ettap.backends import xnnpack
from ettap.backends.base import ANY_OPERATOR, Arithmetic, Backend, Payload, Step, standard_script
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

_SCRIPT_SET_UP = """
# The wheel has no Vulkan runtime, so this names a build of it.
for library in filter(None, os.environ.get("ETTAP_RUNTIME_LIBRARIES", "").split(os.pathsep)):
    torch.ops.load_library(library)
"""
# What Vulkan's specification allows a sine in fp32. Its other functions must be nearer.
_APPROXIMATION = 2**-11
_INNER: WeakKeyDictionary[Graph, tuple[int, set[str]]] = WeakKeyDictionary()


def _is_inner(node: Node) -> bool:
    """The backend finds rotary embeddings, RMSNorm and more by their structure, so it is asked."""
    from executorch.backends.vulkan.patterns import get_all_fusable_subgraphs

    graph = node.graph
    if _INNER.get(graph, (0,))[0] != len(graph.nodes):
        found = get_all_fusable_subgraphs(SimpleNamespace(graph=graph))
        matches = [set(match.all_nodes) for match in found]
        inner = {n.name for match in matches for n in match if n.users and match >= set(n.users)}
        _INNER[graph] = len(graph.nodes), inner
    return node.name in _INNER[graph][1]


_FUSION = FusionRules(
    pairs=(
        Fusion({"convolution", "linear"}, BATCH_NORMS),
        Fusion({"convolution", "linear", "addmm", "add"} | BATCH_NORMS, CLAMPS),
        Fusion({"view_copy"}, {"view_copy"}),
        Fusion({"silu"}, {"mul"}),
    ),
    rebuilt={"linear", "rms_norm", "silu", "pixel_shuffle"},
    # The runtime gives a packed int8 output too small a staging buffer.
    quantized_tap="dequantize",
    is_inner=_is_inner,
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
    return Arithmetic(
        "float16" if half else None,
        approximation=_APPROXIMATION,
        flushes=True,
        has_spirv_functions=True,
        fuses_qdq_before=(ANY_OPERATOR,),
    )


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
    script_set_up=_SCRIPT_SET_UP,
    # Vulkan's static int8 kernels match the patterns of XNNPACK's quantizer.
    quantizers={"int8": xnnpack.quantizer, "int8_weights": _weight_quantizer},
    arithmetic=_arithmetic,
    read_payload=_read_payload,
    always_compares_operators=True,
    lowered_by=("executorch.backends.vulkan", "executorch.backends.xnnpack"),
    runtime_hint="Name a shared library that has it in ETTAP_RUNTIME_LIBRARIES, or pass a runner "
    "that was built with EXECUTORCH_BUILD_VULKAN=ON.",
)
