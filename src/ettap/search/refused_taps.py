"""The search for the taps that a backend refuses, in a program that is fine without any."""

import pickle
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import cloudpickle
from torch.fx import Node

from ettap.lowering.tapped import TapRequest, tapped_program
from ettap.passes.graph.nodes import all_operators, module_of, op_name
from ettap.report.blocks import pattern_of
from ettap.search.bisection import smallest_failing
from ettap.search.outcome import Outcome
from ettap.search.trial import Trials
from ettap.targets.session import Session

_MOST_KINDS = 8


def refused_taps(
    trials: Trials, request: TapRequest, said: str, progress: Callable[[str], None]
) -> list[Node]:
    """Nodes of the edge graph without whose taps it lowers and runs. Empty if none are found.

    A node that the error `said` names is tried first, alone and then in every repeated block.
    """
    operators = all_operators(trials.edge.graph_module)

    @cache
    def outcome(refused: frozenset[Node]) -> Outcome:
        progress(f"Searching for the tap that the backend refuses (trial {len(trials.made) + 1})")
        own = replace(request, refused=frozenset(node.name for node in refused))
        return trials.tried(partial(_trial, request=cloudpickle.dumps(own)))

    def fails_with(allowed: Sequence[Node]) -> bool:
        return outcome(frozenset(operators).difference(allowed)).kind != "passed"

    def suspects(left: list[Node], said: str) -> Iterator[Node]:
        words = set(re.findall(r"\w+", said))
        yield from [node for node in left if node.name in words][:1]
        if not fails_with([]):
            yield smallest_failing(left, lambda sets: list(map(fails_with, sets)))[-1]

    refused = frozenset[Node]()
    for _ in range(_MOST_KINDS):
        left, more = [node for node in operators if node not in refused], refused
        for node in suspects(left, said):
            alike = {other for other in left if _kind(other) == _kind(node)}
            for more in (refused | {node}, refused | alike):
                if outcome(more).kind == "passed":
                    return [node for node in operators if node in more]
        if fails_with([]):
            break
        refused, said = more, outcome(more).message
    return []


def _kind(node: Node) -> object:
    """It is the same for a node's twins in the other blocks."""
    readers = sorted(map(op_name, node.users))
    return pattern_of(module_of(node)), op_name(node), node.meta.get("stack_trace"), readers


def _trial(trials: Trials, request: bytes) -> Outcome:
    made = tapped_program(trials.lowering, trials.method, trials.exported, pickle.loads(request))
    if not made.has_new_twins:  # Otherwise it would be built again before it is run.
        graph = made.record.reference
        with Session(made.program, trials.method, trials.target, graph=graph) as session:
            session.expose(made.record.manifest)
            session.call(trials.calls)
    return Outcome("passed")
