"""The other ways to find the layer at fault in a delegate, each used as well as we know how.

All see only accumulated error. Each raises the alarm below a threshold for the precision, and may
then name two places: the first value below it, and the one where the SQNR drops most.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.devtools import intermediate_output_tap as upstream
from executorch.exir import to_edge_transform_and_lower
from torch.export import ExportedProgram
from torch.fx import Node

import ettap
from benchmarks.meter import lowered
from ettap import _upstream
from ettap.eager.interpreter import functional
from ettap.eager.metrics import compare
from ettap.passes.graph.nodes import (
    constant_nodes,
    first_input,
    is_call,
    is_dequantize,
    is_quantize,
    is_tensor,
    module_of,
    op_name,
    producer,
)
from ettap.passes.graph.stretches import computes, is_epilogue, stretch_of

THRESHOLDS = {"fp32": 80.0, "fp16": 40.0, "int8": 18.0, "dynamic_int8": 18.0}
"""In dB: a little below the worst value of the healthy models."""
_CEILING = 150.0


def upstream_taps(
    exported: ExportedProgram, inputs: Any, choose: Callable[[ExportedProgram], list[Node]]
) -> tuple[list[tuple[set[str], float]], list[torch.Tensor]]:
    """The modules and the SQNR of each chosen node, and its value in the runtime."""
    exported = functional(exported)  # Or in-place operators overwrite the tapped values.
    # XNNPACK cannot put out a dequantize node that it also reads, so its input is tapped.
    places = [first_input(n) if is_dequantize(n) else n for n in choose(exported)]
    places = list(dict.fromkeys(places))
    names = [node.name for node in places]
    rules = (lambda node: node.name in names, upstream.FULL_TENSOR)
    tapped, specs = upstream.tap_intermediate_outputs_(
        _upstream.copy_without_weights(exported), rules=rules
    )
    eager = tapped.module()
    # Attention's kernel may lay its result out otherwise than it did when the view was traced.
    for node in eager.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
        node.target = torch.ops.aten.reshape.default
    eager.recompile()
    expected = _upstream.pytree.tree_leaves(eager(*inputs))
    edge = to_edge_transform_and_lower(tapped, partitioner=[XnnpackPartitioner()])
    upstream.strip_taps_(edge)
    actual = ettap.run(edge.to_executorch(), inputs)
    by_name = {spec.node_name: spec.output_index for spec in specs}

    def value(values: Sequence[torch.Tensor], node: Node) -> torch.Tensor:
        return values[by_name[node.name]].float() - (node.args[2] if is_quantize(node) else 0)

    rows = [(_modules(n, places), _sqnr(value(expected, n), value(actual, n))) for n in places]
    return rows, [value(actual, n) for n in places]


def builds_of_bisection(exported: ExportedProgram, inputs: Any, precision: str) -> int:
    """Cuts the model off at the end of a layer. A crash counts as a wrong result."""
    exported = functional(exported)
    places, builds = layer_ends(exported), 0

    def is_wrong(index: int) -> bool:
        nonlocal builds
        builds += 1
        module = exported.module()
        end = next(node for node in module.graph.nodes if node.name == places[index].name)
        module.graph.output_node().args = ((end,),)
        module.graph.set_codegen(torch.fx.graph.CodeGen())
        module.graph.eliminate_dead_code()
        module.recompile()
        try:
            (actual,) = ettap.run(lowered(torch.export.export(module, inputs)), inputs)
        except Exception:
            return True
        return _sqnr(module(*inputs)[0], actual) < THRESHOLDS[precision]

    first_wrong(len(places), is_wrong)
    return builds


def first_wrong(count: int, is_wrong: Callable[[int], bool]) -> int | None:
    right, wrong = -1, count - 1
    if not is_wrong(wrong):
        return None
    while wrong - right > 1:
        middle = (right + wrong) // 2
        right, wrong = (right, middle) if is_wrong(middle) else (middle, wrong)
    return wrong


def every_tensor(exported: ExportedProgram) -> list[Node]:
    """As Polygraphy's `--trt-outputs mark all`: each float value that depends on the inputs."""
    constants = constant_nodes(exported.graph, exported.graph_signature)
    values = (n for n in exported.graph.nodes if is_call(n) and is_tensor(n) and n not in constants)
    return [node for node in values if node.meta["val"].is_floating_point() and node.users]


def layer_ends(exported: ExportedProgram) -> list[Node]:
    """Not before a batch norm or an activation, and behind a quantized group's dequantize node."""
    constants = constant_nodes(exported.graph, exported.graph_signature)
    ends = []
    for node in filter(is_call, exported.graph.nodes):
        if is_tensor(node) and node not in constants and computes(producer(node)):
            user = next(iter(node.users), None)
            if user is None or (len(node.users) == 1 and is_epilogue(user)):
                continue
            if node.meta["val"].is_floating_point() and "dropout" not in op_name(node):
                is_static = is_quantize(user) and not isinstance(user.args[1], Node)
                ends.append(next(iter(user.users)) if is_static else node)
    return ends


def _modules(end: Node, places: Sequence[Node]) -> set[str]:
    return {module_of(node) for node in stretch_of(end, set(places)) if computes(node)}


def _sqnr(reference: torch.Tensor, actual: torch.Tensor) -> float:
    return max(-_CEILING, min(_CEILING, compare(reference=reference, actual=actual).sqnr))


def suspected_places(rows: Sequence[tuple[set[str], float]], precision: str) -> list[set[str]]:
    first = next((modules for modules, sqnr in rows if sqnr < THRESHOLDS[precision]), None)
    if first is None:
        return []
    least, drops = _CEILING, []
    for _, sqnr in rows:
        drops.append(least - sqnr)
        least = min(least, sqnr)
    return [first, rows[drops.index(max(drops))][0]]
