"""A trial whose groups of nodes are each a delegate of its own, so that a failure shows which."""

import contextlib
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from executorch.exir import ExecutorchProgramManager
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from executorch.exir.passes.replace_aten_with_edge_pass import aten_to_edge
from torch.export import ExportedProgram

from ettap import _upstream
from ettap._files import scratch
from ettap.errors import RunError, Stage, StageError
from ettap.partitioner_wrappers.wrapper import Wrapper
from ettap.passes.graph.nodes import constant_nodes
from ettap.passes.resolve_debug_handle import resolve_handles
from ettap.passes.snapshot import take_snapshot
from ettap.passes.untag import untag
from ettap.search.crash import clues
from ettap.search.crash.location import (
    FailureLocation,
    location_in_log,
    locations_of,
    partitions_noted,
    run_in_steps,
)
from ettap.search.outcome import Outcome
from ettap.search.trial import AllowlistPartitioner, Trials
from ettap.targets.session import Session

SHIELD = "maximum"
"""Of a value and itself. It changes nothing, and most backends take it."""


@dataclass(frozen=True)
class Arrangement:
    """Which groups of nodes are delegates in one trial."""

    groups: Sequence[Set[str]]
    """Nodes of the edge graph. All others run on portable kernels."""
    shielded: Set[str] = frozenset()
    """Each of these gets a shield as its only reader, so that it is not a delegate's output."""
    kernels: Set[str] = frozenset()
    """The portable nodes to which a silent failure is traced, at the cost of a run or two each."""


def shield_of(name: str) -> str:
    return f"{name}_{SHIELD}"


def tried_apart(
    trials: Trials, arrangement: Arrangement, stage: Stage, *, is_silent: bool
) -> tuple[Outcome, FailureLocation]:
    """It goes no further than a failure at `stage` needs, and its outputs are not judged.

    Args:
        is_silent: Whether that failure will not tell its place, which then takes longer to find.
    """
    with scratch() as folder:
        note = folder / "place"
        work = partial(_try, arrangement=arrangement, stage=stage, is_silent=is_silent, note=note)
        return trials.tried(work), FailureLocation.read(note)


def _try(
    trials: Trials, arrangement: Arrangement, stage: Stage, is_silent: bool, note: Path
) -> Outcome:
    is_watched = is_silent and stage == "lowering"
    try:
        with partitions_noted(note) if is_watched else contextlib.nullcontext():
            program = _lowered(trials, arrangement)
    except StageError as error:
        at_hand = next(iter(clues.nodes_in_the_backend(error)), "")
        FailureLocation(error.site.partition if error.site else (), at_hand=at_hand).write(note)
        raise
    if stage == "lowering":
        return Outcome("passed")
    if is_silent:
        places = locations_of(program, trials.method).items()
        steps = {i: p for i, p in places if p.delegate or p.kernel in arrangement.kernels}
        run_in_steps(program, trials.method, trials.target, trials.calls, steps, note)
    try:
        with Session(program, trials.method, trials.target, graph=trials.exported) as session:
            session.call(trials.calls)
    except RunError as error:
        location_in_log(program, trials.method, error.said).write(note)
        raise
    return Outcome("passed")


def _lowered(trials: Trials, arrangement: Arrangement) -> ExecutorchProgramManager:
    edge = _upstream.copy_without_weights(trials.edge)
    _shield(edge, arrangement.shielded)
    resolve_handles(edge.graph_module)
    take_snapshot(edge)  # For its marks, by which nodes are known later.
    groups = [{*g, *map(shield_of, g & arrangement.shielded)} for g in arrangement.groups]
    names = set[str]().union(*groups)
    own = [
        AllowlistPartitioner(SplittingPartitioner(each, groups), names)
        for each in trials.lowering.partitioners
    ]
    return replace(trials.lowering, partitioners=own).from_edge({trials.method: edge})


def _shield(edge: ExportedProgram, names: Set[str]) -> None:
    maximum = aten_to_edge(getattr(torch.ops.aten, SHIELD).default)
    for node in [node for node in edge.graph.nodes if node.name in names]:
        readers, name = list(node.users), shield_of(node.name)
        with edge.graph.inserting_after(node):
            shield = edge.graph.create_node("call_function", maximum, (node, node), name=name)
        shield.meta = {"val": node.meta["val"].clone(), "nn_module_stack": {SHIELD: ("", SHIELD)}}
        for reader in readers:
            reader.replace_input_with(node, shield)
    edge.graph_module.recompile()


class SplittingPartitioner(Wrapper):
    """A partitioner that splits those of `inner`, so that no group shares a delegate."""

    def __init__(self, inner: Partitioner, groups: Sequence[Set[str]]) -> None:
        super().__init__(inner)
        self._groups = groups

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        result = self.inner(exported_program)
        program, specs = result.tagged_exported_program, dict(result.partition_tags)
        nodes = program.graph.nodes
        constants = constant_nodes(program.graph, program.graph_signature)
        for group in self._groups[1:]:
            tags = {n: tag for n in nodes if (tag := n.meta.get("delegation_tag")) in specs}
            apart = {node for node in nodes if node.name in group}
            origins = untag(program.graph, tags, set(), constants, apart)
            specs |= {tag: specs[origin] for tag, origin in origins.items()}
        return PartitionResult(program, specs)
