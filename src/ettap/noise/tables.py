"""Functions of 16-bit integers that a backend interpolates in a table, as TOSA's TABLE does."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ettap.eager.interpreter import evaluate
from ettap.passes.graph.nodes import first_input, is_dequantize, is_quantize
from ettap.passes.graph.qparams import parameters_of

_STEPS_BETWEEN_ENTRIES = 2**16 // 512


def interpolation_error(node: Node, values: Mapping[Node, Any], result: Tensor) -> Tensor | None:
    """How far the line between the two nearest entries is from `result`. None without a table."""
    source, reader = first_input(node), next(iter(node.users), None)
    if reader is None or not (is_dequantize(source) and is_quantize(reader)):
        return None
    is_per_tensor = all(isinstance(n.args[1], float) for n in (source, reader))
    if not is_per_tensor or first_input(source).meta["val"].dtype != torch.int16:
        return None
    given = parameters_of(source, {first_input(source): None})
    held = parameters_of(reader, {node: None})

    def entry(index: Tensor) -> Tensor:
        at = (index * _STEPS_BETWEEN_ENTRIES - given["zero_point"]) * given["scale"]
        steps = (evaluate(node, {**values, source: at}) / held["scale"]).round().nan_to_num()
        low, high = (held[end] - held["zero_point"] for end in ("quant_min", "quant_max"))
        value: Tensor = steps.clamp(low, high) * held["scale"]
        return value

    place = (values[source] / given["scale"] + given["zero_point"]).round() / _STEPS_BETWEEN_ENTRIES
    line = torch.lerp(entry(place.floor()), entry(place.floor() + 1), place - place.floor())
    return (line - result).abs().nan_to_num(0, 0)
