"""Further builds with closer taps, for as long as the evidence asks for them."""

import math
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, replace

import torch

from ettap.diagnosis.debugger import MeasuredBuild, MethodDebugger
from ettap.diagnosis.hidden_by_taps import at_the_tap
from ettap.eager.metrics import as_real, norm, same_bits
from ettap.errors import CannotLowerError, EttapError, first_line
from ettap.measure.evidence import Measurement
from ettap.measure.run import MeasuredRun
from ettap.passes.graph.nodes import is_quantization
from ettap.passes.graph.stretches import Stretch, ends_the_layer_of, is_move
from ettap.passes.restore_quantization import edge_name
from ettap.passes.selectors import Selector, everything, nodes
from ettap.passes.thinning import bytes_of, thinned

_NO_CLOSER_TAPS = (
    "Some rows hold several layers. A further build, with closer taps, would tell those apart."
)


@dataclass(frozen=True)
class _Request:
    """The taps of one closer build."""

    taps: Selector
    spared: Set[str]
    choose: Callable[[MeasuredBuild, MeasuredBuild], MeasuredBuild | None]
    """Between the wide probe and the closer one. None if the closer one is of no use."""


def refined(
    debugger: MethodDebugger, probe: MeasuredBuild, *, has_own_taps: bool
) -> tuple[MeasuredBuild, list[str]]:
    """The closest probe that still describes the same program, and notes.

    First the taps that the budget had spared are put in. Then, if the user chose the taps, every
    fused group's end is tapped. Last, groups that still hold several layers are split.
    """
    plans = [_spared_taps, _group_ends, _forced_taps]
    if not has_own_taps:
        plans = [_spared_taps, _forced_taps, _between_quantized_layers]
    while plans:
        request = plans[0](debugger, probe)
        if request is None or plans[0] is not _spared_taps:  # That one goes on while it can.
            plans.pop(0)
        if request is None:
            continue
        debugger.job.progress("Tapping more closely")
        try:
            closer = debugger.probe(debugger.tapped(request.taps, request.spared))
        except CannotLowerError:
            return probe, [_NO_CLOSER_TAPS]
        except EttapError as error:  # Forced taps may break a lowering.
            return probe, [f"A build with closer taps failed ({first_line(error)})."]
        if (chosen := request.choose(probe, closer)) is None:
            return probe, ["With closer taps the fault no longer shows, so it needs a fusion."]
        probe = chosen
    return probe, []


def _if_the_faults_remain(wide: MeasuredBuild, closer: MeasuredBuild) -> MeasuredBuild | None:
    return closer if all(_is_still_wrong(stretch, closer) for stretch in _faulty(wide)) else None


def _is_still_wrong(stretch: Stretch, closer: MeasuredBuild) -> bool:
    ends = {item.suspect.node for item in closer.at_fault}
    return any(node.name in ends for node in stretch.nodes)


