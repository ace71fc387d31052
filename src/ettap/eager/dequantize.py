"""Large weights, dequantized to the same bits as by PyTorch, without its 64-bit temporaries."""

from typing import Any

import torch
from torch import Tensor

SPED_UP = ("dequantize_per_tensor", "dequantize_per_channel")
_LARGE = 2**16
"""Elements."""


def dequantized(operator: str, args: Any, kwargs: Any) -> Tensor | None:
    """None if this call is not one that gains."""
    value: Tensor = args[0]
    scale, zero, axis = args[1:4]
    is_float = kwargs.get("out_dtype") in (None, torch.float32)
    if not is_float or value.numel() < _LARGE:
        return None
    if operator == "dequantize_per_tensor" and isinstance(scale, float):
        return value.float().sub_(zero).mul_(scale)
    if operator != "dequantize_per_channel" or value.itemsize > 2 or scale.dtype != torch.float32:
        return None
    shape = [1] * value.dim()
    shape[axis] = -1
    result = value.float() if zero is None else value.float().sub_(zero.float().view(shape))
    return result.mul_(scale.view(shape))
