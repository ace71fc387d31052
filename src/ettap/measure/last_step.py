"""Quantized outputs that the tapped and the untapped program round differently at the very end."""

from typing import Any

from torch import Tensor
from torch.fx import Node

from ettap.eager.metrics import same_bits
from ettap.measure.outputs import Results
from ettap.measure.run import MeasuredRun
from ettap.measure.stretches import StretchMeter
from ettap.passes.graph.nodes import is_dequantize


def differs_in_the_last_step(measured: MeasuredRun, untapped: Results) -> bool:
    """Whether the proof of the tapped run holds for these outputs too, with no wider allowance.

    Each is within a step of the tapped one, and would pass as the result of the last stretch.
    """
    calls = zip(measured.meters, measured.outputs, untapped, strict=True)
    return all(
        same_bits([tapped], [actual]) or _passes(meter, node, tapped=tapped, actual=actual)
        for meter, own, other in calls
        for node, tapped, actual in zip(measured.graph.outputs, own, other, strict=True)
    )


def _passes(meter: StretchMeter, node: Any, *, tapped: Tensor, actual: Tensor) -> bool:
    if not (isinstance(node, Node) and is_dequantize(node) and tapped.shape == actual.shape):
        return False
    if not isinstance(step := node.args[1], float):
        return False
    is_near = bool((((actual - tapped) / step).round().abs() <= 1).all())
    return is_near and meter.measure(meter.stretch(node), actual)[0].excess <= 1
