"""The shape of a backend's file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from executorch.exir.backend.partitioner import Partitioner

from ettap.passes.fusion import FusionRules


@dataclass(frozen=True)
class Arithmetic:
    """How exactly a backend computes. The defaults assume the least."""

    dtype: str | None = None
    """The float type that it computes in, such as "float16", if not that of the graph."""
    wide_products: bool = False
    """Whether convolutions and matrix products sum in fp32, whatever their inputs are."""
    requantize_slack: float = 1.0
    """How far, in steps, a value may be off before it is rounded to an integer."""


@dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    """What users type: `backend="xnnpack"`."""
    title: str
    """What reports call it."""
    backend_id: str
    """The name of its `BackendDetails` class, as a `DelegationSpec` has it."""
    fusion: FusionRules
    partitioner: Callable[[], Partitioner] | None = None
    arithmetic: Callable[[Sequence[Any]], Arithmetic] = lambda compile_specs: Arithmetic()
    quantizers: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    """A PT2E quantizer for each value of `quantize=` that the backend supports."""
    payload_operators: Callable[[bytes], list[str]] | None = None
    """Lists the computing operators in a payload, without those that only move a tap out."""
