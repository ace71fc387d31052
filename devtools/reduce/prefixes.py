"""The first layer that makes a model fail, where keeping layers off the delegate is no help."""

import bisect
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ettap import _upstream
from ettap._upstream import pytree
from ettap.devtools.measure.layers import culprit_of
from ettap.devtools.reduce.child import Outcome
from ettap.devtools.reduce.trial import Trials
from ettap.devtools.report.types import Culprit, Failure, Kind
from ettap.devtools.run.session import Session
from ettap.errors import EttapError
from ettap.passes.graph.nodes import has_several_outputs, is_call, is_getitem, is_tensor
from ettap.passes.graph.stretches import Stretch

_MISSING_KERNEL = re.compile(
    r"kernel '([^']+)' not found|Missing operator: \[\d+\] (\S+)"
    r"|<EdgeOpOverload: ([\w.]+)>.* was not decomposed or delegated",
    re.DOTALL,
)
_NOT_CORE_ATEN = re.compile(r"Operator (\S+) is not (?:in Core ATen|Aten Canonical)", re.IGNORECASE)


def first_failing(
    trials: Trials, failure: Failure, progress: Callable[[str], None]
) -> tuple[list[Culprit], int]:
    """By bisection over the exported graph's beginnings. Also returns the number of builds."""
    layers, outcomes = _layers(trials.exported), dict[int, Outcome]()

    def fails(count: int, trials: Trials = trials) -> bool:
        progress(f"Searching for the first layer that fails (trial {len(outcomes) + 1})")
        outcomes[count] = trials.tried(partial(_try, count=count))
        return outcomes[count].kind == failure.stage

    def fails_alike(count: int) -> bool:
        kinds = (text.partition(":")[0] for text in (outcomes[count].message, failure.message))
        return len(set(kinds)) == 1

    counts = range(len(layers) + 1)
    count = bisect.bisect_left(counts, True, key=fails)
    if count == 0 and not fails_alike(0):  # The backend has another fault, with an empty graph.
        count = bisect.bisect_left(counts, True, key=lambda n: fails(n) and fails_alike(n))
    if count == 0:
        raise EttapError(
            f"Even a model without layers fails at {failure.stage} ({outcomes[0].message}). Check "
            "the partitioner, the passes and the configurations."
        )
    if count > len(layers):
        return [], len(outcomes)
    said, builds = outcomes[count].message, len(outcomes)
    kind: Kind = "export" if failure.stage == "lowering" else "kernel"
    problem = (
        "makes lowering fail" if kind == "export" else f"makes the program fail to {failure.stage}"
    )
    if found := _MISSING_KERNEL.search(said):
        operator = next(filter(None, found.groups()))
        kind, problem = "kernel", f"needs {operator}, which is not delegated and has no kernel"
    elif found := _NOT_CORE_ATEN.search(said):
        problem = f"uses {found[1].removeprefix('torch._ops.')}, which is not in Core ATen"
    elif trials.lowering.transform_passes or trials.lowering.backend_config:
        plain, builds = (
            replace(trials.lowering, transform_passes=None, backend_config=None),
            builds + 1,
        )
        if not fails(count, replace(trials, lowering=plain)):
            kind, problem = "pass", f"{problem}, but only with your passes and configuration"
    advice = "Write the layer with other operators, and run `ettap diagnose MODEL` again."
    culprit = culprit_of(Stretch.of([layers[count - 1]]), kind, problem)
    return [culprit if kind == "pass" else replace(culprit, advice=advice)], builds


def _layers(program: ExportedProgram | torch.fx.GraphModule) -> list[Node]:
    nodes = (node for node in program.graph.nodes if is_call(node) and not is_getitem(node))
    return [node for node in nodes if is_tensor(node) or has_several_outputs(node)]


def _try(trials: Trials, count: int) -> Outcome:
    """Lower and run the first `count` layers, with all that the later ones read as outputs."""
    module = _upstream.copy_without_weights(trials.exported).module(check_guards=False)
    names = [node.name for node in _layers(trials.exported)]
    nodes, output = list(module.graph.nodes), module.graph.output_node()
    later = set(names[count:])
    stop = next((i for i, node in enumerate(nodes) if node.name in later), len(nodes) - 1)
    dropped = {node for node in nodes[stop:] if is_call(node) or node is output}
    tensors = [n for n in nodes[:stop] if is_tensor(n) and n.op != "get_attr"]
    output.args = ([n for n in tensors if not dropped.isdisjoint(n.users)] or tensors[-1:],)
    for node in reversed(nodes[stop:-1]):
        if node in dropped:
            module.graph.erase_node(node)
    module.graph.set_codegen(torch.fx.graph.CodeGen())
    module.recompile()
    plain = torch.fx.GraphModule(module, module.graph)
    inputs = pytree.tree_map_only(torch.Tensor, torch.clone, trials.calls[0])
    program = trials.lowering.program({trials.method: torch.export.export(plain, tuple(inputs))})
    with Session(program, trials.method, trials.target) as session:
        session.call(trials.calls[:1])
    return Outcome("passed")
