"""What each layer loses against the float model, or against any other reference."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from ettap.eager.interpreter import Interpreter, functional
from ettap.eager.metrics import compare, is_finite
from ettap.errors import EttapError
from ettap.etrecord.inputs import slots_of_graph
from ettap.measure.evidence import refuted
from ettap.measure.influence import Influence
from ettap.measure.layers import culprit_of
from ettap.measure.links import Link, linked
from ettap.measure.run import MeasuredRun
from ettap.noise.constants import FP16_MAX, LOSSY_DB, USELESS_DB
from ettap.passes.graph.nodes import (
    is_quantization,
    is_tensor,
    module_of,
    op_name,
)
from ettap.passes.graph.qparams import is_static, representable
from ettap.passes.graph.stretches import (
    Stretch,
    main_operator,
    stretch_of,
)
from ettap.report.types import Culprit, Range, Unmatched
from ettap.report.words import OR_ANOTHER

_BINS = 48
_WIDER = "Compute it in fp32, or scale its inputs down, and run `ettap diagnose MODEL` again."


@dataclass(frozen=True)
class Losses:
    """Each layer's loss against the float model."""

    influence: Influence
    """Of the reference, run on from the runtime's values."""
    by_node: Mapping[Node, Culprit]
    sqnr: Mapping[str, float]
    """The same losses, by the name of the observed value."""
    unmatched: tuple[Unmatched, ...]
    measured: MeasuredRun
    links: Mapping[Node, Link]


def measure_losses(measured: MeasuredRun, reference: ExportedProgram) -> Losses:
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
    links, calls, unmatched = linked(measured, graph, inputs)
    cause = lost_to(measured)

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
        stretch = replace(stretch, main=main_operator(stretch.layers[::-1]))  # Not its mask's cast.
        problem = OR_ANOTHER * stretch.has_several_layers()
        problem += f"does most harm with what it loses to {cause}"
        extent = limits and _range(limits, floats)
        return culprit_of(stretch, "quantization", problem, sqnr, call=index, range=extent)

    victims, losses = _victims(measured), dict[Node, Culprit]()
    for node, link in links.items():
        if link.observed.name in victims:
            reason = "a fault has spoiled it or its inputs, so its loss says nothing"
            unmatched.append(Unmatched(link.observed.name, module_of(node), reason))
        else:
            losses[node] = loss(node)
    by_name = {links[node].observed.name: item.local_sqnr for node, item in losses.items()}
    return Losses(
        Influence(graph, calls, graph.results(inputs)),
        losses,
        by_name,
        tuple(unmatched),
        measured,
        links,
    )


def _victims(measured: MeasuredRun) -> set[str]:
    """The values that a fault has made garbage, and those whose ranges were not meant for that."""
    spoiled, victims = set[str](), set[str]()
    bad_taps = refuted(measured.measurements)
    right = {m.name for m in measured.measurements if m.skips and not m.is_doubtful}
    for item in measured.measurements:
        if item.skips or item.row is None or item.name in bad_taps:
            continue
        if not spoiled.isdisjoint(item.reads):
            victims.add(item.name)
        is_wrong = item.excess > 1 and not (
            item.overflows or item.unset_buffer or item.name in right
        )
        is_garbage = item.row.accumulated_sqnr < USELESS_DB
        if is_garbage and (is_wrong or item.rounds_scales or item.name in victims):
            spoiled.add(item.name)
        if is_wrong and item.is_lossy:
            victims.add(item.name)
    return victims


def lost_to(measured: MeasuredRun) -> Any:
    if measured.is_compressed or any(map(is_quantization, measured.graph.operators)):
        return "quantization"
    is_half = (m.row.precision in ("fp16", "bf16") for m in measured.measurements if m.row)
    return "half precision" if any(is_half) else "the rewrite"


def overflows(losses: Losses, sqnr: float) -> Iterator[Culprit]:
    """Where the model's own graph makes Inf in fp16, the float model does not, and that does harm.

    `sqnr` is that of the outputs against the float model's.
    """
    graph = losses.measured.graph
    halves = {n for n in graph.operators if is_tensor(n) and n.meta["val"].dtype == torch.float16}
    for node, link in losses.links.items() if halves and not sqnr >= LOSSY_DB else ():
        for index, meter in enumerate(losses.measured.meters):
            values = meter.call.run(stretch := meter.call.stretch(link.observed)) or {}
            made = (
                each
                for each in stretch
                if each in halves and each in values and values[each].isinf().any()
                if all(is_finite(values[source]) for source in each.all_input_nodes)
            )
            if (first := next(made, None)) is None:
                continue
            wide = losses.influence.calls[index]
            sizes = [
                float(value.abs().max())
                for value in (wide.run(wide.stretch(node)) or {}).values()
                if isinstance(value, Tensor) and value.is_floating_point() and value.numel()
            ]
            is_new = all(map(math.isfinite, sizes)) and max(sizes, default=0) > FP16_MAX
            if is_new and (harm := losses.influence.harm({node})) < LOSSY_DB:
                problem = (
                    f"has an fp16 overflow in the model itself: its {op_name(first)} reaches "
                    f"{max(sizes):.3g} in the float model, and fp16 ends at 65504"
                )
                facts = {"call": index, "computed_by": "the model itself", "advice": _WIDER}
                yield culprit_of(Stretch.of([first]), "precision", problem, harm, **facts)
            if is_new:
                break


def _range(limits: tuple[float, float], tensors: Sequence[Tensor]) -> Any:
    values = torch.cat([tensor.float().flatten() for tensor in tensors])
    if not (values := values[values.isfinite()]).numel():
        return None
    # A value within half a step of the range is rounded, not clipped.
    slack = (limits[1] - limits[0]) / 510
    clipped = (values < limits[0] - slack) | (values > limits[1] + slack)
    counts = tuple(map(int, torch.histc(values, _BINS)))
    needed = float(values.min()), float(values.max())
    return Range(limits, needed, float(clipped.float().mean()), counts)
