"""When the taps hide a fault, the tap that hides it is the clue."""

import bisect
import math
from dataclasses import replace

from ettap.devtools.diagnose.bench import Bench, TappedBuild
from ettap.devtools.diagnose.examination import OR_ANOTHER, Examination
from ettap.devtools.diagnose.layers import Stretch
from ettap.devtools.diagnose.outputs import Results
from ettap.devtools.report.findings import Culprit
from ettap.passes.nodes import module_of, source_of
from ettap.passes.selectors import everything, nodes
from ettap.passes.stretches import main_operator

_MOST_HIDING_TAPS = 4


def find_hidden(bench: Bench, build: TappedBuild, examination: Examination) -> list[Culprit]:
    """The untapped outputs are wrong and the tapped ones right: find the place that matters.

    Bisection finds the first tap that makes the outputs right. With all taps but that one, the
    fault shows in the stretch across it, unless another tap hides it too.
    """
    inside = build.snapshot.settled & build.snapshot.asked
    taps = [node.name for node in examination.traces[0].observed if node.name in inside]

    def are_right(results: Results) -> bool:
        return (
            examination.judge.problem(examination.replay.own(results), even_if_quantized=True)
            is None
        )

    def with_only(names: list[str]) -> TappedBuild:
        return bench.tapped(everything() & nodes(*names), build.spared)

    def hides(count: int) -> bool:
        bench.progress(
            f"Looking for the tap that hides the fault (build {bench.builder.builds + 1})"
        )
        return are_right(with_only(taps[:count]).run(list(examination.calls))[0])

    hiding: list[str] = []
    while len(taps) > 1 and len(hiding) < _MOST_HIDING_TAPS:
        hiding.append(taps.pop(bisect.bisect_left(range(1, len(taps)), True, key=hides)))
        without = bench.examine(with_only(taps))
        across = [m for m in without.at_fault() if hiding[-1] in {n.name for n in m.stretch.nodes}]
        if across:
            return [_at_the_tap(without.culprit(item), item.stretch, hiding[-1]) for item in across]
        if not are_right(without.results):
            break
    # The fault does not show in any stretch: all that is known is where the tap is.
    first = next((m for m in examination.measurements if m.stretch.end.name in hiding[:1]), None)
    if first is None:
        return []
    culprit = examination.culprit(first, "is where a tap hides a fault of the untapped program")
    return [replace(culprit, local_sqnr=math.nan)]


def _at_the_tap(culprit: Culprit, stretch: Stretch, tap: str) -> Culprit:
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
        culprit,
        module=module_of(layer),
        source=source_of(layer),
        problem=f"{culprit.problem.removeprefix(OR_ANOTHER)} when it directly follows {before}; "
        "a tap between the two hides the fault, so suspect a fusion or a memory layout",
    )
