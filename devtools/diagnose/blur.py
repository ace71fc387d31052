"""A healthy stretch of several quantized layers is tapped more closely too.

Their rounding adds up, and can hide a fault that stands out in the layer alone. The closer taps
are forced, so what they show counts only if it holds for the program without them.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ettap.devtools.diagnose.bench import Bench, TappedBuild
from ettap.devtools.diagnose.examination import Examination
from ettap.devtools.diagnose.measure import Measurement
from ettap.devtools.diagnose.metrics import as_real, norm, same_bits
from ettap.devtools.diagnose.narrowing import splitting_taps
from ettap.errors import EttapError


def unblurred(bench: Bench, build: TappedBuild, examination: Examination) -> Examination:
    """A closer examination if it is of the same numbers or finds a fault in them; else this one."""
    blurred = [item.stretch for item in examination.measurements if item.is_blurred]
    taps = None if examination.at_fault() else splitting_taps(build, blurred)
    if taps is None:
        return examination
    bench.progress("Looking between the layers that share a tap")
    try:
        closer = bench.examine(bench.tapped(taps))
    except EttapError:
        return examination
    if _have_the_same_values(examination, closer):
        return closer
    closer.measurements = [
        replace(item, status="unreliable")
        if item.status == "wrong" and not _shows_in(examination, item, closer)
        else item
        for item in closer.measurements
    ]
    if closer.at_fault():
        return closer
    examination.was_split = not any(item.is_blurred for item in closer.measurements)
    return examination


def _have_the_same_values(wide: Examination, closer: Examination) -> bool:
    for one, other in zip(wide.traces, closer.traces, strict=True):
        by_name = {node.name: node for node in other.observed}
        for node in one.observed:
            twin = by_name.get(node.name)
            if twin is None or not same_bits([one.observed[node]], [other.observed[twin]]):
                return False
    return True


def _shows_in(wide: Examination, item: Measurement, closer: Examination) -> bool:
    """Whether the wide stretches across `item` come nearer the runtime once its error is added."""
    error = _unexplained_error(item, closer)
    if error is None:
        return False
    without = with_it = 0.0
    for stretch in (m.stretch for m in wide.measurements):
        node = next((n for n in stretch.nodes if n.name == item.stretch.end.name), None)
        reading = wide.reading(stretch, item.call) if node else None
        if node is None or reading is None:
            continue
        actual = as_real(wide.traces[item.call].observed[stretch.end])
        value = reading.values[node]
        spoiled = reading.values_with(node, (value + error).to(value.dtype))
        without += norm(as_real(reading.values[stretch.end]) - actual) ** 2
        with_it += norm(as_real(spoiled[stretch.end]) - actual) ** 2
    return with_it < without


def _unexplained_error(item: Measurement, closer: Examination) -> Tensor | None:
    """Without the layer's rounding, which is in both builds whether the fault is or not."""
    reading = closer.reading(item.stretch, item.call)
    actual = closer.traces[item.call].observed[item.stretch.end]
    if reading is None or actual.shape != (reference := reading.values[item.stretch.end]).shape:
        return None
    where = reading.explain(actual, item.float_type).unexplained
    return None if where is None else torch.where(where, as_real(actual) - as_real(reference), 0)
