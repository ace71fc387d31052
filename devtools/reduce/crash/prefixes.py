"""The first layer that makes a model fail, where keeping layers off the delegate is no help."""

import bisect
import contextlib
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ettap import _upstream
from ettap._upstream import pytree
from ettap.devtools.eager.interpreter import Interpreter
from ettap.devtools.measure.layers import culprit_of
from ettap.devtools.record.inputs import Call
from ettap.devtools.reduce.child import Outcome, TrialError
from ettap.devtools.reduce.crash import clues
from ettap.devtools.reduce.trial import Trials
from ettap.devtools.report.types import Culprit, Kind
from ettap.devtools.run.session import Session
from ettap.errors import EttapError, Stage, StageError
from ettap.passes.extract import extract
from ettap.passes.graph.nodes import (
    has_several_outputs,
    is_call,
    is_getitem,
    is_tensor,
    module_of,
    op_name,
    source_ops,
)
from ettap.passes.graph.stretches import Stretch

_MISSING_KERNEL = re.compile(
    r"kernel '([^']+)' not found|Missing operator: \[\d+\] (\S+)"
    r"|<EdgeOpOverload: ([\w.]+)>.* was not decomposed or delegated",
    re.DOTALL,
)
_NOT_CORE_ATEN = re.compile(r"Operator (\S+) is not (?:in Core ATen|Aten Canonical)", re.IGNORECASE)


def lacks_an_operator(said: str) -> bool:
    return bool(_MISSING_KERNEL.search(said) or _NOT_CORE_ATEN.search(said))


def first_failing(
    trials: Trials, failed: StageError, progress: Callable[[str], None]
) -> Culprit | None:
    """The layer that the error names, if it fails alone; or by bisection over the beginnings."""
    layers, outcomes = _layers(trials.exported), dict[int, Outcome]()

    def tried(work: Callable[[Trials], Outcome], trials: Trials = trials) -> Outcome:
        progress(f"Searching for the first layer that fails (trial {len(trials.made) + 1})")
        return trials.tried(work)

    def fails(count: int) -> bool:
        if count not in outcomes:
            outcomes[count] = tried(partial(_try, count=count))
        return outcomes[count].kind == failed.stage

    def fails_alike(count: int) -> bool:
        kinds = (text.partition(":")[0] for text in (outcomes[count].message, failed.said))
        return len(set(kinds)) == 1

    def blamed(layer: Node, work: Callable[[Trials], Outcome], said: str) -> Culprit:
        kind, problem = _problem(failed.stage, said)
        lowering = trials.lowering
        if not lacks_an_operator(said) and (lowering.transform_passes or lowering.backend_config):
            plain = replace(lowering, transform_passes=None, backend_config=None)
            if tried(work, replace(trials, lowering=plain)).kind != failed.stage:
                problem += ", but only with your passes and configuration"
                return culprit_of(Stretch.of([layer]), "pass", problem)
        advice = "Write the layer with other operators, and run `ettap diagnose MODEL` again."
        return culprit_of(Stretch.of([layer]), kind, problem, advice=advice)

    if layer := _named(layers, failed):
        work = partial(_try_alone, name=layer.name)
        with contextlib.suppress(TrialError):  # Not every layer can be cut out.
            # An error about an operator is about that layer. Any other may come with every graph.
            if clues.is_alike(alone := tried(work), failed) and (
                lacks_an_operator(alone.message) or not fails(0)
            ):
                return blamed(layer, work, alone.message)

    counts = range(len(layers) + 1)
    count = bisect.bisect_left(counts, True, key=fails)
    if count == 0 and not fails_alike(0):  # The backend has another fault, with an empty graph.
        count = bisect.bisect_left(counts, True, key=lambda n: fails(n) and fails_alike(n))
    if count == 0:
        raise EttapError(
            f"Even a model without layers fails at {failed.stage} ({outcomes[0].message}). Check "
            "the partitioner, the passes and the configurations."
        )
    if count > len(layers):
        return None
    return blamed(layers[count - 1], partial(_try, count=count), outcomes[count].message)


def _problem(stage: Stage, said: str) -> tuple[Kind, str]:
    kind: Kind = "export" if stage == "lowering" else "kernel"
    if found := _MISSING_KERNEL.search(said):
        operator = next(filter(None, found.groups()))
        return "kernel", f"needs {operator}, which is not delegated and has no kernel"
    if found := _NOT_CORE_ATEN.search(said):
        return kind, f"uses {found[1].removeprefix('torch._ops.')}, which is not in Core ATen"
    return kind, "makes lowering fail" if kind == "export" else f"makes the program fail to {stage}"


def _named(layers: list[Node], failed: StageError) -> Node | None:
    """The error's nodes are of a later graph, so they are known by their module and operator."""
    for node in clues.nodes_at_hand(clues.frames_of(failed)):
        own = [layer for layer in layers if module_of(layer) == module_of(node)]
        operators = {op_name(node), *source_ops(node)}
        if len(own := [layer for layer in own if op_name(layer) in operators] or own) == 1:
            return own[0]
    return next(clues.with_named_operator(failed.said, layers), None)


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
    return _lower_and_run(trials, torch.export.export(plain, tuple(inputs)), trials.calls[0])


def _try_alone(trials: Trials, name: str) -> Outcome:
    """Lower and run one layer, on what PyTorch gives it."""
    graph = Interpreter(trials.exported)
    layer = next(node for node in graph.operators if node.name == name)
    needed = {layer, *layer.all_input_nodes, *layer.users, *graph.constants}
    values = next(graph.run(trials.calls[:1], keep=needed))
    part, _ = extract([layer], values.__getitem__, graph.constants)
    return _lower_and_run(trials, part, list(part.example_inputs[0]))


def _lower_and_run(trials: Trials, exported: ExportedProgram, call: Call) -> Outcome:
    program = trials.lowering.program({trials.method: exported})
    with Session(program, trials.method, trials.target) as session:
        session.call([call])
    return Outcome("passed")
