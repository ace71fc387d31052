"""What one run of a tapped program has shown."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ettap.backends import Interior
from ettap.etrecord.inputs import Call
from ettap.etrecord.manifest import Record
from ettap.targets.integer_interface import as_float
from ettap.targets.results import HalfPrecision, Outputs
from ettap.targets.tensor_file import LazyTensors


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
    half_precision: HalfPrecision = field(default_factory=HalfPrecision)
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
            results[0].half_precision,
            results[0].device,
            **facts,
        )

    def unpacked(self, record: Record) -> "Trace":
        """With floats where a delegate has left integers in a float tensor's memory."""
        if not (packed := record.manifest.packed):
            return self
        nodes = {node.name: node for node in record.reference.graph.nodes}
        writes = record.reference.graph_signature.buffers_to_mutate
        sources = {name: name for name in packed} | {writes[n]: n for n in packed if n in writes}

        def read(values: Mapping[str, Tensor], name: str) -> Any:
            if (source := sources.get(name)) is None:
                return values[name]
            value = values[name]
            integers = value.as_strided([value.numel()], [1]).view(getattr(torch, packed[source]))
            return as_float(integers.as_strided(value.shape, value.stride()), nodes[source])

        def each(values: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
            return LazyTensors({name: partial(read, values, name) for name in values})

        calls = [
            replace(call, taps=each(call.taps), state=each(call.state), written=each(call.written))
            for call in self.calls
        ]
        return replace(self, calls=calls)