def _spared_taps(debugger: MethodDebugger, probe: MeasuredBuild) -> _Request | None:
    """The suspect region comes first in the budget, and the rest of the model gets what is left."""
    build, wrong = probe.build, _faulty(probe)
    graph, observed = probe.measured.graph, probe.measured.meters[0].call.observed
    region = {node for stretch in wrong for node in stretch.nodes}
    inside = [node for node in graph.operators if node in region and node.name in build.spared]
    if not inside:
        return None
    needed = {n for s in wrong for n in (s.end, *s.inputs) if n in observed}
    returned = set(graph.program.graph.output_node().all_input_nodes) & observed.keys()
    budget = debugger.job.tap_budget - bytes_of(needed - returned)
    close = thinned(inside, budget, graph.constants) or [inside[len(inside) // 2]]
    others = list(filter((observed.keys() - needed - returned).__contains__, graph.operators))
    rest = thinned(others, budget - bytes_of(close), graph.constants)
    chosen = {node.name for node in (*needed, *returned, *close, *rest)}
    taps = chosen & (build.spared | build.tapped.asked) & build.tapped.settled
    spared = (build.spared | {node.name for node in others}) - chosen
    return _Request(everything() & nodes(*sorted(taps or chosen)), spared, _if_the_faults_remain)


def _group_ends(debugger: MethodDebugger, probe: MeasuredBuild) -> _Request | None:
    unclear = (s for s in _faulty(probe, delegated=True) if s.has_several_layers(count_moves=True))
    if names := [edge_name(node) for stretch in unclear for node in stretch.layers]:
        taps = _kept(probe, names) | nodes(*names)
        return _Request(taps, probe.build.spared, _if_the_faults_remain)
    return None


def _forced_taps(debugger: MethodDebugger, probe: MeasuredBuild) -> _Request | None:
    unclear = (s for s in _faulty(probe, delegated=True) if s.has_several_layers())
    return _splitting(probe, unclear, _where_the_faults_show)


def _where_the_faults_show(wide: MeasuredBuild, closer: MeasuredBuild) -> MeasuredBuild | None:
    """If a single tap mends a stretch, the layer behind it is the one that goes wrong."""
    if _if_the_faults_remain(wide, closer):
        return closer
    cuts = {m.name: tap for m in wide.at_fault if (tap := _mending_tap(m, wide, closer))}

    def named(item: Measurement) -> Measurement:
        if item.skips or item.name not in cuts:
            return item
        suspect = at_the_tap(item.suspect, wide.measured.stretch(item), cuts[item.name])
        return replace(item, suspect=suspect, is_unclear=False)

    return MeasuredBuild(wide.build, wide.measured.with_each(named)) if cuts else None


def _mending_tap(item: Measurement, wide: MeasuredBuild, closer: MeasuredBuild) -> str | None:
    """A quantized stretch is rounded otherwise once it is split, so there a tap proves nothing."""
    stretch, tapped = wide.measured.stretch(item), closer.measured.run.calls[0].taps
    is_wrong = item.suspect.kind == "backend" and item.excess > 1 and not item.overflows
    if not is_wrong or _is_still_wrong(stretch, closer) or any(map(is_quantization, stretch.nodes)):
        return None
    taps = [node.name for node in stretch.nodes[:-1] if node.name in tapped]
    return taps[0] if len(taps) == 1 else None


def _between_quantized_layers(debugger: MethodDebugger, probe: MeasuredBuild) -> _Request | None:
    """Their rounding adds up, and can hide a fault that stands out in one layer alone."""
    fused = {m.name: m for m in probe.measured.measurements if m.coarse == "fused"}
    if probe.at_fault or probe.build.spared:
        return None
    return _splitting(probe, map(probe.measured.stretch, fused.values()), _as_far_as_it_holds)


def _faulty(probe: MeasuredBuild, *, delegated: bool = False) -> list[Stretch]:
    stretches = map(probe.measured.stretch, probe.at_fault)
    runtime_of = probe.measured.meters[0].authors.runtime_of
    return [s for s in stretches if not delegated or runtime_of(s.end) != "portable"]


def _splitting(
    probe: MeasuredBuild,
    stretches: Iterable[Stretch],
    choose: Callable[[MeasuredBuild, MeasuredBuild], MeasuredBuild | None],
) -> _Request | None:
    """A forced tap before an epilogue tells nothing new, and one on a transpose is not safe."""
    names = [
        edge_name(node)
        for stretch in stretches
        for node, following in zip(stretch.layers, [*stretch.layers[1:], None], strict=True)
        if not (is_move(node) or (following and ends_the_layer_of(following, node)))
    ]
    if not names:
        return None
    return _Request(
        _kept(probe, names) | (everything() & nodes(*names)), probe.build.spared, choose
    )


def _kept(probe: MeasuredBuild, otherwise: list[str]) -> Selector:
    asked = probe.build.tapped.asked
    return everything() & nodes(*sorted(asked)) if asked else nodes(*otherwise)


def _as_far_as_it_holds(wide: MeasuredBuild, closer: MeasuredBuild) -> MeasuredBuild:
    """The closer taps are forced, so a fault counts only if the program without them has it too."""
    if _have_the_same_values(wide.measured, closer.measured):
        return closer
    foreign = {m.name for m in closer.at_fault if not _shows_in(wide.measured, m, closer.measured)}
    if len(foreign) < len(closer.at_fault):
        unjudged = closer.measured.with_each(
            lambda m: replace(m, excess=math.nan) if m.name in foreign else m
        )
        return MeasuredBuild(closer.build, unjudged)
    if any(item.coarse for item in closer.measured.measurements):
        return wide
    split = wide.measured.with_each(
        lambda m: replace(m, coarse="split") if m.coarse == "fused" else m
    )
    return MeasuredBuild(wide.build, split)


def _have_the_same_values(wide: MeasuredRun, closer: MeasuredRun) -> bool:
    for one, other in zip(wide.meters, closer.meters, strict=True):
        by_name = {node.name: node for node in other.call.observed}
        for node, value in one.call.observed.items():
            twin = by_name.get(node.name)
            if twin is None or not same_bits([value], [other.call.observed[twin]]):
                return False
    return True


def _shows_in(wide: MeasuredRun, item: Measurement, closer: MeasuredRun) -> bool:
    """Whether the wide stretches across `item` come nearer the runtime once its error is added."""
    meter, stretch = closer.meters[item.suspect.call], closer.stretch(item)
    actual = meter.call.value(stretch.end)
    own = meter.fused(stretch, actual)
    if own is None or actual.shape != (reference := own.values[stretch.end]).shape:
        return False
    # Without the layer's rounding, which is in both builds whether the fault is or not.
    where = own.explain(actual, meter.float_type(stretch, own.values)).unexplained
    error = torch.where(where, as_real(actual) - as_real(reference), 0) if where is not None else 0
    meter, without, with_it = wide.meters[item.suspect.call], 0.0, 0.0
    for across in map(meter.stretch, meter.call.observed):
        node = next((n for n in across.nodes if n.name == stretch.end.name), None)
        if node and (fused := meter.fused(across, actual := meter.call.observed[across.end])):
            spoiled = fused.values_with(
                node, (fused.values[node] + error).to(fused.values[node].dtype)
            )
            without += norm(as_real(fused.values[across.end]) - as_real(actual)) ** 2
            with_it += norm(as_real(spoiled[across.end]) - as_real(actual)) ** 2
    return with_it < without
