"""The first layer that makes a model fail, where keeping layers off the delegate is no help."""

import bisect
import contextlib
from collections.abc import Callable, Set
from dataclasses import replace
from functools import partial

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ettap import _upstream
from ettap._upstream import pytree
from ettap.eager.interpreter import Interpreter
from ettap.errors import SetUpError, Stage, StageError
from ettap.etrecord.inputs import Call
from ettap.measure.layers import culprit_of
from ettap.passes.extract import extract
from ettap.passes.graph.nodes import (
    constant_nodes,
    has_several_outputs,
    is_call,
    is_dynamic_quantization,
    is_getitem,
    is_quantization,
    is_tensor,
    module_of,
    op_name,
)
from ettap.passes.graph.stretches import Stretch
from ettap.report.types import Culprit, Kind
from ettap.search.crash import clues, missing
from ettap.search.outcome import Outcome, TrialError
from ettap.search.trial import Trials
from ettap.targets.session import Session


def first_failing(
    trials: Trials, failed: StageError, progress: Callable[[str], None]
) -> Culprit | None:
    """The layer that the error names, if it fails alone; or by bisection over the beginnings."""
    layers, outcomes = _layers(trials.exported), dict[int, Outcome]()

    def tried(work: Callable[[Trials], Outcome], trials: Trials = trials) -> Outcome:
        progress(f"Searching for the first layer that fails (trial {len(trials.made) + 1})")
        return trials.tried(work)

    def outcome_at(count: int) -> Outcome:
        if count not in outcomes:
            outcomes[count] = tried(partial(_try, count=count))
        return outcomes[count]

    def fails(count: int) -> bool:
        return _is_the_failure(outcome_at(count), failed)

    def blamed(layer: Node, work: Callable[[Trials], Outcome], said: str, witness: str) -> Culprit:
        kind, problem = _problem(failed.stage, said)
        advice = "Write the layer with other operators, and run `ettap diagnose MODEL` again."
        lowering = trials.lowering
        if lowering.transform_passes or lowering.backend_config:
            plain = replace(lowering, transform_passes=None, backend_config=None)
            if tried(work, replace(trials, lowering=plain)).kind != failed.stage:
                kind, advice = "pass", ""
                problem += ", but only with your passes and configuration"
        culprit = culprit_of(Stretch.of([layer]), kind, problem)
        return replace(culprit, advice=advice, witness=witness, effect=Outcome(failed.stage).effect)

    layer = _named(layers, failed)
    # Cut out of its quantized group, a layer may fail as no backend takes what is left.
    if layer and not any(map(is_quantization, layer.all_input_nodes)):
        work = partial(_try_alone, name=layer.name)
        with contextlib.suppress(TrialError):  # Not every layer can be cut out.
            alone = tried(work)
            is_alike = clues.is_alike(alone, failed) and _is_the_failure(alone, failed)
            # An error about an operator is about that layer. Any other may come with every graph.
            if is_alike and (missing.missing_operators(alone.message) or not fails(0)):
                return blamed(layer, work, alone.message, "lowered alone, it fails in the same way")

    count = bisect.bisect_left(range(len(layers) + 1), True, key=fails)
    if count == 0:
        raise SetUpError(
            f"Even a model without layers fails at {failed.stage} ({outcomes[0].message}). Check "
            "the partitioner, the passes and the configurations."
        )
    if count > len(layers):
        return None
    witness = "the model cut off behind it fails in the same way, and cut off before it does not"
    return blamed(layers[count - 1], partial(_try, count=count), outcomes[count].message, witness)


def _is_the_failure(outcome: Outcome, failed: StageError) -> bool:
    """A part of a model may fail in a way of its own, for which no layer is to blame."""
    ours, theirs = map(missing.missing_operators, (outcome.message, failed.said))
    if outcome.kind != failed.stage or ours or theirs:
        return outcome.kind == failed.stage and not ours.isdisjoint(theirs)
    if failed.stage != "lowering" or clues.is_silent(failed):
        return clues.is_alike(outcome, failed)
    return outcome.message.partition(":")[0] == failed.said.partition(":")[0]


