"""What can be done about a culprit, and how to write that in a lowering script."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from executorch.exir.backend.partitioner import Partitioner
from torch.fx import Node

from ettap.backends.base import Compression
from ettap.fixing.pasted_code import with_imports
from ettap.jobs.job import Job
from ettap.measure.overflow_regions import Region
from ettap.model.mending import mended, selector_of, settings_of
from ettap.partitioner_wrappers.configuring import compressions_of, converter_of
from ettap.passes.graph.nodes import module_of, op_name
from ettap.passes.graph.stretches import is_product, role_of
from ettap.passes.graph.units import Unit, layers_in, units_with
from ettap.passes.restore_quantization import edge_name
from ettap.report.blocks import most_harmful
from ettap.report.fix_file import Change, Place
from ettap.report.report import Report
from ettap.report.types import Culprit

How = Literal["off", "fp32", "pass", "cpu", "compression", "uncompressed"]
_MOST_UNCOMPRESSED, _WORTH_DELEGATES = 4, 0.75
"""Each such layer splits a delegate, so they must be few, and do this share of the harm."""


@dataclass(frozen=True)
class Remedy:
    """Nodes to keep off the delegate or in fp32, or a setting."""

    how: How
    names: tuple[str, ...]
    """Nodes of the edge graph, passes of the converter, a compression, or modules without one."""
    culprit: Culprit = field(compare=False)
    fallback: "Remedy | None" = field(default=None, compare=False)
    """The next cheapest."""
    regions: tuple[Region, ...] = field(default=(), compare=False)
    """If its nodes are all that does not fit fp16. Then no fewer would do."""

    @property
    def is_by_node(self) -> bool:
        return self.how in ("off", "fp32")


def remedies_for(
    report: Report, partitioners: Sequence[Partitioner], regions: Sequence[Region] = ()
) -> list[Remedy]:
    """The culprits that lie in `regions` share one remedy, which is for all of those."""
    has_settings = any(map(converter_of, partitioners))
    names = tuple(edge_name(node) for region in regions for node in region.nodes)
    delegated = [c for c in report.culprits if c.is_delegated and c.nodes]
    inside = [c for c in delegated if c.kind == "precision" and {*c.nodes}.intersection(names)]
    found = [_cheapest(c, has_settings) for c in delegated if c not in inside]
    if inside:
        off = Remedy("off", names, inside[0], regions=tuple(regions))
        found.insert(0, replace(off, how="fp32", fallback=off) if has_settings else off)
    gentler = next(filter(None, map(compressions_of, partitioners)), [])
    if loss := next((c for c in report.culprits if c.kind == "quantization" and gentler), None):
        found.append(_less_compression(loss, report.quantization, gentler))
    return list(dict.fromkeys(found))


def _less_compression(
    culprit: Culprit, losses: Sequence[Culprit], gentler: Sequence[str]
) -> Remedy:
    """What makes the program grow least comes first."""
    ways: list[tuple[How, tuple[str, ...]]] = [("compression", (name,)) for name in gentler]
    if 0 < len(worst := most_harmful(losses, _WORTH_DELEGATES)) <= _MOST_UNCOMPRESSED:
        modules = tuple(loss.module for loss in worst)
        ways.insert(gentler.count("per_block"), ("uncompressed", modules))
    return _in_turn(ways, culprit)


def _cheapest(culprit: Culprit, has_settings: bool) -> Remedy:
    """What leaves most on the accelerator comes first. To use only the CPU leaves nothing there."""
    ways: list[tuple[How, tuple[str, ...]]] = [("off", culprit.nodes)]
    if has_settings and (culprit.kind == "precision" or culprit.introduced_in == "runtime"):
        ways.insert(0, ("fp32", culprit.nodes))
    if has_settings and culprit.introduced_by:
        ways.insert(0, ("pass", (culprit.introduced_by, *culprit.also_introduced_by)))
    if has_settings and culprit.introduced_in == "runtime":
        ways.append(("cpu", ()))
    return _in_turn(ways, culprit)


def _in_turn(ways: list[tuple[How, tuple[str, ...]]], culprit: Culprit) -> Remedy:
    remedy = Remedy(*ways.pop(), culprit)
    while ways:
        remedy = Remedy(*ways.pop(), culprit, remedy)
    return remedy


def narrower(remedy: Remedy, units: Sequence[Unit]) -> Iterator[Remedy]:
    """Each of its units alone. The last is where a fused group went wrong; products cost most."""
    own = [u for u in units if remedy.is_by_node and any(n.name in remedy.names for n in u)]
    if len(own) > 1 and not remedy.regions:
        for unit in sorted(own, key=lambda unit: not any(map(is_product, unit)))[::-1]:
            yield replace(remedy, names=tuple(node.name for node in layers_in(unit)))


@dataclass(frozen=True)
class Plan:
    """Remedies as a change to the partitioners."""

    change: Change
    nodes: tuple[Node, ...]
    """The layers that it takes from the delegate."""
    in_fp32: tuple[Node, ...]

    @staticmethod
    def of(
        remedies: Collection[Remedy], operators: Sequence[Node], units: Sequence[Unit]
    ) -> "Plan":
        def names(how: How) -> list[str]:
            return sorted({name for r in remedies if r.how == how for name in r.names})

        def chosen(how: How) -> list[Unit]:
            wanted = set(names(how))
            return units_with(units, {node for node in operators if node.name in wanted})

        off = chosen("off")
        wide = [unit for unit in chosen("fp32") if unit not in off]
        change = Change(
            _plainest(off, operators, units),
            _plainest(wide, operators, units),
            tuple(names("pass")),
            any(remedy.how == "cpu" for remedy in remedies),
            next((way for way in get_args(Compression)[::-1] if way in names("compression")), None),
            tuple(Place(module) for module in names("uncompressed") if module),
        )
        return Plan(
            change,
            tuple(node for unit in off for node in layers_in(unit)),
            tuple(node for unit in wide for node in layers_in(unit)),
        )

    def applied_to(self, job: Job) -> Job:
        if self.change == Change():
            return job
        return replace(job, lowering=replace(job.lowering, partitioners=self.partitioners(job)))

    def partitioners(self, job: Job) -> list[Partitioner]:
        return [mended(partitioner, self.change) for partitioner in job.lowering.partitioners]

    def code(self, job: Job) -> str:
        """The lines to paste."""
        lines, off = list[str](), self.change.off and selector_of(*self.change.off)
        if settings := ", ".join(f"{k}={v!r}" for k, v in settings_of(self.change).items()):
            own = job.lowering.partitioners
            places = [f"partitioners[{i}]" for i, each in enumerate(own) if converter_of(each)]
            for name in places if len(own) > 1 else ["partitioner"]:
                lines += [f"{name} = ettap.configured({name}, {settings})"]
        if off and len(job.lowering.partitioners) > 1:
            lines += [
                f"partitioners = [ettap.ExcludingPartitioner(p, {off}) for p in partitioners]"
            ]
        elif off:
            lines += [f"partitioner = ettap.ExcludingPartitioner(partitioner, {off})"]
        return with_imports(lines)


def _plainest(
    off: Sequence[Unit], operators: Sequence[Node], units: Sequence[Unit]
) -> tuple[Place, ...]:
    """By module where that is exact, since the names of nodes change with the model."""
    wanted, places = {unit[0] for unit in off}, dict[Place, None]()
    for unit in off:
        main = max(unit, key=role_of)
        ways = [Place(node=main.name)]
        if module := module_of(main):
            ways[:0] = [Place(module), Place(module, op_name(main))]
        for way in ways:
            taken = {u[0] for u in units_with(units, selector_of(way).select(operators).nodes)}
            if unit[0] in taken and taken <= wanted:
                break
        places[way] = None
    return tuple(places)
