"""The other ways to find the layer at fault in a delegate, each used as well as we know how.

All three see only accumulated error. Each raises the alarm below a threshold for the precision,
and may then name two places: the first value below it, and the one where the SQNR drops most.
"""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.devtools import Inspector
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


@dataclass(frozen=True)
class Answer:
    modules: frozenset[str]
    """All that it points at; none if it sees nothing wrong."""
    builds: int
    outputs: Any = None
    """Of the instrumented program; None if it has none of the model's."""


def by_ettap(exported: ExportedProgram, inputs: Any, precision: str, *, checked: bool) -> Answer:
    report = ettap.diagnose(exported, inputs, check_fidelity=checked)
    modules = frozenset(module for culprit in report.culprits for module in culprit.modules)
    return Answer(modules, report.builds, report.fidelity)


def by_upstream_tap(exported: ExportedProgram, inputs: Any, precision: str) -> Answer:
    rows, _, outputs = upstream_taps(exported, inputs)
    return Answer(_suspects(rows, precision), 1, outputs)


def upstream_taps(
    exported: ExportedProgram, inputs: Any
) -> tuple[list[tuple[set[str], float]], list[torch.Tensor], list[Any]]:
    """Each layer's modules and SQNR, its value in the runtime, and the model's outputs.

    The taps are only at the ends of layers, so that they split as few fusions as possible.
    """
    exported = functional(exported)  # Or in-place operators overwrite the tapped values.
    # XNNPACK cannot put out a dequantize node that it also reads, so its input is tapped.
    places = [first_input(n) if is_dequantize(n) else n for n in _layer_ends(exported)]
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
    return rows, [value(actual, n) for n in places], list(actual[: len(actual) - len(specs)])


def by_per_op_mode(exported: ExportedProgram, inputs: Any, precision: str) -> Answer:
    """Each operator is a delegate of its own, so the stock Inspector has a row for it."""
    program = lowered(exported, XnnpackPartitioner(per_op_mode=True), generate_etrecord=True)
    record = program.get_etrecord()
    record.update_representative_inputs(list(inputs))
    nodes = [*record.edge_dialect_program.graph.nodes, *record.exported_program.graph.nodes]
    modules = {node.name: module_of(node) for node in nodes}
    with tempfile.TemporaryDirectory() as name:
        stored, dump, buffer = (str(Path(name, file)) for file in ("record", "dump", "buffer"))
        record.save(stored)
        actual = ettap.run(program, inputs, etdump=dump, debug_buffer=buffer)
        inspector = Inspector(etdump_path=dump, etrecord=stored, debug_buffer_path=buffer)
        table = inspector.calculate_numeric_gap("SNR")
    rows = [
        ({modules[op] for op in row.aot_ops if op in modules}, _sqnr(reference, got))
        for row in table.itertuples()
        for reference, got in [(row.aot_intermediate_output, row.runtime_intermediate_output)]
        # A row whose two sides are not the same tensor would be a false alarm at once.
        if isinstance(got, torch.Tensor)
        and (getattr(reference, "shape", None), getattr(reference, "dtype", None))
        == (got.shape, got.dtype)
    ]
    return Answer(_suspects(rows, precision), 1, list(actual))


def by_bisection(exported: ExportedProgram, inputs: Any, precision: str) -> Answer:
    """Cuts the model off at the end of a layer. A crash counts as a wrong result."""
    exported = functional(exported)
    places, builds = _layer_ends(exported), 0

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

    wrong = first_wrong(len(places), is_wrong)
    return Answer(frozenset(() if wrong is None else _modules(places[wrong], places)), builds)


def first_wrong(count: int, is_wrong: Callable[[int], bool]) -> int | None:
    right, wrong = -1, count - 1
    if not is_wrong(wrong):
        return None
    while wrong - right > 1:
        middle = (right + wrong) // 2
        right, wrong = (right, middle) if is_wrong(middle) else (middle, wrong)
    return wrong


def _layer_ends(exported: ExportedProgram) -> list[Node]:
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


def _suspects(rows: Sequence[tuple[set[str], float]], precision: str) -> frozenset[str]:
    return frozenset().union(*suspected_places(rows, precision))


def suspected_places(rows: Sequence[tuple[set[str], float]], precision: str) -> list[set[str]]:
    first = next((modules for modules, sqnr in rows if sqnr < THRESHOLDS[precision]), None)
    if first is None:
        return []
    least, drops = _CEILING, []
    for _, sqnr in rows:
        drops.append(least - sqnr)
        least = min(least, sqnr)
    return [first, rows[drops.index(max(drops))][0]]
