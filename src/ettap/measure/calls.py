"""Every observed value, output and buffer write of one call."""

import math
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ettap.eager.interpreter import evaluate
from ettap.eager.metrics import compare, same_bits, unequal
from ettap.measure.evidence import CallEvidence, Measurement, refuted
from ettap.measure.footprint import Footprint
from ettap.measure.layers import culprit_of
from ettap.measure.stretches import StretchMeter
from ettap.noise import constants
from ettap.passes.graph.fusion import is_no_op
from ettap.passes.graph.nodes import is_call
from ettap.passes.graph.stretches import Stretch, is_move


@dataclass(frozen=True, eq=False)
class _Value:
    """Something that the runtime has put out, and the node whose value it should be."""

    name: str
    node: Any
    actual: Any = None
    """None for a tap, which is read when it is needed."""
    buffer: str | None = None


def measure_call(
    meter: StretchMeter,
    taps: Sequence[Node],
    outputs: Sequence[Any] | None,
    written: Mapping[str, Tensor],
    unverified: Set[Node],
) -> CallEvidence:
    """`written` has the buffers and inputs as seen after the call; `unverified` are inputs."""
    graph = meter.authors.graph
    values, ends = [_Value(node.name, node) for node in taps], []
    for index, node in enumerate(graph.outputs):
        kept = node.meta.get("val") if isinstance(node, Node) else None
        if isinstance(node, Node) and not isinstance(kept, str | None):
            ends.append(name := f"output {index}")
            if outputs is not None and outputs[index] is not None:
                values.append(_Value(name, node, torch.as_tensor(outputs[index])))
    for name, update in graph.writes.items():
        if name in written:
            buffer = name if name in graph.mutable else None
            ends.append(f"buffer {name!r}" if buffer else name)
            values.append(_Value(ends[-1], update, written[name], buffer))
        else:  # The write itself was not seen, so what it writes has to be right.
            source = _source(meter, update)
            ends += [meter.name_of(source)] if source else []

    found = {value: _measured(meter, value, unverified)[0] for value in values}
    bypasses = tuple(_bypasses(meter, found, unverified))
    return CallEvidence(tuple(n.name for n in taps), tuple(ends), (*found.values(), *bypasses))


def _source(meter: StretchMeter, node: Node) -> Node | None:
    """The observed value or the layer that `node` only copies; None for an input or a weight."""
    while node not in meter.call.observed and (is_move(node) or is_no_op(node)):
        node = node.all_input_nodes[0]
    return node if is_call(node) else None


def _measured(
    meter: StretchMeter, value: _Value, unverified: Set[Node], skipped: Set[Node] = frozenset()
) -> tuple[Measurement, Tensor | None]:
    node, observed = value.node, meter.call.observed
    actual = observed[node] if value.actual is None else value.actual
    source = node if value.actual is None else _source(meter, node)
    if (
        value.actual is not None
        and (source is None or source in observed)
        and source not in skipped
    ):
        return _copied(meter, value, source, unverified)
    stretch = meter.stretch(node, skipped)
    item, reference = meter.measure(stretch, actual)
    buffers = meter.authors.graph.mutable.items()
    assumed = (n for n, (b, _) in buffers if b in stretch.inputs and b not in meter.drifts)
    item = replace(
        item,
        name=value.name,
        row=item.row if value.actual is None else None,
        skips=tuple(sorted(set(map(meter.name_of, skipped)))),
        reads_unverified_input=not unverified.isdisjoint(stretch.inputs),
        unseen_buffer=next(assumed, None) if meter.index else None,
    )
    if item.is_doubtful and not meter.index and reference is not None:
        item = replace(item, unset_buffer=_unset_buffer(meter, stretch, reference, actual))
    return item, reference


def _unset_buffer(
    meter: StretchMeter, stretch: Stretch, reference: Tensor, actual: Tensor
) -> str | None:
    """A delegate's buffer, if the value is wrong only where it hangs on what that starts with."""
    held = _held_inputs(meter, stretch)
    if reference.shape != actual.shape or (unset := hanging_on_the_start(meter, stretch)) is None:
        return None
    rest = reference.where(unset, actual)
    return None if meter.measure(stretch, rest)[0].is_doubtful else min(held.values())


def _held_inputs(meter: StretchMeter, stretch: Stretch) -> dict[Node, str]:
    mutable = meter.authors.graph.mutable
    return {mutable[n][0]: n for n in meter.authors.held if mutable[n][0] in stretch.inputs}


def hanging_on_the_start(meter: StretchMeter, stretch: Stretch) -> Tensor | None:
    """Which elements of its value depend on what a delegate's buffers start with."""
    if not (held := _held_inputs(meter, stretch)):
        return None
    random = torch.Generator().manual_seed(0)

    def with_other_contents(node: Node, values: Mapping[Node, Any]) -> Any:
        given = {source: values[source] for source in node.all_input_nodes}
        for buffer in held.keys() & given.keys():
            noise = torch.randint(1, 100, given[buffer].shape, generator=random)
            given[buffer] = (given[buffer] + noise).to(given[buffer].dtype)
        return evaluate(node, given)

    usual, other = (meter.call.run(stretch.nodes, step) for step in (evaluate, with_other_contents))
    if usual is None or other is None or usual[stretch.end].shape != other[stretch.end].shape:
        return None
    return unequal(usual[stretch.end], other[stretch.end])


