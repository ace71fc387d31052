"""Weights that a backend's converter compresses, because a compile spec asks for that.

It is a quantization, but with scales that the graph does not have, so the layers of that program
can be held only to a wide bound. A second build without it is held to the usual one.
"""

from dataclasses import replace

from ettap.diagnosis.debugger import MeasuredBuild, MethodDebugger
from ettap.measure.evidence import Measurement
from ettap.partitioner_wrappers.configuring import converter_of, with_specs


def without_compression(debugger: MethodDebugger) -> MethodDebugger:
    """For the same program with float weights."""
    lowering = debugger.job.lowering
    partitioners = [
        with_specs(each, converter.uncompressed) if (converter := converter_of(each)) else each
        for each in lowering.partitioners
    ]
    job = replace(debugger.job, lowering=replace(lowering, partitioners=partitioners))
    return replace(debugger, builder=debugger.builder.for_other_settings(job))


def as_asked_for(probe: MeasuredBuild) -> MeasuredBuild:
    """The compressed run, where the other build vouches for the layers that lose much by it."""

    def excused(item: Measurement) -> Measurement:
        return item if item.is_float or item.is_doubtful else replace(item, loss=0.0)

    return MeasuredBuild(probe.build, probe.measured.with_each(excused))
