"""What Arm's passes fuse on the way to TOSA, and how TOSA computes."""

import math
from typing import Any

from torch.fx import Node

from ettap.backends.base import Arithmetic
from ettap.backends.generic import BATCH_NORMS, CLAMPS
from ettap.passes.graph.fusion import Fusion, FusionRules
from ettap.passes.graph.nodes import first_input, is_dequantize, is_quantize, op_name

_SUMS = ("add", "sub")
_SAME_SCALE = 1e-6


def _is_clamped_into_integers(node: Node) -> bool:
    """A quantizer puts no Q/DQ pair between a layer and its clamp, so the value has no scale."""
    return bool(node.users) and all(
        op_name(user) in CLAMPS
        and (all(map(is_quantize, user.users)) or _is_clamped_into_integers(user))
        for user in node.users
    )


def _is_left_unrounded(node: Node) -> bool:
    """Two sums that work on one 32-bit scale are joined without the 8-bit value between them."""
    if not is_quantize(node) or (scale := _scale_of_sum(first_input(node))) is None:
        return False
    scales = (_scale_of_sum(reader) for twin in node.users for reader in twin.users)
    return any(other and math.isclose(other, scale, rel_tol=_SAME_SCALE) for other in scales)


def _scale_of_sum(node: Node) -> float | None:
    """The 32-bit scale is a fixed share of the larger of its operands'."""
    scales: list[Any] = [n.args[1] for n in node.all_input_nodes if is_dequantize(n)]
    is_static = scales and all(isinstance(scale, float) for scale in scales)
    return max(scales) if op_name(node) in _SUMS and is_static else None


FUSION = FusionRules(
    pairs=(
        Fusion({"convolution"}, BATCH_NORMS),
        Fusion({"convolution"} | BATCH_NORMS, {"mul"}, with_constant=True),
        Fusion(CLAMPS, CLAMPS),
    ),
    # The integer profile has no float tensor to put out.
    quantized_tap="quantize",
    is_inner=lambda node: _is_clamped_into_integers(node) or _is_left_unrounded(node),
)

ARITHMETIC = Arithmetic(
    # TOSA's integer operators are exact. RESCALE rounds to the nearest step, and its DOUBLE_ROUND
    # mode first moves a value by up to 2**30 in 2**32.
    requantize_slack=0.25,
    fuses_qdq_before=_SUMS,
)
"""Floats keep the graph's type, and any sum may be as narrow as that."""
