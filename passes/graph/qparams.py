"""The parameters of quantize and dequantize nodes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from ettap.passes.graph.nodes import (
    arguments_of,
    first_input,
    is_dequantize,
    is_dynamic_quantization,
    is_quantize,
)

_SINGULARS = {"scales": "scale", "zero_points": "zero_point"}


class Grid(NamedTuple):
    """The arguments of `quantize_per_tensor`."""

    scale: float
    zero_point: int
    quant_min: int
    quant_max: int
    dtype: torch.dtype


def grid_of(node: Node) -> Grid | None:
    """Of a quantize or dequantize node with one fixed scale."""
    given = arguments_of(node) if is_quantize(node) or is_dequantize(node) else {}
    if not isinstance(given.get("scale"), float) or not given.keys() >= {*Grid._fields}:
        return None
    return Grid(*(given[name] for name in Grid._fields))


def scales_in(graph: Graph) -> list[float]:
    """Those that calibration has given to single tensors."""
    return sorted({grid.scale for grid in map(grid_of, graph.nodes) if grid})


def are_among(scales: Sequence[float], known: Sequence[float]) -> bool:
    """But for the last digits, which may depend on the number of threads."""
    ours, theirs = torch.tensor(scales)[:, None], torch.tensor(known)[None]
    return bool(torch.isclose(ours, theirs, rtol=1e-3, atol=0).any(1).all())


def parameters_of(node: Node, values: Mapping[Node, Any]) -> dict[str, Any]:
    """The arguments by name. The per-channel operators use plurals; those are dropped here."""
    return {
        _SINGULARS.get(name, name): map_arg(argument, values.__getitem__)
        for name, argument in arguments_of(node).items()
    }


def step_of(node: Node, values: Mapping[Node, Any]) -> Tensor | float:
    """The scale: one for each channel or row of the tensor if it has them, else the largest."""
    given, tensor = parameters_of(node, values), values[first_input(node)]
    if not isinstance(scale := given["scale"], Tensor):
        return float(scale)
    if "axis" in given:
        return scale.float().view(-1, *[1] * (tensor.dim() - 1 - given["axis"] % tensor.dim()))
    if is_dynamic_quantization(node) and scale.numel() == tensor[..., 0].numel():
        return scale.reshape(*tensor.shape[:-1], 1).float()
    return float(scale.max())


def is_static(node: Node) -> bool:
    """Whether `node` quantizes or dequantizes with a scale that calibration has fixed."""
    return (is_quantize(node) or is_dequantize(node)) and not is_dynamic_quantization(node)


def value_step(node: Node, values: Mapping[Node, Any]) -> float | None:
    """The distance between neighbouring values of `node`, if it is quantized."""
    if is_quantize(node):
        return 1.0
    return float(torch.as_tensor(step_of(node, values)).max()) if is_dequantize(node) else None


def representable(node: Node, values: Mapping[Node, Any]) -> tuple[float, float] | None:
    """The least and the greatest float that a static quantize or dequantize node can hold."""
    given = parameters_of(node, values)
    if given.get("quant_min") is None or given.get("quant_max") is None:
        return None
    scale = torch.as_tensor(given["scale"])
    zero = torch.as_tensor(0 if given.get("zero_point") is None else given["zero_point"]).long()
    low, high = (given["quant_min"] - zero) * scale, (given["quant_max"] - zero) * scale
    return float(low.min()), float(high.max())