def _problem(stage: Stage, said: str) -> tuple[Kind, str]:
    kind: Kind = "export" if stage == "lowering" else "kernel"
    for operator in missing.without_kernel(said):
        return "kernel", f"needs {operator}, which is not delegated and has no kernel"
    if operators := " and ".join(missing.without_out_variant(said)):
        return kind, f"needs {operators}, which is not delegated and has no out variant"
    for operator in missing.outside_core_aten(said):
        return kind, f"uses {operator}, which is not in Core ATen"
    return kind, "makes lowering fail" if kind == "export" else f"makes the program fail to {stage}"


def _named(layers: list[Node], failed: StageError) -> Node | None:
    """The error's nodes are of a later graph, so they are known by their module and operator."""
    for node in failed.site.nodes if failed.site else ():
        own = [layer for layer in layers if module_of(layer) == node.module]
        if len(own := [layer for layer in own if op_name(layer) in node.operators] or own) == 1:
            return own[0]
    return next(clues.with_named_operator(failed.said, layers), None)


def _layers(program: ExportedProgram) -> list[Node]:
    """Without quantization and the paths of quantized weights, which belong to their layers."""
    constants, plumbing = constant_nodes(program.graph, program.graph_signature), set[Node]()
    for node in filter(is_call, program.graph.nodes):
        is_weight = node in constants and not plumbing.isdisjoint(node.all_input_nodes)
        if is_getitem(node) or is_quantization(node) or is_weight:
            plumbing.add(node)
    for node in reversed(program.graph.nodes):  # Such as the parts of a tensor subclass.
        is_read_so = node.users and all(
            user in plumbing and user in constants for user in node.users
        )
        if node in constants and is_read_so and not has_several_outputs(node):
            plumbing.add(node)
    nodes = (node for node in program.graph.nodes if is_call(node) and node not in plumbing)
    return [node for node in nodes if is_tensor(node) or has_several_outputs(node)]


def _try(trials: Trials, count: int) -> Outcome:
    """Lower and run the first `count` layers, with all that the later ones read as outputs."""
    module = _upstream.copy_without_weights(trials.exported).module(check_guards=False)
    names = [node.name for node in _layers(trials.exported)]
    nodes, output = list(module.graph.nodes), module.graph.output_node()
    later = set(names[count:])
    stop = next((i for i, node in enumerate(nodes) if node.name in later), len(nodes) - 1)
    dropped = {node for node in nodes[stop:] if is_call(node) or node is output}
    dropped |= _lead_ins(nodes[:stop], set(names[:count]), dropped)
    tensors = [n for n in nodes[:stop] if is_tensor(n) and n.op != "get_attr" and n not in dropped]
    output.args = ([n for n in tensors if not dropped.isdisjoint(n.users)] or tensors[-1:],)
    for node in reversed(nodes[:-1]):
        if node in dropped:
            module.graph.erase_node(node)
    module.graph.set_codegen(torch.fx.graph.CodeGen())
    module.recompile()
    plain = torch.fx.GraphModule(module, module.graph)
    inputs = pytree.tree_map_only(torch.Tensor, torch.clone, trials.calls[0])
    return _lower_and_run(trials, torch.export.export(plain, tuple(inputs)), trials.calls[0])


def _lead_ins(nodes: list[Node], layers: Set[str], dropped: Set[Node]) -> set[Node]:
    """The nodes that only quantize the inputs, or dequantize the weights, of `dropped` layers.

    No backend takes them without their layer, and they may have no kernel of their own.
    """
    results, unused = set[Node](), set(dropped)
    for node in nodes:
        is_fed = not (is_dynamic_quantization(node) or results.isdisjoint(node.all_input_nodes))
        if node.name in layers or is_fed:
            results.add(node)
    for node in reversed(nodes):
        if is_call(node) and node not in results and node.users and unused.issuperset(node.users):
            unused.add(node)
    return unused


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
