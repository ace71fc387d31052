"""A second run in simulation, which tells a fault of the converter from one of the runtime."""

from dataclasses import replace

from ettap.backends import backend_for
from ettap.diagnosis.debugger import MeasuredBuild, MethodDebugger
from ettap.errors import EttapError, first_line
from ettap.judge.status import prove
from ettap.measure.evidence import Measurement


def with_the_simulator(
    debugger: MethodDebugger, probe: MeasuredBuild, notes: list[str]
) -> MeasuredBuild:
    """Each faulty stretch says which of the two it is, if the same build tells when simulated."""
    runtime_of = probe.measured.meters[0].authors.runtime_of
    backends = {
        m.name: backend_for(runtime_of(probe.measured.stretch(m).end)) for m in probe.at_fault
    }
    backends = {name: backend for name, backend in backends.items() if backend.simulator}
    simulated, target = probe, probe.build.target
    if not target.simulated >= {backend.backend_id for backend in backends.values()}:
        debugger.job.progress("Simulating the converted program")
        try:
            simulated = debugger.probe(replace(probe.build, target=target.in_simulation()))
        except EttapError as error:
            notes.append(f"The run could not be compared with a simulation ({first_line(error)}).")
            return probe
    findings = {f.measurement.name: f for f in prove(simulated.measured.run).findings}

    def told(item: Measurement) -> Measurement:
        if item.name not in backends or (found := findings.get(item.name)) is None:
            return item
        there, title = found.measurement.suspect, backends[item.name].title
        suspect = replace(item.suspect, lowered_to=there.lowered_to)
        if found.is_culprit:
            who = (
                "converter" if backends[item.name].simulator_rounds_once else "converter or runtime"
            )
            suspect = replace(suspect, computed_by=f"{title}'s {who}", hazard=there.hazard)
            return replace(item, suspect=suspect, overflows=found.measurement.overflows)
        if found.status == "ok" and backends[item.name].compiled_from:  # It came before both.
            suspect = replace(suspect, computed_by=f"{title}'s compiler or runtime")
        elif found.status == "ok":
            suspect = replace(suspect, computed_by=f"{title}'s runtime", introduced_in="runtime")
        return replace(item, suspect=suspect)

    return MeasuredBuild(probe.build, probe.measured.with_each(told)) if backends else probe
