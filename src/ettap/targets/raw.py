"""Tensors as bare bytes, which is how runners on devices read and write them."""

import hashlib
import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ettap.errors import EttapError
from ettap.etrecord.inputs import strides_of

_SCALARS = {bool: "<?", int: "<q", float: "<d"}


def to_bytes(value: Any, dim_order: Sequence[int]) -> bytes:
    if not isinstance(value, Tensor):
        return struct.pack(_SCALARS[type(value)], value) if value is not None else b""
    flat = value.permute(tuple(dim_order)).contiguous().view(-1)
    return flat.view(torch.uint8).numpy().tobytes()


def digest_of(values: Iterable[Any]) -> str:
    """A SHA-256 of tensors and plain values, whatever their memory layouts."""
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, Tensor):
            digest.update(to_bytes(value.detach(), range(value.dim())))
            value = value.dtype, *value.shape
        digest.update(repr(value).encode())
    return digest.hexdigest()


def from_bytes(
    data: bytes, dtype: torch.dtype, shape: Sequence[int], dim_order: Sequence[int], what: str
) -> Tensor:
    """`what` names the bytes in the error."""
    size = math.prod(shape) * dtype.itemsize
    if len(data) != size:
        raise EttapError(
            f"{what} has {len(data)} bytes, but {dtype} {list(shape)} takes {size}. Check that "
            "the file was copied whole, and that it belongs to this program."
        )
    flat = torch.frombuffer(bytearray(data), dtype=dtype) if size else torch.empty(0, dtype=dtype)
    return flat.as_strided(tuple(shape), strides_of(shape, dim_order))