def _copied(
    meter: StretchMeter, value: _Value, source: Node | None, unverified: Set[Node]
) -> tuple[Measurement, Tensor | None]:
    """An output or a buffer that no layer computes from the last observed value."""
    reference, actual = meter.call.value(value.node), value.actual
    suspect = culprit_of(Stretch.of([value.node]), "kernel", call=meter.index)
    reads = (meter.name_of(source),) if source else ()
    item = Measurement(value.name, reads, math.nan, math.nan, suspect, "output", value.name)
    if reference is None:
        return item, None
    error = compare(reference=(reference := torch.as_tensor(reference)), actual=actual)
    where = (
        unequal(reference, actual) if error.differing and reference.shape == actual.shape else None
    )
    suspect = replace(suspect, local_sqnr=error.sqnr, **meter.mismatches(where, reference, actual))
    size = math.inf if error.differing else 0.0
    item = replace(item, excess=size, loss=size, suspect=suspect)
    if value.buffer is None:
        return replace(item, reads_unverified_input=not source and bool(unverified)), reference
    module, held = value.buffer.rpartition(".")[0], meter.authors.graph.mutable[value.buffer][0]
    suspect = replace(suspect, module=module, modules=(module,), ops=("copy_",), arguments=())
    is_stale = same_bits([meter.call.state[held]], [actual])
    return replace(item, holds="buffer", suspect=suspect, is_stale=is_stale), reference


def _bypasses(
    meter: StretchMeter, found: Mapping[_Value, Measurement], unverified: Set[Node]
) -> Iterator[Measurement]:
    """A second measurement of each value that reads a doubtful tap, from before that tap.

    A value may be wrong only on its way out, while the next layers read another one. Whether they
    show its error tells a fault from a bad tap.
    """
    doubtful = {item.name: item for item in found.values() if item.is_doubtful}
    bypasses = [
        _bypass(meter, value, direct, doubtful, unverified)
        for value, direct in found.items()
        if not doubtful.keys().isdisjoint(direct.reads)
    ]
    bad_taps = refuted(bypasses)
    for item in bypasses:
        if item.is_doubtful and bad_taps.issuperset(item.skips):  # It is known what this one read.
            item = replace(item, ignores_skipped=False)
        yield replace(item, follows=()) if item.name in bad_taps else item


def _bypass(
    meter: StretchMeter,
    value: _Value,
    direct: Measurement,
    doubtful: Mapping[str, Measurement],
    unverified: Set[Node],
) -> Measurement:
    """Through as few taps as explain the value; or else through all that it hangs on."""
    actual = meter.call.observed[value.node] if value.actual is None else value.actual
    with_taps = _measured(meter, value, unverified)[1]

    @cache
    def through(names: frozenset[str]) -> Measurement:
        skipped = {node for node in meter.call.observed if meter.name_of(node) in names}
        item, without = _measured(meter, value, unverified, skipped)
        seen = Footprint.of(actual=actual, with_error=with_taps, without=without)
        is_void = any(doubtful[name].loss >= constants.VOID_TAP_LOSS for name in names)
        needs_them = (direct.excess <= 1 < item.excess) or (item.is_disputed and agrees)
        is_handed_on = agrees and all(meter.authors.are_apart(n, value.node) for n in skipped)
        # PyTorch may refuse the tap's value, as an index out of range. Then it was not read.
        is_unread = seen.is_absent or with_taps is None
        # The reader clips an unclipped tap again, so only the tap's rounding can leave a mark.
        if (is_unread or all(doubtful[name].is_unclipped for name in names)) and item.excess <= 1:
            return replace(item, ignores_skipped=True)
        if needs_them or is_handed_on or seen.is_present:
            # Any garbage lacks the signal, as a void tap does. So this one may have read other.
            return replace(
                item,
                follows=tuple(names),
                ignores_skipped=is_void and not agrees and item.is_doubtful,
            )
        return replace(item, ignores_skipped=seen.is_absent or (is_void and item.excess > 1))

    def with_doubtful_sources(name: str) -> frozenset[str]:
        chain, pending = set[str](), [name]
        while pending and len(chain) < constants.LONGEST_BYPASS:
            chain.add(link := pending.pop())
            pending += (n for n in doubtful[link].reads if n in doubtful and n not in chain)
        return frozenset(chain)

    agrees = not direct.is_doubtful
    sources = [name for name in dict.fromkeys(direct.reads) if name in doubtful]
    singles = [frozenset([name]) for name in sources]
    follows = tuple(name for names in singles for name in through(names).follows)
    chains = [] if agrees else list(map(with_doubtful_sources, sources))
    tries = [*singles, frozenset(sources), *chains, frozenset().union(*chains, sources)]
    right = (item for item in map(through, tries) if not item.is_doubtful)
    chosen = next(right, None) or through(frozenset(sources))
    if chosen.is_doubtful and any(through(names).ignores_skipped for names in singles):
        chosen = replace(chosen, ignores_skipped=True)
    return replace(chosen, follows=follows)
