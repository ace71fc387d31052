"""A partitioner with other settings for its backend's converter."""

import copy
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from torch.export import ExportedProgram

from ettap.errors import EttapError
from ettap.partitioner_wrappers.registry import registered
from ettap.partitioner_wrappers.restricting import delegated_units
from ettap.partitioner_wrappers.tapping import TappingPartitioner
from ettap.partitioner_wrappers.wrapper import Specs, Wrapper, amended, unwrapped
from ettap.passes.graph.nodes import all_operators, constant_nodes
from ettap.passes.graph.units import units_with
from ettap.passes.selectors import Predicate, Selector, as_selector
from ettap.passes.untag import untag

if TYPE_CHECKING:
    from ettap.backends.base import Compression, Converter

__all__ = ["configured"]


def configured(
    partitioner: Partitioner,
    *,
    without_passes: Collection[str] = (),
    fp32: Selector | Predicate | bool = False,
    cpu_only: bool = False,
    compression: "Compression | None" = None,
    uncompressed: Selector | Predicate | None = None,
) -> Partitioner:
    """A copy of Core ML's partitioner, or of a wrapper around it, with other compile specs.

    Args:
        without_passes: Passes of the converter to leave out, such as "common::fuse_conv_scale".
        fp32: True to compute all in fp32; or a selector, whose nodes then get delegates of their
            own in fp32, while the rest stays as it is.
        cpu_only: Use neither the GPU nor the Neural Engine.
        compression: In place of the quantization of weights that its specs ask for: "per_block"
            (the same bits, in blocks of 32), "int8" or "none".
        uncompressed: A selector, whose nodes get delegates of their own, with float weights.
    """
    if isinstance(partitioner, TappingPartitioner):
        raise EttapError("TappingPartitioner must be outermost. Put it around configured(...).")
    if (converter := converter_of(partitioner)) is None:
        raise EttapError(f"ettap knows no settings of {type(unwrapped(partitioner)).__name__}.")
    left_out = [without_passes] if isinstance(without_passes, str) else list(without_passes)

    def changed(specs: Sequence[Any]) -> Sequence[Any]:
        if left_out:
            passes = converter.passes(specs)
            if unknown := set(left_out).difference(passes):
                raise EttapError(
                    f"The converter runs no pass {min(unknown)!r}. Give its whole name, such as "
                    f"{passes[0]!r}."
                )
            specs = converter.with_passes(specs, [name for name in passes if name not in left_out])
        if compression:
            if compression not in (gentler := converter.compressions(specs)):
                raise EttapError(
                    f"compression={compression!r} is no gentler than what these compile specs ask "
                    f"for. {'Choose from ' + ', '.join(gentler) if gentler else 'Leave it out'}."
                )
            specs = gentler[compression]
        specs = converter.in_fp32(specs) if fp32 is True else specs
        return converter.cpu_only(specs) if cpu_only else specs

    result = with_specs(partitioner, changed)
    if uncompressed is not None:
        result = _Apart(result, as_selector(uncompressed), "uncompressed")
    return result if isinstance(fp32, bool) else _Apart(result, as_selector(fp32), "in_fp32")


def converter_of(partitioner: Partitioner) -> "Converter | None":
    spec = getattr(unwrapped(partitioner), "delegation_spec", None)
    return registered(spec.backend_id).converter if spec else None


def compressions_of(partitioner: Partitioner) -> list["Compression"]:
    """The gentler ones, if it has weights compressed."""
    if (converter := converter_of(partitioner)) is None:
        return []
    return list(converter.compressions(unwrapped(partitioner).delegation_spec.compile_specs))


def with_specs(partitioner: Any, change: Callable[[Sequence[Any]], Sequence[Any]]) -> Partitioner:
    result = copy.copy(partitioner)
    if isinstance(partitioner, Wrapper):
        result.inner = with_specs(partitioner.inner, change)
    else:
        backend_id, specs = partitioner.delegation_spec
        result.delegation_spec = DelegationSpec(backend_id, list(change(specs)))
    return result


class _Apart(Wrapper):
    """A partitioner that gives the selected nodes delegates of their own, with other specs."""

    def __init__(self, inner: Partitioner, selector: Selector, change: str) -> None:
        """`change` names the function of the backend's `Converter` that makes those specs."""
        super().__init__(inner)
        self.selector, self.change = selector, change

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        return amended(self.inner(exported_program), self._split)

    def _split(self, program: ExportedProgram, specs: Specs) -> Specs:
        chosen = self.selector.select(all_operators(program.graph_module)).nodes
        apart = {n for unit in units_with(delegated_units(program, specs), chosen) for n in unit}
        nodes, converter = program.graph.nodes, converter_of(self.inner)
        tags = {node: tag for node in nodes if (tag := node.meta.get("delegation_tag")) in specs}
        constants = constant_nodes(program.graph, program.graph_signature)
        origins = untag(program.graph, tags, set(), constants, apart)
        found = {tag: spec for tag, spec in specs.items() if tag not in tags.values()}
        found |= {tag: specs[origin] for tag, origin in origins.items()}
        for tag in origins.keys() & {node.meta.get("delegation_tag", "") for node in apart}:
            backend_id, own = found[tag]
            found[tag] = DelegationSpec(backend_id, list(getattr(converter, self.change)(own)))
        return found
