"""The check of passes that put integer kernels in place of quantized layers, as Cortex-M's do.

Such passes are the backend. Each kernel's result is held against the exported graph's integers.
"""

from dataclasses import replace

from torch.fx import Node

from ettap.backends import Backend, backend_of_kernel
from ettap.eager.interpreter import Interpreter, functional
from ettap.measure.evidence import Measurement
from ettap.measure.outputs import ExpectedOutputs, Results
from ettap.measure.passes import held_against
from ettap.measure.run import MeasuredRun
from ettap.noise.rounding import Rounding
from ettap.passes.graph.matching import match
from ettap.passes.graph.nodes import ancestors, first_input, is_quantize, op_name, qualified_name
from ettap.passes.graph.stretches import is_epilogue

_ALSO_FUSED = ("clamp", "hardsigmoid")


def measure_kernel_passes(
    backend: Backend, exported: ExpectedOutputs, edge: Interpreter, actual: Results
) -> MeasuredRun:
    """`actual` are the edge graph's outputs."""
    assert backend.kernels is not None
    graph = Interpreter(functional(exported.graph.program))
    layers = [node for node in edge.operators if not _is_a_helper(node)]
    pairs, in_kernels = dict[Node, Node](), set[str]()
    for ours, theirs in match(graph.operators, layers, is_one_export=True).items():
        if theirs.meta["val"].is_floating_point() and not ours.meta["val"].is_floating_point():
            theirs = _quantized(theirs)
        elif all(any(map(is_quantize, node.users)) for node in (ours, theirs)):
            ours, theirs = _quantized(ours), _quantized(theirs)
        if ours.meta["val"].dtype == theirs.meta["val"].dtype:
            pairs[ours] = theirs
            in_kernels.update([theirs.name] * bool(backend_of_kernel(qualified_name(ours))))
    rounding = Rounding(dict.fromkeys(graph.operators, backend.kernels.arithmetic), graph.constants)
    measured = held_against(
        graph, edge, pairs, exported.calls, actual, rounding, f"{backend.title}'s passes"
    )

    def with_its_kernel(item: Measurement) -> Measurement:
        if item.row is None or item.name not in in_kernels:
            return item
        row = replace(item.row, computed_by=backend.backend_id, backend=backend.title)
        return replace(item, row=row)

    return measured.with_each(with_its_kernel)


def _is_a_helper(node: Node) -> bool:
    """Scratch memory; or a part of the next layer, with the lineage of the weighted one before."""
    if not node.all_input_nodes:
        return op_name(node) == "alloc"
    source = first_input(node)
    is_weighted = any(word in op_name(source) for word in ("conv", "linear"))
    lineages = ({each.name for each in ancestors(n)} for n in (node, source))
    return (
        is_weighted and bool(backend_of_kernel(qualified_name(node))) and set.issuperset(*lineages)
    )


def _quantized(layer: Node) -> Node:
    """The integers that it becomes, behind any activation that is fused with it."""
    node = layer
    while len(node.users) == 1 and not is_quantize(node):
        user = next(iter(node.users))
        if not (is_quantize(user) or is_epilogue(user) or op_name(user).rstrip("_") in _ALSO_FUSED):
            break
        node = user
    return node if is_quantize(node) else next(filter(is_quantize, layer.users), layer)
