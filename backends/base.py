"""The shape of a backend's file."""

from collections.abc import Callable
from dataclasses import dataclass

from executorch.exir.backend.partitioner import Partitioner

from ettap.passes.fusion import FusionRules


@dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    """What users type: `backend="xnnpack"`."""
    backend_id: str
    """The name of its `BackendDetails` class, as a `DelegationSpec` has it."""
    fusion: FusionRules
    partitioner: Callable[[], Partitioner] | None = None
    payload_operators: Callable[[bytes], list[str]] | None = None
    """Lists the computing operators in a payload, without those that only move a tap out."""
