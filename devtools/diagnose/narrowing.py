"""A wrong stretch of several layers is tapped more closely, in a build of its own."""

from collections.abc import Set

from ettap.devtools.diagnose.bench import Bench, TappedBuild
from ettap.devtools.diagnose.examination import Examination
from ettap.devtools.diagnose.layers import Stretch
from ettap.errors import EttapError
from ettap.passes.restore_quantization import edge_name
from ettap.passes.selectors import Selector, everything, nodes
from ettap.passes.stretches import is_epilogue, is_move
from ettap.passes.thinning import bytes_of, thinned

_Wanted = tuple[Selector, Set[str]] | None
"""The taps of a closer build and the values that it spares, if there is anything to gain."""


def narrowed(
    bench: Bench, build: TappedBuild, examination: Examination, *, sparse: bool
) -> Examination:
    """A closer examination in which the same faults show, or else the one that was given.

    First the taps that the budget had spared are put in. Then, if the user's taps were `sparse`,
    every fused group's end is tapped. Last, groups that still hold several layers are split.
    """
    plans = [_spared_taps, *[_group_ends] * sparse, _forced_taps]
    while plans:
        wanted = plans[0](bench, build, examination)
        if wanted is None or plans[0] is not _spared_taps:  # That one goes on while it can.
            plans.pop(0)
        if wanted is None:
            continue
        bench.progress("Narrowing down the faulty stretch")
        try:
            closer_build = bench.tapped(*wanted)
            closer = bench.examine(closer_build)
        except EttapError:  # Forced taps may break a lowering; the wider answer stands.
            break
        ends = {item.stretch.end.name for item in closer.at_fault()}
        if not all(ends & {n.name for n in m.stretch.nodes} for m in examination.at_fault()):
            break
        build, examination = closer_build, closer
    return examination


def _spared_taps(bench: Bench, build: TappedBuild, examination: Examination) -> _Wanted:
    """The suspect region comes first in the budget, and the rest of the model gets what is left."""
    wrong = [item.stretch for item in examination.at_fault()]
    replay, observed = examination.replay, examination.traces[0].observed
    region = {node for stretch in wrong for node in stretch.nodes}
    inside = [node for node in replay.operators if node in region and node.name in build.spared]
    if not inside:
        return None
    needed = {n for s in wrong for n in (s.end, *s.inputs) if n in observed}
    returned = set(replay.program.graph.output_node().all_input_nodes) & observed.keys()
    budget = bench.builder.tap_budget - bytes_of(needed - returned)
    close = thinned(inside, budget, replay.constants) or [inside[len(inside) // 2]]
    others = list(filter((observed.keys() - needed - returned).__contains__, replay.operators))
    rest = thinned(others, budget - bytes_of(close), replay.constants)
    chosen = {node.name for node in (*needed, *returned, *close, *rest)}
    taps = chosen & (build.spared | build.snapshot.asked) & build.snapshot.settled
    spared = (build.spared | {node.name for node in others}) - chosen
    return (everything() & nodes(*taps or chosen)), spared


def _group_ends(bench: Bench, build: TappedBuild, examination: Examination) -> _Wanted:
    names = [edge_name(n) for s in _unclear(examination, count_moves=True) for n in s.layers]
    return (_kept(build, names) | nodes(*names), build.spared) if names else None


def _forced_taps(bench: Bench, build: TappedBuild, examination: Examination) -> _Wanted:
    taps = splitting_taps(build, _unclear(examination, count_moves=False))
    return None if taps is None else (taps, build.spared)


def splitting_taps(build: TappedBuild, stretches: list[Stretch]) -> Selector | None:
    """A forced tap before an epilogue tells nothing new, and one on a transpose is not safe."""
    names = [
        edge_name(node)
        for stretch in stretches
        for node, following in zip(stretch.layers, [*stretch.layers[1:], None], strict=True)
        if not (is_move(node) or (following and is_epilogue(following)))
    ]
    return _kept(build, names) | (everything() & nodes(*names)) if names else None


def _unclear(examination: Examination, *, count_moves: bool) -> list[Stretch]:
    return [
        item.stretch
        for item in examination.at_fault()
        if item.stretch.is_unclear(count_moves=count_moves)
        and examination.instruction_of[item.stretch.end].kind == "delegate"
    ]


def _kept(build: TappedBuild, otherwise: list[str]) -> Selector:
    asked = build.snapshot.asked
    return everything() & nodes(*asked) if asked else nodes(*otherwise)
