"""Why a tensor loses much when it is quantized."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ettap.eager.forced import ForcedCall
from ettap.noise.constants import VERY_DIFFERENT
from ettap.passes.graph.nodes import first_input, is_quantization, op_name
from ettap.passes.graph.qparams import parameters_of
from ettap.passes.graph.stretches import is_move
from ettap.report.types import Range

Cause = tuple[Any, str]
_ROUNDING: Cause = "rounding", ""
_STEPS = 255


def of_activations(value: Tensor, extent: Range | None, held: Node) -> Cause:
    """`value` is the float layer's, and `held` the node that has it after quantization."""
    value = value.float().nan_to_num(0, 0, 0)
    if extent is None or value.numel() < 2:
        return _ROUNDING
    (low, high), (least, most) = extent.representable, extent.needed
    rounding = ((high - low) / _STEPS) ** 2 / 12
    if extent.clipped_share and float((value - value.clamp(low, high)).square().mean()) > rounding:
        return "clipping", (
            f"clipping: {extent.clipped_share:.1%} of its values lie outside [{low:.3g}, "
            f"{high:.3g}], and they span [{least:.3g}, {most:.3g}]"
        )
    if (most - least) * VERY_DIFFERENT < high - low and _is_concatenated(held):
        return "shared_scale", (
            f"one scale is shared across a concatenation: it spans [{low:.3g}, {high:.3g}], and "
            f"this part only [{least:.3g}, {most:.3g}]"
        )
    channels = torch.atleast_2d(value).movedim(1 if value.dim() == 4 else -1, 0).flatten(1).abs()
    if min(channels.shape) > 1:
        sizes = _quantile(channels, 0.9)
        usual = float(sizes[sizes > 0].median())  # A channel that is always zero needs no range.
        if usual * VERY_DIFFERENT < sizes.max():
            return "channel_ranges", (
                "channels of very different range share one scale: the widest reaches "
                f"{sizes.max():.3g}, and half stay below {usual:.3g}"
            )
    bulk, peak = float(_quantile(value.abs().flatten(), 0.99)), max(abs(low), abs(high))
    if bulk * VERY_DIFFERENT < peak:
        return "outlier", f"an outlier has set its range to {peak:.3g}; 99% stay below {bulk:.3g}"
    return _ROUNDING


def of_weights(dequantize: Node, call: ForcedCall) -> Cause:
    rows = torch.atleast_2d(call.value(dequantize)).flatten(1).abs().float()
    given = parameters_of(dequantize, {n: call.value(n) for n in dequantize.all_input_nodes})
    peaks = rows.amax(1)
    is_shared = torch.as_tensor(given.get("scale", ())).numel() == 1
    if is_shared and peaks.median() * VERY_DIFFERENT < peaks.max():
        return "channel_ranges", (
            "its weights' channels are of very different range, and share one scale: the widest "
            f"reaches {peaks.max():.3g}, and half stay below {peaks.median():.3g}"
        )
    if (share := float((rows * VERY_DIFFERENT < peaks[:, None]).float().mean())) > 0.9:
        return "outlier", (
            f"outliers of up to {peaks.max():.3g} among its weights leave {share:.0%} of them "
            "an eighth of their range or less"
        )
    return _ROUNDING


def _quantile(values: Tensor, share: float) -> Tensor:
    return values.kthvalue(max(1, int(share * values.shape[-1])), -1).values


def _is_concatenated(node: Node) -> bool:
    """Whether it goes into a concatenation, or is a part that was cut from one."""

    def feeds(node: Node) -> bool:
        return any(op_name(n) == "cat" or (is_quantization(n) and feeds(n)) for n in node.users)

    source = node
    while is_quantization(source) or (is_move(source) and op_name(source) != "cat"):
        source = first_input(source)
    return feeds(node) or op_name(source) == "cat"
