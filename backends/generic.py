"""The rules for a backend that has no file: keep together whatever compilers commonly fuse."""

from typing import Any

from ettap.backends.base import Backend
from ettap.passes.graph.fusion import Fusion, FusionRules
from ettap.passes.graph.stretches import CONVOLUTIONS, PRODUCTS

BATCH_NORMS = frozenset({"_native_batch_norm_legit_no_training", "native_batch_norm", "batch_norm"})
POOLS = frozenset({"avg_pool2d", "max_pool2d", "max_pool2d_with_indices"})
ARITHMETIC = frozenset({"add", "sub", "mul", "div"})
RESHAPES = frozenset(
    {"view_copy", "permute_copy", "transpose_copy", "squeeze_copy", "unsqueeze_copy"}
)
CLAMPS = frozenset({"relu", "relu6", "hardtanh", "clamp"})
ACTIVATIONS = CLAMPS | {
    *("elu", "gelu", "hardsigmoid", "hardswish", "leaky_relu", "prelu", "sigmoid", "silu", "tanh")
}

GENERIC_FUSION = FusionRules(
    pairs=(
        Fusion(PRODUCTS, BATCH_NORMS),
        Fusion(PRODUCTS | BATCH_NORMS | ARITHMETIC, ACTIVATIONS),
        Fusion(POOLS | CLAMPS, CLAMPS),
        Fusion({"constant_pad_nd"}, CONVOLUTIONS | POOLS),
    ),
    rebuilt=ACTIVATIONS
    | {"linear", "matmul", "scaled_dot_product_attention", "upsample_bilinear2d"}
    | {"group_norm", "instance_norm", "layer_norm", "rms_norm"},
)


def generic_backend(backend_id: str) -> Backend:
    names: Any = dict.fromkeys(("name", "title", "backend_id"), backend_id)
    return Backend(**names, fusion=GENERIC_FUSION, is_for_another_machine=True)
