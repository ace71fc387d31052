"""What a .pte is made of, as plain data."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Inventory:
    """All that can be read from a program without its model. Counts are over all its methods."""

    size: int
    """With its .ptd, in bytes."""
    signatures: Mapping[str, str]
    """Of each method: the types and shapes of its inputs and outputs."""
    delegates: Counter[str]
    """By the backend's title."""
    kernels: Counter[str]
    """The calls of operators outside any delegate."""
    operators: Counter[str]
    """Those inside the delegates whose payloads ettap can read. So are the next two."""
    dtypes: Counter[str]
    scales: Counter[str]
    """The quantized weights, by how many of their elements share a scale."""
    weights: frozenset[str]
    """A digest of each that can be read. Those that calibration changes are left out."""
    is_quantized: bool
    float_type: str
    """The narrowest that it is known to compute in, as torch calls it."""
