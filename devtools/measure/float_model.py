"""What each layer loses against the float model, or against any other reference."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from ettap.devtools.eager.forced import ForcedCall, forced_calls
from ettap.devtools.eager.interpreter import Interpreter, functional
from ettap.devtools.eager.metrics import compare
from ettap.devtools.measure.influence import Influence
from ettap.devtools.measure.layers import culprit_of
from ettap.devtools.measure.run import Measured
from ettap.devtools.record.inputs import slots_of_graph
from ettap.devtools.report.types import Culprit, Range, Unmatched
from ettap.devtools.report.words import OR_ANOTHER
from ettap.devtools.run.stored import LazyTensors
from ettap.errors import EttapError
from ettap.passes.graph.matching import match
from ettap.passes.graph.nodes import (
    first_input,
    is_dequantize,
    is_quantization,
    is_quantize,
    module_of,
)
from ettap.passes.graph.qparams import is_static, representable
from ettap.passes.graph.stretches import Stretch, stretch_of


@dataclass(frozen=True)
class _Link:
    """An observed node, and the node that holds its value as a float."""

    observed: Node
    as_float: Node


@dataclass(frozen=True)
class Losses:
    influence: Influence
    """Of the reference, run on from the runtime's values."""
    by_node: Mapping[Node, Culprit]
    sqnr: Mapping[str, float]
    """The same losses, by the name of the observed value."""
    unmatched: tuple[Unmatched, ...]

    def most_harmful(self) -> tuple[Culprit, ...]:
        """An outlier can keep a layer's SQNR high while all else drowns, so the effect is tried."""
        lossy = [node for node, loss in self.by_node.items() if loss.local_sqnr < math.inf]
        found = self.influence.most_harmful(lossy)
        return (self.by_node[found[0]],) if found else ()


def measure_losses(measured: Measured, reference: ExportedProgram) -> Losses:
    graph, own = Interpreter(functional(reference)), [meter.call for meter in measured.meters]
    slots = slots_of_graph(reference)
    if (len(slots), len(graph.outputs)) != (len(own[0].inputs), len(measured.graph.outputs)):
        raise EttapError(
            "The reference has other inputs or outputs than the model. Pass the model that "
            "this one was made from."
        )
    inputs = [
        [v.to(slot.dtype) if slot.dtype else v for v, slot in zip(call.inputs, slots, strict=True)]
        for call in own
    ]
    pairs = match(graph.operators, measured.graph.operators)
    links: dict[Node, _Link] = {}
    unmatched = []
    for node in own[0].observed:
        layer = _layer_behind(node)
        if layer in pairs:
            if layer.meta["val"].is_floating_point() and (twin := _as_float(node)):
                links[pairs[layer]] = _Link(node, twin)
        elif layer.op != "placeholder" and not is_quantization(layer):
            reason = "the reference has no node with this value"
            unmatched.append(Unmatched(node.name, module_of(node), reason))

    def as_reference(call: ForcedCall, node: Node) -> Tensor:
        value: Tensor = call.value(links[node].as_float)
        return value.to(node.meta["val"].dtype)

    observed = [LazyTensors({n: partial(as_reference, call, n) for n in links}) for call in own]
    calls = forced_calls(graph, inputs, observed)

    def loss(node: Node) -> Culprit:
        floats = [call.local(node) for call in calls]
        sqnr, index = min(
            (compare(reference=floats[i], actual=call.observed[node]).sqnr, i)
            for i, call in enumerate(calls)
        )
        held, limits = links[node].as_float, None
        if is_static(held):
            limits = representable(held, {n: own[index].value(n) for n in held.all_input_nodes})
        stretch = Stretch.of(stretch_of(node, links), graph.constants)
        problem = OR_ANOTHER * stretch.has_several_layers()
        problem += "loses most to quantization; the backend computes it faithfully"
        extent = limits and _range(limits, floats)
        return culprit_of(stretch, "quantization", problem, sqnr, call=index, range=extent)

    losses = {node: loss(node) for node in links}
    by_name = {links[node].observed.name: item.local_sqnr for node, item in losses.items()}
    return Losses(Influence(graph, calls, graph.results(inputs)), losses, by_name, tuple(unmatched))


def _layer_behind(node: Node) -> Node:
    while is_quantize(node) or is_dequantize(node):
        node = first_input(node)
    return node


def _as_float(node: Node) -> Node | None:
    return next(filter(is_dequantize, node.users), None) if is_quantize(node) else node


def _range(limits: tuple[float, float], tensors: Sequence[Tensor]) -> Any:
    values = torch.cat([tensor.float().flatten() for tensor in tensors])
    if not values.numel():
        return None
    # A value within half a step of the range is rounded, not clipped.
    slack = (limits[1] - limits[0]) / 510
    clipped = (values < limits[0] - slack) | (values > limits[1] + slack)
    return Range(limits, (float(values.min()), float(values.max())), float(clipped.float().mean()))
