"""XNNPACK."""

from importlib.resources import files

from executorch.exir.backend.partitioner import Partitioner

from ettap import _upstream
from ettap.backends.base import Backend
from ettap.backends.generic import ARITHMETIC, BATCH_NORMS, CLAMPS, POOLS
from ettap.passes.fusion import Fusion, FusionRules

_GEMMS = frozenset({"convolution", "linear", "addmm", "mm"})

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


def _partitioner() -> Partitioner:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    return XnnpackPartitioner()


def _payload_operators(payload: bytes) -> list[str]:
    from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import XNNHeader

    header = XNNHeader.from_bytes(payload[: XNNHeader.EXPECTED_LENGTH])
    graph = _upstream.flatbuffer_to_dict(
        payload[header.flatbuffer_offset :][: header.flatbuffer_size],
        (files("executorch.backends.xnnpack.serialization") / "schema.fbs").read_bytes(),
    )
    return [
        node["xnode_union_type"] + ("+clamp" if node.get("output_min_max") else "")
        for node in graph.get("xnodes", ())
        if node["xnode_union_type"] != "XNNStaticTranspose"
    ]


XNNPACK = Backend(
    name="xnnpack",
    backend_id="XnnpackBackend",
    fusion=_FUSION,
    partitioner=_partitioner,
    payload_operators=_payload_operators,
)
