"""What each layer loses against the float model, or against any other reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from ettap._upstream import pytree
from ettap.devtools.diagnose.examination import OR_ANOTHER, Examination
from ettap.devtools.diagnose.influence import most_harmful
from ettap.devtools.diagnose.layers import Stretch
from ettap.devtools.diagnose.matching import match
from ettap.devtools.diagnose.metrics import compare
from ettap.devtools.diagnose.quantized import is_static, representable
from ettap.devtools.diagnose.replay import HALF_DTYPES, Replay, functional
from ettap.devtools.diagnose.subject import Model, export, open_model
from ettap.devtools.diagnose.trace import Trace, trace
from ettap.devtools.record.inputs import slots_of_graph
from ettap.devtools.report.findings import Culprit, Range, Unmatched
from ettap.devtools.run.stored import LazyTensors
from ettap.errors import EttapError
from ettap.passes.nodes import first_input, is_dequantize, is_quantization, is_quantize, module_of
from ettap.passes.stretches import stretch_of


def reference_program(
    reference: Model,
    arguments: tuple[Sequence[Any], dict[str, Any]],
    dynamic_shapes: Any = None,
    method: str = "forward",
) -> ExportedProgram:
    """The reference as a graph in which each node keeps its value."""
    opened = open_model(reference, method)
    if isinstance(opened, torch.nn.Module):
        # The model under test may be the half-precision form of the reference.
        dtype = next((p.dtype for p in opened.parameters() if p.is_floating_point()), None)
        args, kwargs = pytree.tree_map_only(
            Tensor, lambda x: x.to(dtype) if dtype and x.dtype in HALF_DTYPES else x, arguments
        )
        opened = export(opened, args, kwargs, dynamic_shapes)
    return functional(opened)


@dataclass(frozen=True)
class _Link:
    """An observed node, and the node that holds its value as a float."""

    observed: Node
    as_float: Node


class ReferenceLoss:
    """Runs the reference on from the runtime's values, as `trace` does for local error.

    Attributes:
        expected: The reference's own outputs in each call.
        ranking: Each matched layer's loss, the largest first.
        sqnr: That loss by the name of the observed node.
        unmatched: The observed values that the reference does not have.
    """

    def __init__(self, examination: Examination, reference: ExportedProgram) -> None:
        self._replay = replay = Replay(reference)
        slots = slots_of_graph(reference)
        if (len(slots), len(replay.outputs)) != (
            len(examination.calls[0]),
            len(examination.replay.outputs),
        ):
            raise EttapError(
                "The reference has other inputs or outputs than the model. Pass the model that "
                "this one was made from."
            )
        self._calls = [
            [v.to(slot.dtype) if slot.dtype else v for v, slot in zip(call, slots, strict=True)]
            for call in examination.calls
        ]
        pairs = match(replay.operators, examination.replay.operators)
        links: dict[Node, _Link] = {}
        self.unmatched: list[Unmatched] = []
        for node in examination.traces[0].observed:
            layer = _layer_behind(node)
            if layer in pairs:
                if layer.meta["val"].is_floating_point() and (twin := _as_float(node)):
                    links[pairs[layer]] = _Link(node, twin)
            elif layer.op != "placeholder" and not is_quantization(layer):
                reason = "the reference has no node with this value"
                self.unmatched.append(Unmatched(node.name, module_of(node), reason))

        def as_reference(run: Trace, node: Node) -> Tensor:
            value: Tensor = run.forced(links[node].as_float)
            return value.to(node.meta["val"].dtype)

        observed = [
            LazyTensors({node: partial(as_reference, run, node) for node in links})
            for run in examination.traces
        ]
        self._traces = trace(replay, self._calls, observed)
        self.expected = replay.results(self._calls)
        self._losses = {node: self._loss(node, links, examination) for node in links}
        self.sqnr = {
            links[node].observed.name: loss.local_sqnr for node, loss in self._losses.items()
        }
        self.ranking = sorted(self._losses.values(), key=lambda loss: loss.local_sqnr)

    def most_harmful(self) -> Culprit | None:
        """An outlier can keep a layer's SQNR high while all else drowns, so the effect is tried."""
        found = most_harmful(self._replay, self._calls, self._traces, list(self._losses))
        return self._losses[found[0]] if found else None

    def _loss(self, node: Node, links: dict[Node, _Link], examination: Examination) -> Culprit:
        floats = [run.local(node) for run in self._traces]
        errors = [
            compare(reference=value, actual=run.observed[node])
            for value, run in zip(floats, self._traces, strict=True)
        ]
        call = min(range(len(errors)), key=lambda index: errors[index].sqnr)
        grid, limits = links[node].as_float, None
        if is_static(grid):
            run = examination.traces[call]
            limits = representable(grid, {n: run.forced(n) for n in grid.all_input_nodes})
        stretch = Stretch.of(stretch_of(node, links), self._replay.constants)
        return stretch.culprit(
            "quantization",
            OR_ANOTHER * stretch.is_unclear(count_moves=False)
            + "loses most to quantization; the backend computes it faithfully",
            errors[call].sqnr,
            call=call,
            range=limits and _range(limits, floats),
        )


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
