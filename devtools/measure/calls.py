"""Every observed value, output and buffer write of one call."""

import math
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ettap.devtools.eager.metrics import as_real, compare, norm, same_bits, unequal
from ettap.devtools.measure.evidence import CallEvidence, Measurement
from ettap.devtools.measure.layers import culprit_of
from ettap.devtools.measure.stretches import Meter
from ettap.devtools.noise import constants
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
    meter: Meter,
    taps: Sequence[Node],
    outputs: Sequence[Any] | None,
    written: Mapping[str, Tensor],
    unverified: Set[Node],
) -> CallEvidence:
    """`written` has the buffers that were seen after the call; `unverified` are inputs."""
    graph = meter.authors.graph
    values, ends = [_Value(node.name, node) for node in taps], []
    for index, node in enumerate(graph.outputs):
        kept = node.meta.get("val") if isinstance(node, Node) else None
        if isinstance(node, Node) and not isinstance(kept, str | None):
            ends.append(name := f"output {index}")
            if outputs is not None and outputs[index] is not None:
                values.append(_Value(name, node, torch.as_tensor(outputs[index])))
    for name, (_, update) in graph.mutable.items():
        if name in written:
            ends.append(f"buffer {name!r}")
            values.append(_Value(ends[-1], update, written[name], name))
        else:  # The write itself was not seen, so what it writes has to be right.
            source = _source(meter, update)
            ends += [meter.name_of(source)] if source else []

    found = {value: _measured(meter, value, unverified)[0] for value in values}
    bypasses = tuple(_bypasses(meter, found, unverified))
    return CallEvidence(tuple(n.name for n in taps), tuple(ends), (*found.values(), *bypasses))


def _source(meter: Meter, node: Node) -> Node | None:
    """The observed value or the layer that `node` only copies; None for an input or a weight."""
    while node not in meter.call.observed and (is_move(node) or is_no_op(node)):
        node = node.all_input_nodes[0]
    return node if is_call(node) else None


def _measured(
    meter: Meter, value: _Value, unverified: Set[Node], skipped: Set[Node] = frozenset()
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
    return item, reference


def _copied(
    meter: Meter, value: _Value, source: Node | None, unverified: Set[Node]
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
    meter: Meter, found: Mapping[_Value, Measurement], unverified: Set[Node]
) -> Iterator[Measurement]:
    """A value may be wrong only on its way out, while the next layers read another one.

    Those layers then look wrong too. So they are measured again, through the doubtful tap.
    """
    wrong = {item.name: value for value, item in found.items() if item.excess > 1}
    doubtful = {name for value in wrong.values() for name in found[value].reads if name in wrong}

    def with_wrong_sources(name: str) -> frozenset[str]:
        chain, pending = set[str](), [name]
        while pending and len(chain) < constants.LONGEST_BYPASS:
            chain.add(link := pending.pop())
            pending += (n for n in found[wrong[link]].reads if n in wrong and n not in chain)
        return frozenset(chain)

    for value, direct in found.items():
        sources = [name for name in direct.reads if name in doubtful]
        chains = list(map(with_wrong_sources, sources))
        tries = [*(frozenset([name]) for name in sources), *chains, frozenset().union(*chains)]
        with_tap = _measured(meter, value, unverified)[1] if sources else None
        for names in filter(None, dict.fromkeys(tries)):
            skipped = {node for node in meter.call.observed if meter.name_of(node) in names}
            item, without = _measured(meter, value, unverified, skipped)
            actual = meter.call.observed[value.node] if value.actual is None else value.actual
            ignores = _ignores(actual, with_tap, without)
            is_void = any(found[wrong[name]].loss >= constants.VOID_TAP_LOSS for name in names)
            yield replace(item, ignores_skipped=ignores or (is_void and item.excess > 1))
            if item.excess <= 1:
                break


def _ignores(actual: Tensor, with_tap: Tensor | None, without: Tensor | None) -> bool:
    """Whether the effect that a tap's error would have on its reader is clearly not all there."""
    if with_tap is None or without is None or not actual.shape == with_tap.shape == without.shape:
        return False
    got, direct, bypassed = (as_real(x).double() for x in (actual, with_tap, without))
    effect, error = direct - bypassed, got - bypassed
    if not effect.isfinite().all():
        return bool(error.isfinite().all())
    if not (size := norm(effect)) or size < constants.LEAST_LEVERAGE * norm(got - direct):
        return False
    followed = float((effect * error).sum()) / size**2
    chance = norm(error - followed * effect) / size / math.sqrt(effect.numel())
    return followed + constants.CHANCE_SIGMAS * chance < constants.MOST_FOLLOWED
