"""Whether a fault hangs on a switch of the runtime that apps have on, and Python has off."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from ettap.backends import backend_for
from ettap.diagnosis.debugger import MeasuredBuild, MethodDebugger
from ettap.errors import EttapError
from ettap.measure.outputs import same_results


def without_app_options(debugger: MethodDebugger, probe: MeasuredBuild) -> Iterator[str]:
    """A note, since the user's own run in Python would then not show the fault."""
    build, target = probe.build, probe.build.target
    ids = {each.name for each in build.record.manifest.instructions if each.kind == "delegate"}
    switches = [name for backend in map(backend_for, sorted(ids)) for name in backend.app_options]
    if target.runner or not (switches and probe.at_fault):
        return
    with contextlib.suppress(EttapError):
        build = replace(build, target=replace(target, is_as_in_apps=False))
        trace = build.run(debugger.calls)
        outputs = probe.measured.graph.own([call.outputs or () for call in trace.calls])
        is_other = not same_results(outputs, probe.measured.outputs)
        if is_other and not debugger.probe(build, trace).at_fault:
            yield (
                f"Every layer is right without the runtime's {' and '.join(switches)}. That is off "
                "in Python, and on in ExecuTorch's builds for Android and iOS."
            )
