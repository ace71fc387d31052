"""XNNPACK."""

from collections.abc import Sequence
from functools import partial
from importlib.resources import files
from typing import Any

import torch
from executorch.exir.backend.partitioner import Partitioner

from ettap import _upstream
from ettap.backends.base import Arithmetic, Backend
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


def _quantizer(**settings: Any) -> Any:
    from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
        XNNPACKQuantizer,
        get_symmetric_quantization_config,
    )

    config = get_symmetric_quantization_config(is_per_channel=True, **settings)
    return XNNPACKQuantizer().set_global(config)


def _arithmetic(compile_specs: Sequence[Any]) -> Arithmetic:
    # An x86 processor without fp16 instructions widens the products; Arm sums them in fp16.
    cpu = torch.cpu.get_capabilities()
    wide = cpu["architecture"] == "x86_64" and not cpu.get("avx512_fp16")
    return Arithmetic(wide_products=wide, requantize_slack=0.125)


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
    title="XNNPACK",
    backend_id="XnnpackBackend",
    fusion=_FUSION,
    partitioner=_partitioner,
    arithmetic=_arithmetic,
    quantizers={
        "int8": _quantizer,
        "dynamic_int8": partial(_quantizer, is_dynamic=True),
        "8da4w": partial(_quantizer, is_dynamic=True, weight_qmin=-8, weight_qmax=7),
    },
    payload_operators=_payload_operators,
)
