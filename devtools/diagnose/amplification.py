"""Wrong outputs, and no wrong stretch: a small error has grown into them."""

import math

from ettap.devtools.diagnose.examination import Examination
from ettap.devtools.diagnose.influence import most_harmful
from ettap.devtools.diagnose.measure import Measurement
from ettap.devtools.diagnose.outputs import worst_sqnr
from ettap.devtools.report.findings import Culprit

# An error counts as blown up if it grows tenfold, and alone makes half of the outputs' error.
_BLOWN_UP_DB, _HALF_DB = 20.0, 6.0


def blown_up(examination: Examination) -> Culprit | None:
    measurements = examination.measurements
    items = {item.stretch.end: item for item in measurements if item.status == "ok"}
    sqnr = worst_sqnr(reference=examination.judge.expected, actual=examination.results)
    harmful = most_harmful(examination.replay, examination.calls, examination.traces, list(items))
    first_bad = next((m for m in measurements if m.makes and m.eager_is_finite), None)
    if harmful and harmful[1] <= sqnr + _HALF_DB:
        item = items[harmful[0]]
        if item.local.sqnr - sqnr >= _BLOWN_UP_DB:
            amplifier = first_bad or _largest_jump(measurements, after=item)
            return examination.culprit(
                item,
                f"has a small error from {examination.author(item)[1]}, which "
                f"{amplifier.stretch.place} blows up"
                + (f" into {first_bad.makes}" if first_bad else ""),
            )
    if first_bad:
        made = "an fp16 overflow" if first_bad.overflows_half else first_bad.makes
        return examination.culprit(first_bad, f"turns the small errors before it into {made}")
    return None


def _largest_jump(measurements: list[Measurement], after: Measurement) -> Measurement:
    sqnr = {item.stretch.end: item.accumulated.sqnr for item in measurements}

    def jump(item: Measurement) -> float:
        before = min((sqnr.get(node, math.inf) for node in item.stretch.inputs), default=math.inf)
        return before - item.accumulated.sqnr if math.isfinite(before) else -math.inf

    return max(measurements[measurements.index(after) + 1 :], key=jump, default=after)
