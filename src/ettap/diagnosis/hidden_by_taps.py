"""The search for a fault that shows only without taps, by the tap that hides it."""

import bisect
from dataclasses import replace

from ettap.diagnosis.debugger import MeasuredBuild, MethodDebugger
from ettap.jobs.builder import Build
from ettap.measure.layers import renamed
from ettap.noise.constants import MOST_HIDING_TAPS
from ettap.passes.graph.nodes import module_of
from ettap.passes.graph.stretches import Stretch, main_operator
from ettap.passes.selectors import everything, nodes
from ettap.report.types import Culprit


def find_hidden(debugger: MethodDebugger, probe: MeasuredBuild) -> tuple[Culprit, ...]:
    """The untapped outputs are wrong and the tapped ones right: find the place that matters.

    Bisection finds the first tap that makes the outputs right. With all taps but that one, the
    fault shows in the stretch across it, unless another tap hides it too.
    """
    build, expected = probe.build, probe.measured.expected
    inside = build.tapped.settled & build.tapped.asked
    taps = [name for name in probe.measured.run.calls[0].taps if name in inside]

    def with_only(names: list[str]) -> Build:
        return debugger.tapped(everything() & nodes(*names), build.spared)

    def hides(count: int) -> bool:
        builds = debugger.builder.builds
        debugger.job.progress(f"Looking for the tap that hides the fault (build {builds + 1})")
        trace = with_only(taps[:count]).run(debugger.calls)
        return not expected.problem(expected.graph.own([c.outputs or () for c in trace.calls]))

    for _ in range(min(MOST_HIDING_TAPS, len(taps) - 1)):
        hiding = taps.pop(bisect.bisect_left(range(1, len(taps)), True, key=hides))
        without = debugger.probe(with_only(taps))
        stretches = ((item, without.measured.stretch(item)) for item in without.at_fault)
        across = [(m, s) for m, s in stretches if hiding in {node.name for node in s.nodes}]
        if across or expected.problem(without.measured.outputs):
            return tuple(at_the_tap(item.suspect, stretch, hiding) for item, stretch in across)
    return ()


def at_the_tap(suspect: Culprit, stretch: Stretch, tap: str) -> Culprit:
    """Name the first layer behind the tap: the one that goes wrong when it is joined on."""
    position = [node.name for node in stretch.nodes].index(tap)
    behind = {stretch.nodes[position]}
    for node in stretch.nodes[position + 1 :]:
        if behind.intersection(node.all_input_nodes):
            behind.add(node)
    readers = [n for n in stretch.layers if n in behind and n.name != tap]
    layer = readers[0] if readers else main_operator(stretch.layers)
    before = module_of(stretch.nodes[position]) or tap
    return replace(
        renamed(suspect, layer),
        problem=f"is computed wrongly by {suspect.computed_by} when it directly follows {before}; "
        "a tap between the two hides the fault, so suspect a fusion or a memory layout",
    )
