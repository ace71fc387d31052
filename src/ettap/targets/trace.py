"""What one run of a tapped program has shown."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ettap.backends import Interior
from ettap.etrecord.inputs import Call
from ettap.targets.results import Outputs


@dataclass(frozen=True)
class TracedCall:
    """The inputs of one call, and all that was observed in it."""

    inputs: Call
    taps: Mapping[str, Tensor]
    outputs: Sequence[Any] | None = None
    """None if the run did not keep them."""
    state: Mapping[str, Tensor] = field(default_factory=dict)
    """The mutable buffers that were observed, as the call found them."""
    written: Mapping[str, Tensor] = field(default_factory=dict)
    """And as it left them."""
    interiors: Mapping[str, Interior] = field(default_factory=dict)
    """What a simulator has seen on the way to each tap."""


@dataclass(frozen=True)
class Trace:
    """What one run has shown: calls in order, on one loaded program."""

    calls: Sequence[TracedCall]
    wide_sums: frozenset[str] = frozenset()
    """The ids of the backends that are known to have summed fp16 products in fp32."""
    device: str = ""
    unverified: frozenset[int] = frozenset()
    """The positions of the inputs that the run may have had other values for."""
    simulated: frozenset[str] = frozenset()
    """The ids of the backends whose simulators stood in for them."""

    @staticmethod
    def of(inputs: Sequence[Call], results: Sequence[Outputs], **facts: Any) -> "Trace":
        pairs = zip(inputs, results, strict=True)
        return Trace(
            [TracedCall(c, r.taps, list(r), r.state, r.written, r.interiors) for c, r in pairs],
            results[0].wide_sums,
            results[0].device,
            **facts,
        )
