"""Which value of a reference graph each observed value stands for."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.fx import Node

from ettap.eager.forced import ForcedCall, forced_calls
from ettap.eager.interpreter import Interpreter
from ettap.eager.metrics import compare
from ettap.etrecord.inputs import Call
from ettap.measure.evidence import refuted
from ettap.measure.run import MeasuredRun
from ettap.passes.graph.matching import in_the_shape_of, match
from ettap.passes.graph.nodes import (
    first_input,
    is_call,
    is_dequantize,
    is_quantization,
    is_quantize,
    module_of,
    op_name,
)
from ettap.passes.graph.stretches import (
    computes,
    is_move,
    is_product,
    stretch_of,
)
from ettap.report.types import Unmatched
from ettap.targets.tensor_file import LazyTensors


@dataclass(frozen=True)
class Link:
    """An observed node, and the node that holds its value as a float."""

    observed: Node
    as_float: Node


def linked(
    measured: MeasuredRun, graph: Interpreter, inputs: Sequence[Call]
) -> tuple[dict[Node, Link], list[ForcedCall], list[Unmatched]]:
    """The links by node of `graph`, its calls with the runtime's values, and what has no link."""
    own = [meter.call for meter in measured.meters]
    pairs = match(graph.operators, measured.graph.operators)
    links: dict[Node, Link] = {}
    unmatched, bad_taps = [], refuted(measured.measurements)
    for node in own[0].observed:
        layer = _layer_behind(node)
        if measured.meters[0].name_of(node) in bad_taps:
            reason = "its tap shows another value than the next layers used"
            unmatched.append(Unmatched(node.name, module_of(node), reason))
        elif layer in pairs:
            if layer.meta["val"].is_floating_point() and (twin := _as_float(node)):
                links[pairs[layer]] = Link(node, twin)
        elif layer.op != "placeholder" and not (is_quantization(layer) or is_move(layer)):
            reason = "the reference has no node with this value"
            unmatched.append(Unmatched(node.name, module_of(node), reason))

    def forced(links: Mapping[Node, Link]) -> list[ForcedCall]:
        values = [{n: partial(_as_reference, call, n, links[n]) for n in links} for call in own]
        return forced_calls(graph, inputs, list(map(LazyTensors, values)))

    calls = forced(links)
    if guesses := list(_inputs_of_products(links, own[0], graph.constants)):
        closer = forced(links | {node: link for _, node, link in guesses})[0]
        links |= {
            n: link for end, n, link in guesses if _local(closer, end) > _local(calls[0], end)
        }
        calls = forced(links)
        found = {link.observed.name for link in links.values()}
        unmatched = [item for item in unmatched if item.name not in found]
    return links, calls, unmatched


def _as_reference(call: ForcedCall, node: Node, link: Link) -> Tensor:
    value: Tensor = in_the_shape_of(node, call.value(link.as_float))
    return value.to(node.meta["val"].dtype)


def _inputs_of_products(
    links: Mapping[Node, Link], own: ForcedCall, constants: Set[Node]
) -> Iterator[tuple[Node, Node, Link]]:
    """Guesses at values that no name matches, each after the end of the stretch that it would cut.

    Without them, all that a decomposed attention loses is put down to the next linear layer.
    """
    for end, link in links.items():
        stretches = stretch_of(end, links), own.stretch(link.observed)
        theirs, ours = (next(filter(is_product, reversed(each)), None) for each in stretches)
        if theirs is None or ours is None or not is_call(wanted := first_input(theirs)):
            continue
        if wanted in links or wanted in constants:
            continue
        node = first_input(ours)
        while node not in own.observed and (is_quantization(node) or _is_reshape(node)):
            node = first_input(node)
        is_usable = node in own.observed and _is_of_one_size(node, wanted)
        if (
            is_usable
            and any(map(computes, stretch_of(wanted, links)))
            and (held := _as_float(node))
        ):
            yield end, wanted, Link(node, held)


def _is_reshape(node: Node) -> bool:
    return op_name(node) in ("view_copy", "squeeze_copy", "unsqueeze_copy")


def _is_of_one_size(node: Node, wanted: Node) -> bool:
    """Whether both are of one shape; or of one static size, with other axes merged."""
    ours, theirs = node.meta["val"], wanted.meta["val"]
    if ours.dim() == theirs.dim():
        return str(ours.shape) == str(theirs.shape)
    return isinstance(size := ours.numel(), int) and str(size) == str(theirs.numel())


def _local(call: ForcedCall, node: Node) -> float:
    return compare(reference=call.local(node), actual=call.observed[node]).sqnr


def _layer_behind(node: Node) -> Node:
    while is_quantize(node) or is_dequantize(node):
        node = first_input(node)
    return node


def _as_float(node: Node) -> Node | None:
    return next(filter(is_dequantize, node.users), None) if is_quantize(node) else node
